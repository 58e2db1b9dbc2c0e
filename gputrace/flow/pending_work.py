"""The work that a step has set going and not waited for: on streams, and in what it gave to `complete_when`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from time import monotonic_ns
from typing import Any

from gputrace.capture import completion, device_timing
from gputrace.capture.device_waits import Done, StreamWait
from gputrace.core.observers import Observer
from gputrace.cuda.streams import PER_THREAD_STREAM, CurrentOn, current, locate


def chosen_stream() -> object | None:
    """The framework's current stream, unless it is a default one, which nobody chose."""
    stream = device_timing.current_stream()
    located = None if stream is None else locate(stream)
    return stream if located is not None and located[0] > PER_THREAD_STREAM else None


def error_of(future: Any) -> BaseException | None:
    return CancelledError() if future.cancelled() else completion.error_of(future)


class PendingWork(Observer):
    """The unfinished work of one step. It has its own events, as a task's depend on settings and may be given up."""

    def __init__(self, stream: object) -> None:
        self.error: BaseException | None = None
        self.end_ns: int | None = None
        self.last_stream: object = None
        self._streams: dict[Hashable, StreamWait] = {}
        self._awaited: list[object] = []
        self._is_host_only = stream is False
        self._lock = threading.Lock()
        self._left = 1  # the step itself
        self._when_over: Callable[[], object] | None = None
        if stream is None:
            self._streams[None] = StreamWait(None)
        else:
            self.uses(stream)

    def uses(self, stream: object) -> None:
        """Note a stream to wait for. `None` means the framework's current one, if somebody chose it."""
        if type(stream) is CurrentOn:
            if (located := current(False, stream)) is not None and located[:2] not in self._streams:
                self._streams[located[:2]] = StreamWait(stream)
            stream = None
        if stream is False or (stream is None and (stream := chosen_stream()) is None):
            return
        if (located := locate(stream)) is not None:
            self.last_stream = stream
            if located[:2] not in self._streams:
                self._streams[located[:2]] = StreamWait(stream)

    def on_start(self, span: object, stream: object, in_coroutine: bool) -> None:
        self.uses(stream)

    def on_awaited(self, awaited: object) -> None:
        self._awaited.append(awaited)

    def has_any(self) -> bool:
        """Whether there is anything to wait for, now that the step has returned."""
        if not self._is_host_only:
            self.uses(None)
        self._streams = {key: wait for key, wait in self._streams.items() if wait.is_needed()}
        return bool(self._awaited or self._streams)

    def watch(self, has_failed: bool) -> None:
        """Start the waits, on the step's thread. A device is awaited even after a failure: it may use the arguments."""
        for wait in self._streams.values():
            wait.when_over(self._expect())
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
            self._expect()
            device_timing.poller.watch(are_ready, self._one_less, prompt=True)
        for future in futures:
            self._expect()
            try:
                future.add_done_callback(lambda done: self._one_less(error_of(done)))
            except Exception as error:
                self._one_less(error)

    def _expect(self) -> Done:
        with self._lock:
            self._left += 1
        return self._one_less

    def _one_less(self, error: BaseException | None, end_ns: int | None = None) -> None:
        with self._lock:
            self.end_ns = max(end_ns or monotonic_ns(), self.end_ns or 0)
            if self.error is None:
                self.error = error
            self._left -= 1
            if self._left:
                return
            when_over, self._when_over = self._when_over, None
        assert when_over is not None
        when_over()
