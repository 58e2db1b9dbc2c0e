"""Device time for an exec: two events on its stream, read later by the polling thread. Nothing here raises."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING, Any

from gputrace.capture.poller import Finished, Poller
from gputrace.core import observers
from gputrace.core.buffer import buffer
from gputrace.core.identity import identity_of
from gputrace.core.observers import Observer
from gputrace.core.span import RUNNING, SENT, WAITING, Span
from gputrace.cuda import streams
from gputrace.native.twins import bind, twin
from gputrace.process import logs
from gputrace.process.fork import reset_in_child

if TYPE_CHECKING:
    from gputrace.cuda.timeline import Interval, Times
    from gputrace.cuda.timer import Timer, Timing

# A search for the driver that fails costs as much as fifty tasks, so after a burst they are spaced out.
_SEARCH_EVERY_S, _SEARCH_BURST_S = 0.05, 1.0
_NOTICEABLE_NS = 1_000_000
_DEVICE = "device"
_AT_CAP = "too much work is pending on the device"


class DeviceError(RuntimeError):
    """The device faulted while the work was pending, or its end could not be seen."""


_modules: dict[str, Any] = sys.modules
_timer: Timer | None = None
_next_search = 0.0
_is_unusable = False  # as CUDA is in the child of a process that had started it
_untimed = 0


class _DeviceObserver(Observer):
    """Times each exec that has a stream, and keeps its span open until the device has finished."""

    @twin
    def on_start(self, span: Span | None, stream: object, in_coroutine: bool, /) -> None:
        is_current = stream is None or type(stream) is streams.CurrentOn
        if stream is False or span is None or (is_current and not _may_use_cuda()):
            return
        if is_wanted(span) and (timing := begin(stream, in_coroutine)) is not None:
            span.timings = (timing,)

    @twin
    def on_end(self, span: Span, /) -> None:
        if span.timings:
            _end_timings(span)


def _may_use_cuda() -> bool:
    """Whether a framework may have a current stream."""
    try:
        return "cupy" in _modules or ("torch" in _modules and bool(_modules["torch"].cuda.is_initialized()))
    except Exception:  # half imported
        return False


def _end_timings(span: Span) -> None:
    if span.stage != RUNNING:  # abandoned meanwhile, but its events must go back
        stop_timing(span)
        return
    timings, span.timings = span.timings, ()
    span.keep_open(_DEVICE)
    done = functools.partial(_device_done, span)
    if timings:
        end(timings[0], done) if len(timings) == 1 else _end_all(timings, done)
    else:  # another thread has stopped its timing meanwhile
        done(None)


def _end_refused(span: Span, timing: Timing, event: int, code: int) -> None:
    """Go on with an `end` whose second event the extension could not record."""
    failure = None
    try:
        if _timer is not None:
            _timer.refuse_end(timing, event, code)
    except Exception as error:
        failure = count_failure(error)
    finally:
        poller.withdraw(timing.interval)
        drop(timing)
        logs.guarded(_device_done, span, failure)


def _device_failed(span: Span, error: Exception | None) -> None:
    _device_done(span, None if error is None else count_failure(error))


def is_wanted(span: Span) -> bool:
    """Whether the `gpu_timing` setting asks for this span to be timed."""
    setting = buffer.gpu_timing
    return setting == "all" or (setting == "sampled" and any(identity_of(s).sampled for s in span.members or [span]))


def waits_for_device(span: Span) -> bool:
    """Whether its exec has ended, and its stream has yet to be seen to finish the work."""
    return span.stage == WAITING and _DEVICE in (span.waits or ())


def stop_timing(span: Span) -> None:
    timings, span.timings = span.timings, ()
    for timing in timings:
        drop(timing)


def stop_timing_current(span: Span) -> None:
    """Stop timing an exec that goes on as a coroutine, if its stream is the current one, which others use too."""
    with contextlib.suppress(Exception):
        if (located := streams.current(has_context())) is not None and located[0] == span.timings[0].handle:
            stop_timing(span)


def _device_done(span: Span, outcome: Times | DeviceError | None) -> None:
    if span.stage >= SENT:
        return
    if isinstance(outcome, DeviceError):
        span.note_error(outcome)
        span.release(_DEVICE, monotonic_ns())
    elif outcome is None:
        span.release(_DEVICE, None)
    else:
        span.device, span.detailed = outcome, True
        span.release(_DEVICE, outcome.end_ns)
        if span.stage == WAITING:
            buffer.notice(span)


def begin(stream: object, in_coroutine: bool, basis: int = 0) -> Timing | None:
    """Start timing an exec on `stream`, or on its framework's current stream if that is None. None means host only.

    `basis` is one of the reasons in `cuda.timeline` for timing it there.
    """
    # Other coroutines launch work on the current stream too, or switch it.
    if in_coroutine and (stream is None or type(stream) is streams.CurrentOn):
        return None
    try:
        return start(stream, True, basis)
    except Exception as error:
        count_failure(error)
        return None


def start(stream: object, has_start: bool, basis: int = 0) -> Timing | None:
    """As `begin`, but it raises what the driver reports. Without `has_start`, it only finds the stream."""
    if stream is None or type(stream) is streams.CurrentOn:
        if not _may_use_cuda() or (timer := _timer or _find_driver(not has_start)) is None:
            return None
        located = streams.current(bool(timer.device_count) or timer.has_context(), stream)
        return None if located is None else timer.begin(located, False, has_start, basis)
    if (located := streams.locate(stream)) is None:
        name = type(stream).__name__
        logs.warn("not a stream", f"stream= got a value of type {name} that is not a CUDA stream; no GPU time")
        return None
    timer = _timer or _find_driver(not has_start)
    return None if timer is None else timer.begin(located, True, has_start, basis)


def end(timing: Timing, done: Callable[[Times | DeviceError | None], None]) -> None:
    """Finish timing an exec. `done` is called once: by the polling thread, or at once if there is nothing to read."""

    def read(outcome: Any) -> None:
        done(count_failure(outcome) if isinstance(outcome, Exception) else outcome)

    recorded: bool | None = False
    failure = None
    try:
        if timing.interval.start:
            recorded = record_end(timing, read, prompt=False)
        if recorded is False:
            count_failure(_AT_CAP)
    except Exception as error:
        failure = count_failure(error)
    finally:  # also on Ctrl-C, or the task would stay open
        if not recorded:
            logs.guarded(lambda: done(failure))


def _end_all(timings: Sequence[Timing], done: Callable[[Times | DeviceError | None], None]) -> None:
    """As `end`, for an exec on several streams. Its times are those of the stream that finishes last."""
    from gputrace.cuda.timeline import SUSPECTED

    outcomes: list[Times | DeviceError | None] = []

    def gather(interval: Interval, outcome: Times | DeviceError | None) -> None:
        # A stream that was only suspected counts if nothing else can explain its being busy.
        if isinstance(outcome, tuple) and interval.basis == SUSPECTED:
            waited_ns = outcome.start_ns + interval.lead_ns - interval.start_recorded_ns
            outcome = None if outcome.overlapped or waited_ns > _NOTICEABLE_NS else outcome
        outcomes.append(outcome)
        if len(outcomes) == len(timings):
            faults = [each for each in outcomes if isinstance(each, DeviceError)]
            times = [each for each in outcomes if isinstance(each, tuple)]
            done(faults[0] if faults else max(times, key=lambda each: each.end_ns, default=None))

    for timing in timings:
        end(timing, functools.partial(gather, timing.interval))


def record_end(timing: Timing, read: Callable[[Any], None], prompt: bool) -> bool | None:
    """Record the second event, and have `read` called with its `Times`, a `DriverError`, or None if it is given up on.

    That happens only if the result is true. None means host only by the rules, and False that no event is free.
    """
    timer, recorded = _timer, None
    if timer is None:  # in a forked child
        return None
    poller.expect(timing.interval, read, prompt)
    try:
        recorded = timer.end(timing)
    finally:  # also on Ctrl-C, which must not leave the stream's later work unread
        if recorded:
            timer.reader.busy[timing.timeline] = timing.context
            poller.attend(prompt)
        else:
            poller.withdraw(timing.interval)
            drop(timing)
    return recorded


def drop(timing: Timing) -> None:
    """Forget an exec that will not be timed after all."""
    timing.drop()
    if _timer is not None and timing.interval.has_end_mark:
        _timer.reader.busy[timing.timeline] = timing.context
        poller.poll_soon()


def is_idle(timing: Timing) -> bool:
    """Whether the exec's stream has finished all its work. It raises what the driver reports."""
    assert _timer is not None
    return _timer.is_idle(timing)


