"""Where the program's threads meet the pipeline: the switch, the bounded buffer, and the settings they need."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from gputrace.core import payload
from gputrace.native.twins import bind
from gputrace.schema.record import OTHER

_WAKE_AT, _WAKE_AT_BYTES = 2048, 2_000_000
_MOST_OVERFLOW_LABELS = 1000

Overflow = dict[tuple[str | None, str | None, str], int]  # tasks by model, action and result


class Buffer:
    """The finished spans that wait for the writer. No method takes a lock, as they run in signal handlers too."""

    __slots__ = (
        *("on", "gpu_timing", "thresholds", "entries", "overflow", "limit", "roomy", "payload_size", "payload_limit"),
        *("wake", "needs_writer", "start_writer"),
    )

    def __init__(self) -> None:
        self.on = False
        self.needs_writer = False  # it has no thread: none could be started, or a forked child has traced nothing
        self.start_writer: Callable[[], object] = lambda: None
        self.gpu_timing = "all"
        self.thresholds: Mapping[str | None, int] = {"*": 0}
        self.reset(lambda: None)

    def __reduce__(self) -> str:
        """Pickle by name, so that another process uses its own buffer."""
        return "buffer"

    def reset(self, wake: Callable[[], None]) -> None:
        # Finished spans. One in a list is a notice: its exec or its device work has ended, but it is still open.
        self.entries: deque[Any] = deque()
        self.overflow: Overflow = {}
        self.payload_size = 0
        self.wake = wake
        self.resize(0, 0)

    def resize(self, limit: int, payload_limit: int) -> None:
        self.limit, self.payload_limit = limit, payload_limit
        self.roomy = min(limit // 4, _WAKE_AT)

    def threshold(self, model: str | None) -> int:
        return self.thresholds.get(model, self.thresholds["*"])

    def put(self, span: Any) -> None:
        """Take a finished span, or count it as lost. This and `notice` are the reference for native/buffer.c."""
        entries = self.entries
        held = len(entries)
        try:
            fits = held < self.limit and (not (span.attributes or span.detailed) or self._take_payload(span))
        except RuntimeError:  # the caller is at the recursion limit, or another thread is adding attributes
            fits = True
        if fits:
            entries.append(span)
            if held == self.roomy:
                self.wake()
        else:
            self._count_overflow(span)

    def _count_overflow(self, span: Any) -> None:
        if span.kind == "task":
            overflow, key = self.overflow, (*span.site.label, span.result)
            if key not in overflow and len(overflow) >= _MOST_OVERFLOW_LABELS:
                key = (OTHER, OTHER, span.result)
            overflow.setdefault(key, 0)
            overflow[key] += 1  # no call between the read and the write, so no other thread runs

    def _take_payload(self, span: Any) -> bool:
        size = span.payload_size = payload.size_of(span)
        if (before := self.payload_size) + size > self.payload_limit:
            return False
        self.payload_size += size
        if before <= _WAKE_AT_BYTES < before + size:
            self.wake()
        return True

    def notice(self, span: Any) -> None:
        """Tell blame of an exec whose task stays open. Notices give way to finished tasks."""
        if len(self.entries) < self.roomy:
            self.entries.append([span])

    def finished_tasks(self) -> int:
        held = self.entries.copy()
        return sum(type(item) is not list and item.kind == "task" for item in held)


buffer = Buffer()
bind(Buffer=Buffer, buffer=buffer)
