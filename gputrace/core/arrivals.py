"""Under `gputrace run`, the wait of an item in a standard queue becomes the queue phase of a traced call."""

from types import FrameType
from typing import Any, Protocol

from gputrace.capture.labels import Labels
from gputrace.capture.wrapping import Begin, Function
from gputrace.core.span import State


class Source(Protocol):
    def joined(self, alone: Begin, function: Function, labels: Labels) -> Begin:
        """How a decorated function begins. `alone` is for a call that no item waited for."""

    def begin_block(self, labels: tuple[Any, ...], frame: FrameType) -> State | None:
        """Enter the exec of a `with` block, if an item waited for it."""

    def forget(self) -> None:
        """The program has accounted for what this consumer took."""


source: Source | None = None  # set before the program's first line, or never
