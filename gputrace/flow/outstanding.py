"""The work that a step has set going and not waited for: on streams, and in what it gave to `complete_when`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from time import monotonic_ns
from typing import Any

from gputrace.capture import completion, device
from gputrace.cuda.driver import PER_THREAD_STREAM
from gputrace.cuda.streams import locate


def chosen_stream() -> object | None:
    """The framework's current stream, unless it is a default one, which nobody chose."""
    stream = device.current_stream()
    located = None if stream is None else locate(stream)
    return stream if located is not None and located[0] > PER_THREAD_STREAM else None


def error_of(future: Any) -> BaseException | None:
    return CancelledError() if future.cancelled() else completion.error_of(future)


def _watch(stream: object) -> device.Timing | None:
    return device.begin(stream, in_coroutine=False, takes_share=False)


class Outstanding:
    """It has events of its own, as a task's depend on the settings and may be given up on."""

    def __init__(self, stream: object) -> None:
        self.error: BaseException | None = None
        self.end_ns: int | None = None
        self.last_stream: object = None
        self._streams: dict[Hashable, tuple[object, device.Timing | None]] = {}
        self._awaited: list[object] = []
        self._is_host_only = stream is False
        self._lock = threading.Lock()
        self._left = 1  # the step itself
        self._when_over: Callable[[], object] | None = None
        if stream is None:
            self._streams[None] = None, _watch(None)
        else:
            self.uses(stream)

    def uses(self, stream: object) -> None:
        if stream is False or (stream is None and (stream := chosen_stream()) is None):
            return
        if (located := locate(stream)) is not None:
            self.last_stream = stream
            if located[:2] not in self._streams:
                self._streams[located[:2]] = stream, _watch(stream)

    def awaits(self, awaited: object) -> None:
        self._awaited.append(awaited)

    def take_stock(self) -> bool:
        """The step has returned. Is there anything to wait for?"""
        if not self._is_host_only and (stream := chosen_stream()) is not None:
            self.uses(stream)
        for key, (stream, timing) in self._streams.items():
            if timing is None:  # the step may have been the one to start CUDA
                self._streams[key] = stream, _watch(stream)
        return bool(self._awaited) or any(timing is not None for _, timing in self._streams.values())

    def watch(self, has_failed: bool) -> None:
        """Call it on the step's thread. Device work is awaited even after a failure: it may be using the arguments."""
        for _, timing in self._streams.values():
            if timing is not None:
                device.end(timing, self._expect(), prompt=True)
        for awaited in () if has_failed else self._awaited:
            self._watch_awaited(awaited)
        self._awaited.clear()

    def defer(self, when_over: Callable[[], object]) -> bool:
        """Have another thread call `when_over`; or return False, if all is over already."""
        with self._lock:
            self._left -= 1
            if self._left:
                self._when_over = when_over
            return bool(self._left)

    def _watch_awaited(self, awaited: object) -> None:
        try:
            futures, are_ready = completion.parts_of(awaited)
        except Exception:  # `complete_when` says so, if tracing is on
            return
        if are_ready is not None:
            device.when_ready(are_ready, self._expect())
        for future in futures:
            self._expect()
            try:
                future.add_done_callback(lambda done: self._one_less(error_of(done)))
            except Exception as error:
                self._one_less(error)

    def _expect(self) -> Callable[[device.DeviceTime | BaseException | None], None]:
        with self._lock:
            self._left += 1
        return self._one_less

    def _one_less(self, outcome: device.DeviceTime | BaseException | None) -> None:
        end_ns = outcome.end_ns if isinstance(outcome, device.DeviceTime) else monotonic_ns()
        with self._lock:
            self.end_ns = max(end_ns, self.end_ns or 0)
            if self.error is None and isinstance(outcome, BaseException):
                self.error = outcome
            self._left -= 1
            if self._left:
                return
            when_over, self._when_over = self._when_over, None
        assert when_over is not None
        when_over()
