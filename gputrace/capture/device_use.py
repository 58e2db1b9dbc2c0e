"""Time an automatic task on a device only once there is evidence that its thread uses one.

A pool runs all kinds of work. Timing a task that only waits would give it the stream time of other threads' work.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from sys import modules
from typing import Any

from gputrace.capture import device_timing
from gputrace.capture.activities import leave
from gputrace.capture.caller_frame import compiling
from gputrace.capture.control_flow import failure_in
from gputrace.capture.device_references import CURRENT_DEVICE, referenced_device
from gputrace.core.span import RUNNING, Span, get_innermost
from gputrace.cuda.streams import PER_THREAD_STREAM, CurrentOn, current, locate
from gputrace.cuda.timeline import SEEN, SEEN_INSIDE, SUSPECTED
from gputrace.process.logs import report_fault
from gputrace.process.patching import patch

_MOST_NOTED = 8


class _Watching(threading.local):
    watch: "Watch | None" = None


_thread = _Watching()
_hooked: set[str] = set()


class Watch:
    """The evidence for one task. It is gathered until the end of a `with` block."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._noted: set[Hashable] = set()
        self._outer, _thread.watch = _thread.watch, self
        self._allocations: Any = None

    def note(self, basis: int, stream: object) -> None:
        span = self._span
        if span.stage != RUNNING or not span.holds_executor or (basis == SUSPECTED and self._noted):
            return
        is_current = stream is None or type(stream) is CurrentOn
        located = current(device_timing.has_context(), stream) if is_current else locate(stream)  # type: ignore[arg-type]
        if (key := (basis, located and located[:2])) in self._noted or len(self._noted) >= _MOST_NOTED:
            return
        self._noted.add(key)
        if basis == SEEN and get_innermost() is not span:
            basis = SEEN_INSIDE
        if (timing := device_timing.begin(stream, False, basis)) is None:
            return
        for earlier in span.timings:
            if earlier.timeline is timing.timeline:
                earlier.interval.basis = min(earlier.interval.basis, basis)
                device_timing.drop(timing)
                return
        timing.interval.lead_ns = timing.interval.start_recorded_ns - (span.started_ns or 0)
        span.timings += (timing,)

    def watch_allocations(self, cupy: Any) -> None:
        if self._outer is None and (kind := _allocation_hook(cupy)) is not None:
            self._allocations = kind().__enter__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _thread.watch = self._outer
        if self._allocations is not None:
            self._allocations.__exit__(None, None, None)


def traced_call(
    span: Span | None, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Call a function inside the exec that `span` has entered, if there is one, and then leave the exec."""
    if span is None:
        return function(*args, **kwargs)
    try:
        if span.automatic and ("torch" in modules or "cupy" in modules) and device_timing.is_wanted(span):
            with _watch(span, function, args, kwargs):
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
    except BaseException as error:
        leave(span, failure_in(error))
        raise
    try:
        span.leave(None)
    except RecursionError:
        leave(span, None)
    return result


def _watch(span: Span, function: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Watch:
    watching = Watch(span)
    try:
        _hook_frameworks()
        if "cupy" in _hooked:
            watching.watch_allocations(modules["cupy"])
        if _hooked and (ordinal := referenced_device(function, args, kwargs)) is not None:
            watching.note(SUSPECTED, None if ordinal == CURRENT_DEVICE else CurrentOn(ordinal))
    except Exception:
        report_fault()
    return watching


def note_device_work(stream: object = None, basis: int = SEEN) -> None:
    """Note that this thread is about to launch work on a stream, or on the current one. SUSPECTED means it may."""
    if (watching := _thread.watch) is not None:
        try:
            watching.note(basis, stream)
        except Exception:
            report_fault()


def _note_current(stream: object) -> None:
    if _thread.watch is not None and (located := locate(stream)) is not None:
        if located[0] >= PER_THREAD_STREAM:
            note_device_work(stream)
        else:  # as when a block that used another stream ends
            note_device_work(None, SUSPECTED)


def _hook_frameworks() -> None:
    """Hook the ways to choose a stream. It waits for a pool task, as no other program needs these hooks."""
    torch_cuda: Any = getattr(modules.get("torch"), "cuda", None)
    cupy_cuda: Any = getattr(modules.get("cupy"), "cuda", None)
    if "torch" not in _hooked and getattr(torch_cuda, "is_initialized", bool)():
        _hooked.add("torch")
        _after(torch_cuda, "set_stream", _note_current)
        _after(getattr(torch_cuda, "Stream", None), "__enter__", _note_current)
    if "cupy" not in _hooked and hasattr(cupy_cuda, "get_current_stream"):
        _hooked.add("cupy")
        base = getattr(getattr(cupy_cuda, "stream", None), "_BaseStream", None)
        _after(base, "__enter__", _note_current)
        _after(base, "use", _note_current)
        # Other libraries ask for the stream to launch their own kernels on it.
        _after(cupy_cuda, "get_current_stream", lambda _: note_device_work(None, SUSPECTED))
        if base is not None:  # where pickle looks for it
            patch(cupy_cuda.stream, "get_current_stream", lambda _: cupy_cuda.get_current_stream)


def _after(owner: Any, name: str, notice: Callable[[object], None]) -> None:
    """Give `notice` the first argument of each call of a function, once it has returned."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noticed(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if not compiling():
                notice(next(iter(args or kwargs.values()), None))
            return result

        return noticed

    if hasattr(owner, name):
        patch(owner, name, wrap)


@functools.cache
def _allocation_hook(cupy: Any) -> Any:
    """A class of CuPy's memory hooks, which are called only for the thread that entered them."""
    if not hasattr(cupy.cuda, "MemoryHook"):
        return None

    class Allocations(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "gputrace"

        def malloc_preprocess(self, **_: object) -> None:
            note_device_work()

    return Allocations
