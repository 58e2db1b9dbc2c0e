"""Device time for an exec: two events on its stream, read later by the polling thread. Nothing here raises."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Hashable
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from gputrace import background
from gputrace.capture.polling import BATCH, Poller

if TYPE_CHECKING:
    from gputrace.cuda.streams import Located
    from gputrace.cuda.timer import Timer
    from gputrace.cuda.timer import Timing as Timing

# A search for the driver that fails costs as much as fifty tasks, so after a burst they are spaced out.
_SEARCH_EVERY_S, _SEARCH_BURST_S = 0.05, 1.0


class DeviceTime(NamedTuple):
    start_ns: int  # on the clock of time.monotonic_ns
    end_ns: int
    gpu_ns: int
    share_ns: int  # the part of gpu_ns that no later-started exec on the stream covers
    device: str
    device_uuid: str
    stream: str


class DeviceError(RuntimeError):
    """The device faulted while the task's work was pending. The fault may be another task's."""


Done = Callable[[DeviceTime | DeviceError | None], None]

_modules: dict[str, Any] = sys.modules
_timer: Timer | None = None
_next_search = 0.0
_untimed = 0


def begin(stream: object, in_coroutine: bool, takes_share: bool = True) -> Timing | None:
    """Start timing an exec on `stream`, or on its framework's current stream if that is None. None means host only.

    A timing that is no task's passes `takes_share=False`, so that it takes no stream time from the tasks it overlaps.
    """
    located = None
    try:
        if stream is None:
            if in_coroutine:  # other coroutines launch work on the same stream, or switch it
                return None
            if "cupy" not in _modules:
                try:
                    if not _modules["torch"].cuda.is_initialized():
                        return None
                except Exception:  # absent, or half imported
                    return None
        elif (located := _locate(stream)) is None:
            name = type(stream).__name__
            background.warn(
                "not a stream", f"stream= got a value of type {name} that is not a CUDA stream; no GPU time"
            )
            return None
        if _timer is None and (monotonic() < _next_search or not _find_driver()):
            return None
        return _timer.begin(located, takes_share)  # type: ignore[union-attr]
    except Exception as error:
        _count_failure(error)
        return None


def end(timing: Timing, done: Done, prompt: bool = False) -> None:
    """Finish timing an exec. `done` is called once: by the polling thread, or at once with None if it is host only.

    With `prompt`, somebody is waiting: polling is quick, and completion is found even if the work was not timed.
    """
    timer, interval = _timer, timing.interval
    try:
        if timer is not None:
            if interval.start is None and not prompt:
                _count_untimed(_AT_CAP)
            else:
                _poller.expect(interval, done, prompt)
                if _record_end(timer, timing, prompt):
                    _poller.attend(prompt)
                    return
                if _poller.withdraw(interval) is None:
                    return
            timing.drop()
            if interval.start is not None:  # its event goes back to the pool when the stream is next read
                timer.ask_to_read(timing)
                _poller.poll_soon()
        done(None)
    except Exception:
        background.report_fault()


def when_ready(is_ready: Callable[[], bool], done: Callable[[BaseException | None], None]) -> None:
    """Call `done` once `is_ready()` is true, or with what it raises. Beyond a cap, call it at once."""
    try:
        ticket = object()
        _poller.expect(ticket, done, prompt=False)
        if _poller.watch(ticket, is_ready):
            _poller.attend(at_once=True)
        elif _poller.withdraw(ticket):
            _count_untimed("too many results are pending")
            done(None)
    except Exception:
        background.report_fault()


def current_stream() -> object | None:
    """The current stream of the framework in use, as its own object."""
    if "torch" not in _modules and "cupy" not in _modules:
        return None
    with contextlib.suppress(Exception):
        if _timer is not None or (monotonic() >= _next_search and _find_driver()):
            from gputrace.cuda import streams

            assert _timer is not None
            return streams.current_object(_timer.has_context(_timer.driver.current_context()))
    return None


def using(stream: object) -> contextlib.AbstractContextManager[None]:
    """Make a CuPy or PyTorch stream current for a block. Any other object changes nothing."""
    if stream is None or ("torch" not in _modules and "cupy" not in _modules):
        return contextlib.nullcontext()
    from gputrace.cuda import streams

    return streams.using(stream)


def settle(deadline: float) -> bool:
    """Wait, until `deadline` on `time.monotonic`, for all that is pending now. It works without the polling thread."""
    return _poller.settle(deadline)


def give_up() -> None:
    """Call every pending `done` with None, after which the polling thread leaves the driver alone.

    Until the program exits, `prompt` work is spared: those who wait for it would take its results to be ready.
    """
    global _untimed
    abandoned = _poller.give_up(spare_prompt=threading.main_thread().is_alive())
    _untimed += abandoned


def untimed() -> int:
    """How many tasks have no device time because of a cap or a failure."""
    return _untimed


def _locate(stream: object) -> Located | None:
    global _locate
    from gputrace.cuda.streams import locate as _locate  # on first use, as it loads ctypes

    return _locate(stream)


def _find_driver() -> bool:
    global _timer, _next_search
    _next_search = max(_next_search, monotonic() - _SEARCH_BURST_S) + _SEARCH_EVERY_S
    try:
        from gputrace.cuda.driver import Driver
        from gputrace.cuda.timer import Timer

        timer = Timer(Driver())
    except (OSError, ImportError, AttributeError):  # not loaded yet, or a platform without it
        return False
    if _timer is None:
        _timer = timer
        os.register_at_fork(after_in_child=_forget_parent)
    return True


def _record_end(timer: Timer, timing: Timing, prompt: bool) -> bool:
    """Return whether the polling thread will now come across the exec."""
    context = timing.context
    try:
        if (recorded := timer.end(timing)) is None:
            return False
        if recorded:
            timer.ask_to_read(timing)
            return True
        _count_untimed(_AT_CAP)
    except Exception as error:
        from gputrace.cuda.driver import DriverError

        if isinstance(error, DriverError) and error.ends_context:
            context.note(error)
            if error.sticky:
                timing.timeline.end_without_event(timing.interval)
                timer.ask_to_read(timing)
                return True
            prompt = False
        _count_failure(error)
    timing.drop()
    return prompt and _poller.watch(timing.interval, lambda: _is_idle(timer, timing))


def _is_idle(timer: Timer, timing: Timing) -> bool:
    from gputrace.cuda.driver import DriverError

    try:
        return timer.is_idle(timing)
    except DriverError as error:
        if error.sticky:
            raise _fault(error) from None
        return True


def _read_devices() -> list[tuple[Hashable, DeviceTime | DeviceError | None]]:
    results: list[tuple[Hashable, DeviceTime | DeviceError | None]] = []
    if (timer := _timer) is None:
        return results
    for context in list(timer.busy):
        del timer.busy[context]  # out first: a thread that ends an exec meanwhile puts it back
        try:
            finished = context.read(BATCH)
        finally:
            if context.busy:
                timer.busy[context] = None
        for interval, outcome in finished:
            if isinstance(outcome, tuple):
                results.append((interval, DeviceTime(*outcome, context.device, context.device_uuid, interval.stream)))
            elif outcome is not None:
                results.append((interval, _fault(outcome)))
            else:
                _count_untimed(str(context.error or "its events could not be recorded or read"))
                results.append((interval, None))
    return results


def _fault(error: Exception) -> DeviceError:
    background.warn(
        ("device fault", str(error)),
        f"the GPU reported {error}: tasks pending on it are marked failed, and later ones get no GPU time",
    )
    return DeviceError(f"the GPU reported {error}; the fault may be another task's")


_AT_CAP = "too much work is pending on the device, or the driver gave no event"


def _count_untimed(reason: str) -> None:
    global _untimed
    _untimed += 1
    if "DEINITIALIZED" not in reason:  # the process is exiting
        background.warn(("untimed", reason), f"some tasks have no GPU time: {reason}")


def _count_failure(error: Exception) -> None:
    global _untimed
    from gputrace.cuda.driver import DriverError

    if not isinstance(error, DriverError):
        _untimed += 1
        background.report_fault()
    elif error.sticky:
        _untimed += 1
        _fault(error)
    else:
        _count_untimed(str(error))


def _forget_parent() -> None:
    global _timer, _next_search, _untimed
    if _timer is not None and _timer.has_seen_cuda:
        _next_search = float("inf")  # CUDA is unusable in the child of a process that had started it
    _timer, _untimed = None, 0


_poller = Poller(_read_devices)
