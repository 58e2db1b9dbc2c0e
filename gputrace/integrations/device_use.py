"""Time an automatic task on a device only once there is evidence that its thread uses one.

A pool runs all kinds of work. Timing a task that only waits would give it the stream time of other threads' work.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from sys import modules
from typing import Any

from gputrace.background import report_fault
from gputrace.capture import device
from gputrace.capture.frames import compiling
from gputrace.capture.state import RUNNING, State, get_innermost
from gputrace.cuda.streams import PER_THREAD_STREAM, CurrentOn, locate
from gputrace.integrations.device_references import CURRENT_DEVICE, referenced_device
from gputrace.pipeline.buffer import buffer

# Stronger evidence may move a task to another stream. A hint counts only if the thread ends up with a context.
_NONE, _HINT, _WORK, _CHOSEN_STREAM = range(4)
_UNWATCHED = contextlib.nullcontext()


class _Thread(threading.local):
    watch: "Watch | None" = None


_thread = _Thread()
_hooked: set[str] = set()


class Watch:
    """The evidence for one task. It is gathered until the end of a `with` block."""

    def __init__(self, state: State) -> None:
        self._state, self._strength = state, _NONE
        self._outer, _thread.watch = _thread.watch, self
        self._allocations: Any = None

    def note(self, strength: int, stream: object) -> None:
        state = self._state
        if strength <= self._strength or state.stage != RUNNING or not state.holds_executor:
            return
        self._strength, earlier = strength, state.timing
        # An exec inside this one has started before it, but must keep its share.
        yields = strength == _HINT or get_innermost() is not state
        if (timing := device.begin(stream, False, yields)) is None:
            return
        if earlier is not None and earlier.timeline is timing.timeline:
            earlier.is_doubtful, earlier.interval.yields = False, yields
            device.drop(timing)
            return
        state.stop_timing()
        timing.is_doubtful = strength == _HINT
        timing.interval.lead_ns = timing.interval.start_recorded_ns - (state.started_ns or 0)
        state.timing = timing

    def watch_allocations(self, cupy: Any) -> None:
        if self._outer is None and (kind := _allocation_hook(cupy)) is not None:
            self._allocations = kind().__enter__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _thread.watch = self._outer
        if self._allocations is not None:
            self._allocations.__exit__(None, None, None)


def watch(
    state: State | None, function: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """A block for the call of `function`, inside an exec that has begun with no stream."""
    if state is None or ("torch" not in modules and "cupy" not in modules):
        return _UNWATCHED
    if buffer.gpu_timing != "all" and not state.wants_timing():
        return _UNWATCHED
    watching = Watch(state)
    try:
        _hook_frameworks()
        if "cupy" in _hooked:
            watching.watch_allocations(modules["cupy"])
        if _hooked and (ordinal := _safely_referenced(function, args, kwargs)) is not None:
            watching.note(_HINT, None if ordinal == CURRENT_DEVICE else CurrentOn(ordinal))
    except Exception:
        report_fault()
    return watching


def note_work(stream: object = None) -> None:
    """This thread is about to launch work on a stream, or on the current one."""
    _note(_WORK, stream)


def _safely_referenced(function: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int | None:
    try:
        return referenced_device(function, args, kwargs)
    except Exception:  # an odd object, or one that another thread is changing
        return None


def _note(strength: int, stream: object) -> None:
    if (watching := _thread.watch) is not None:
        try:
            watching.note(strength, stream)
        except Exception:
            report_fault()


def _note_current(stream: object) -> None:
    if _thread.watch is not None and (located := locate(stream)) is not None:
        _note(*((_CHOSEN_STREAM, stream) if located[0] >= PER_THREAD_STREAM else (_WORK, None)))


def _hook_frameworks() -> None:
    """Not at their import: a program with no pool task on a device has no need of these hooks."""
    torch_cuda, cupy_cuda = (getattr(modules.get(name), "cuda", None) for name in ("torch", "cupy"))
    if "torch" not in _hooked and torch_cuda is not None and getattr(torch_cuda, "is_initialized", bool)():
        _hooked.add("torch")
        _after(torch_cuda, "set_stream", _note_current)
        _after(getattr(torch_cuda, "Stream", None), "__enter__", _note_current)
    if "cupy" not in _hooked and hasattr(cupy_cuda, "get_current_stream"):
        _hooked.add("cupy")
        base = getattr(getattr(cupy_cuda, "stream", None), "_BaseStream", None)
        _after(base, "__enter__", _note_current)
        _after(base, "use", _note_current)
        # Other libraries ask for the stream to launch their own kernels on it.
        _after(cupy_cuda, "get_current_stream", lambda _: _note(_HINT, None))


def _after(owner: Any, name: str, notice: Callable[[object], None]) -> None:
    """Give `notice` the first argument of each call of a function, once it has returned."""
    if (function := getattr(owner, name, None)) is None:
        return

    @functools.wraps(function)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not compiling():
            notice(next(iter(args or kwargs.values()), None))
        return result

    setattr(owner, name, noticed)


@functools.cache
def _allocation_hook(cupy: Any) -> Any:
    """CuPy calls a memory hook only for the thread that entered it."""
    if not hasattr(cupy.cuda, "MemoryHook"):
        return None

    class Allocations(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "gputrace"

        def malloc_preprocess(self, **_: object) -> None:
            _note(_WORK, None)

    return Allocations
