"""Where the program's threads meet the pipeline: the switch, the bounded buffer, and the settings they need."""

from collections import deque
from collections.abc import Callable, Mapping

from gputrace.core.entry import Entry, Label, Row

OTHER = "(other)"  # the label that stands for all those beyond a cap

_WAKE_AT = 2048
_MOST_OVERFLOW_LABELS = 1000

Overflow = dict[tuple[str | None, str | None, str], int]  # tasks by model, action and result


class Buffer:
    """No method blocks or takes a lock: they run in signal handlers and finalisers too."""

    __slots__ = ("entries", "gpu_timing", "limit", "on", "overflow", "roomy", "thresholds", "wake")

    def __init__(self) -> None:
        self.on = False
        self.gpu_timing = "all"
        self.thresholds: Mapping[str | None, int] = {"*": 0}
        self.reset(lambda: None)

    def __reduce__(self) -> str:
        """In another process it is that process's own."""
        return "buffer"

    def reset(self, wake: Callable[[], None]) -> None:
        # A list is a notice that the exec or the device work of a task that is still open has ended.
        self.entries: deque[Entry | Row | list[Entry]] = deque()
        self.overflow: Overflow = {}
        self.wake = wake
        self.resize(0)

    def resize(self, limit: int) -> None:
        self.limit = limit
        self.roomy = min(limit // 4, _WAKE_AT)

    def threshold(self, model: str | None) -> int:
        return self.thresholds.get(model, self.thresholds["*"])

    def put(self, entry: Entry | Row) -> None:
        entries = self.entries
        held = len(entries)
        if held < self.limit:
            entries.append(entry)
            if held == self.roomy:
                self.wake()
        elif isinstance(entry, tuple):
            self._count_overflow(entry[0].label, "ok")
        elif entry.kind == "task":
            self._count_overflow(entry.site.label, entry.result)

    def notice(self, entry: Entry) -> None:
        """Tell blame of an exec whose task stays open. Notices give way to finished tasks."""
        if len(self.entries) < self.roomy:
            self.entries.append([entry])

    def finished_tasks(self) -> int:
        held = self.entries.copy()
        return sum(isinstance(item, tuple) or (isinstance(item, Entry) and item.kind == "task") for item in held)

    def _count_overflow(self, label: Label, result: str) -> None:
        overflow, key = self.overflow, (*label, result)
        if key not in overflow and len(overflow) >= _MOST_OVERFLOW_LABELS:
            key = (OTHER, OTHER, result)
        overflow.setdefault(key, 0)
        overflow[key] += 1  # no call between the read and the write, so no other thread runs


buffer = Buffer()
