"""Where the program's threads meet the pipeline: the switch, the bounded buffer, and the settings they need."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

OTHER = "(other)"  # the label that stands for all those beyond a cap

_WAKE_AT = 2048
_MOST_OVERFLOW_LABELS = 1000

Overflow = dict[tuple[str | None, str | None, str], int]  # tasks by model, action and result


class Buffer:
    """The finished spans that wait for the writer. No method takes a lock, as they run in signal handlers too."""

    __slots__ = ("entries", "gpu_timing", "limit", "on", "overflow", "roomy", "thresholds", "wake")

    def __init__(self) -> None:
        self.on = False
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
        self.wake = wake
        self.resize(0)

    def resize(self, limit: int) -> None:
        self.limit = limit
        self.roomy = min(limit // 4, _WAKE_AT)

    def threshold(self, model: str | None) -> int:
        return self.thresholds.get(model, self.thresholds["*"])

    def put(self, span: Any) -> None:
        entries = self.entries
        held = len(entries)
        if held < self.limit:
            entries.append(span)
            if held == self.roomy:
                self.wake()
        elif span.kind == "task":
            overflow, key = self.overflow, (*span.site.label, span.result)
            if key not in overflow and len(overflow) >= _MOST_OVERFLOW_LABELS:
                key = (OTHER, OTHER, span.result)
            overflow.setdefault(key, 0)
            overflow[key] += 1  # no call between the read and the write, so no other thread runs

    def notice(self, span: Any) -> None:
        """Tell blame of an exec whose task stays open. Notices give way to finished tasks."""
        if len(self.entries) < self.roomy:
            self.entries.append([span])

    def finished_tasks(self) -> int:
        held = self.entries.copy()
        return sum(type(item) is not list and item.kind == "task" for item in held)


buffer = Buffer()
