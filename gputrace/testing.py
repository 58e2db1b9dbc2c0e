"""Helpers for your own tests, which show the tasks that your code makes."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gputrace.capture import device_timing

if TYPE_CHECKING:
    from gputrace.pipeline.pipeline import Pipeline
    from gputrace.schema.record import Record

__all__ = ["capture"]


def _deadline() -> float:
    return time.monotonic() + 30


class _Captured(Sequence["Record"]):
    """The records captured so far. Each read first processes the tasks that have finished."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline: Pipeline | None = pipeline
        self.records: list[Record] = []

    def _current(self) -> list[Record]:
        if self.pipeline is not None:
            self.pipeline.drain(_deadline())
        return self.records

    def __getitem__(self, index: Any) -> Any:
        return self._current()[index]

    def __len__(self) -> int:
        return len(self._current())

    def __iter__(self) -> Iterator[Record]:
        return iter(self._current().copy())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._current() == list(other)

    def __repr__(self) -> str:
        return repr(self._current())


@contextmanager
def capture() -> Iterator[Sequence[Record]]:
    """Give the tasks, batches and groups that finish in the block, as they end, whatever the sample rate.

    It turns tracing on for the block if it is off. Leaving the block waits for device work, for up to 30 s.
    """
    from gputrace.runtime import runtime

    was_off = runtime.pipeline is None
    pipeline = runtime.borrow()
    captured, listeners = _Captured(pipeline), pipeline.processor.listeners
    pipeline.drain(_deadline())
    listener = captured.records.extend
    pipeline.call(lambda: listeners.append(listener), _deadline())
    try:
        yield captured
    finally:
        device_timing.settle(_deadline())
        pipeline.drain(_deadline())
        pipeline.call(lambda: listeners.remove(listener), _deadline())
        captured.pipeline = None
        if was_off and runtime.borrowed:
            runtime.shutdown()