def has_context() -> bool:
    return _timer is not None and _timer.has_context()


def has_several_devices() -> bool:
    return _timer is not None and _timer.device_count > 1


def current_stream() -> object | None:
    """The current stream of the framework in use, as its own object."""
    if "torch" in _modules or "cupy" in _modules:
        with contextlib.suppress(Exception):
            if (timer := _timer or _find_driver(True)) is not None:
                return streams.current_object(timer.has_context())
    return None


def settle(deadline: float) -> bool:
    """Wait, until `deadline` on `time.monotonic`, for all that is pending now. It works without the polling thread."""
    return poller.settle(deadline)


def give_up() -> None:
    """Stop waiting for the tasks that are pending, after which the polling thread leaves the driver alone.

    Futures that wait for the device go on waiting until the program exits, and then they fail.
    """
    global _untimed
    error = None if threading.main_thread().is_alive() else DeviceError("the program exited before the work was done")
    abandoned = poller.give_up(error)
    _untimed += abandoned


def untimed() -> int:
    """How many tasks have no device time because of a cap or a failure."""
    return _untimed


def count_failure(error: Exception | str) -> DeviceError | None:
    """Count a task that was left untimed, and say why. If the device has faulted, return the error for the task."""
    global _untimed
    from gputrace.cuda.driver import DriverError

    _untimed += 1
    if not isinstance(error, DriverError | str):
        logs.report_fault()
    elif isinstance(error, DriverError) and error.sticky:
        return fault(error)
    elif "DEINITIALIZED" not in str(error):  # the process is exiting
        logs.warn(("untimed", str(error)), f"some tasks have no GPU time: {error}")
    return None


