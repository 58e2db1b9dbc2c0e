"""Tell a future when work on a stream is done. It succeeds only once the driver has said so, and otherwise fails."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from gputrace.capture import device_timing
from gputrace.capture.device_timing import DeviceError
from gputrace.cuda.driver import DriverError
from gputrace.cuda.reader import PATIENCE_NS
from gputrace.cuda.streams import LEGACY_STREAM, PER_THREAD_STREAM
from gputrace.cuda.timer import Timing
from gputrace.process import logs

_ATTEMPTS = 3

# It is given the error, if the work failed or its end was not seen, and the host time of the end if that is known.
Done = Callable[[BaseException | None, int | None], None]


class StreamWait:
    """The wait for a stream, or for the framework's current one. Make it before the work, on the work's thread."""

    def __init__(self, stream: object) -> None:
        self._stream = stream
        self._timing: Timing | None = None
        self._error: DriverError | None = None
        self._find_stream()
        # Nothing can be launched on a device that has faulted, so a step that did not ask for it is not held to it.
        self._is_excused = stream is None and self._error is not None and self._error.ends_context

    def is_needed(self) -> bool:
        """Whether there is a stream to wait for. Ask after the work, which may have been the first to use CUDA."""
        for _ in range(_ATTEMPTS):
            if self._timing is None and not self._is_excused:
                self._find_stream()
            if self._error is None:
                break
        return self._timing is not None or (self._error is not None and not self._is_excused)

    def when_over(self, done: Done) -> None:
        """Call `done` once, at the end of all that the stream holds now."""
        timing, error = self._timing, self._error
        if timing is not None:
            try:
                recorded = device_timing.record_end(timing, lambda outcome: _report(outcome, done), prompt=True)
            except DriverError as failure:
                recorded, error = False, failure
            if recorded:
                return
            # The legacy stream refuses an event while another is being captured, and may still hold the work.
            if recorded is None and (timing.handle > LEGACY_STREAM or timing.is_default):
                done(None, None)
                return
            # Another thread cannot ask about a stream whose handle depends on the thread.
            if timing.handle != PER_THREAD_STREAM and timing.green is None:
                device_timing.poller.watch(_IdleTest(timing), lambda error: done(error, None), prompt=True)
                return
        done(_unseen(error), None)

    def _find_stream(self) -> None:
        try:
            self._timing, self._error = device_timing.start(self._stream, has_start=False), None
        except DriverError as error:
            self._error = error.with_traceback(None)
        except Exception:
            logs.report_fault()


class _IdleTest:
    """Asks the stream itself, where no event could be recorded on it."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._answered_ns = monotonic_ns()

    def __call__(self) -> bool:
        try:
            is_idle = device_timing.is_idle(self._timing)
        except DriverError as error:
            if error.ends_context or monotonic_ns() - self._answered_ns > PATIENCE_NS:
                raise _unseen(error) from None
            return False
        self._answered_ns = monotonic_ns()
        return is_idle


def _report(outcome: Any, done: Done) -> None:
    if isinstance(outcome, DriverError):
        done(_unseen(outcome), None)
    elif isinstance(outcome, BaseException):
        done(outcome, None)
    else:
        done(None, outcome.end_ns)


def _unseen(error: DriverError | None) -> DeviceError:
    if error is not None and error.sticky:
        return device_timing.fault(error)
    return DeviceError(f"the end of the work on the GPU could not be seen: {error or 'no CUDA event is free'}")