def _count_raised(error: Exception) -> None:
    try:
        raise error
    except Exception:  # in here, so that a fault of our own is logged with its traceback
        count_failure(error)


def fault(error: Exception) -> DeviceError:
    logs.warn(
        ("device fault", str(error)),
        f"the GPU reported {error}: tasks pending on it are marked failed, and later ones get no GPU time",
    )
    return DeviceError(f"the GPU reported {error}; the fault may be another task's")


def _find_driver(for_future: bool) -> Timer | None:
    """Look for a driver that the program has loaded. A future always looks, as its step may have just done so."""
    global _timer, _next_search
    if _is_unusable or ((now := monotonic()) < _next_search and not for_future):
        return None
    _next_search = min(max(_next_search, now - _SEARCH_BURST_S), now) + _SEARCH_EVERY_S
    try:
        from gputrace.cuda.driver import Driver
        from gputrace.cuda.timer import Timer

        timer = Timer(Driver())
    except (OSError, ImportError, AttributeError):  # not loaded yet, or a platform without it
        return None
    if _timer is None:
        _timer = timer
        reset_in_child(_forget_parent)
    return _timer


def _read_devices() -> tuple[Finished, bool, bool]:
    return ((), False, False) if _timer is None or not _timer.reader.busy else _timer.reader.read()


def _forget_parent() -> None:
    global _timer, _is_unusable, _untimed
    _is_unusable |= _timer is not None and _timer.has_seen_cuda
    _timer, _untimed = None, 0


poller = Poller(_read_devices)
observer = _DeviceObserver()
observers.everywhere.append(observer)
bind(device_observer=observer, poller=poller, device_globals=globals(), DEVICE=_DEVICE, modules=_modules)
bind(CurrentOn=streams.CurrentOn, locate_stream=streams.locate, current_stream=streams.current, is_wanted=is_wanted)
bind(begin_timing=begin, end_timings=_end_timings, end_refused=_end_refused, device_failed=_device_failed)
bind(count_raised=_count_raised)
