"""Training loops: what each one's thread has done since its last step ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from threading import current_thread
from time import monotonic_ns
from typing import Any
from weakref import ref

from gputrace.core.call_stack import Stack
from gputrace.core.worker import Worker
from gputrace.schema.causes import STEP_PARTS, Cause

PARTS = {kind: Cause(kind) for kind in STEP_PARTS}
_OPAQUE = ("data", "backward", "checkpoint", "evaluation")  # whatever runs inside one of these is part of it
_MOST_SEGMENTS = 2048

Segment = tuple[int, int, Cause]
Timeline = tuple[list[Segment], dict[Cause, int], int]  # a loop's `segments`, `earlier_ns` and `earlier_until_ns`

loops: dict[Worker, Loop] = {}
on_abandon: list[Callable[[], object]] = []  # each ends what follows the loops' last steps


class Loop:
    """One thread's loop. Only that thread changes it. Its segments never overlap, and between them is untraced code."""

    has_been_made = False  # until then, the writer does not look for steps

    def __init__(self, worker: Worker) -> None:
        Loop.has_been_made = True
        self.worker, self._thread = worker, ref(current_thread())
        self.step: Any = None  # the span of the step that is open
        self.steps = 0  # that have ended
        self.is_manual = False  # the program marks its steps
        self.is_watched = False  # it is known to train, or is likely to
        self.segments: list[Segment] = []
        self.earlier_ns: dict[Cause, int] = {}  # the time of segments that were too many to keep
        self.earlier_until_ns = 0
        self.open: list[Cause] = []
        self.since_ns = monotonic_ns()  # of the last change
        self.next_task: Cause | None = None  # what the task that is about to begin is, if it is a model's call
        self.step_ended_at: Stack = ()  # the stack at the end of a recent step
        self.training: Any = None  # what decides where an automatic step ends
        self.sightings: deque[tuple[int, Cause]] = deque(maxlen=4096)  # the watchdog's, between segments

    def is_orphaned(self) -> bool:
        """Whether its thread has ended."""
        return (thread := self._thread()) is None or not thread.is_alive()

    def enter(self, cause: Cause) -> int:
        """Begin a part, and return what `leave` needs."""
        if stack := self.open:
            self._close()
            if stack[-1].kind in _OPAQUE and (cause.kind, stack[-1].kind) != ("collective", "backward"):
                cause = stack[-1]
        else:
            self.since_ns = monotonic_ns()
        stack.append(cause)
        return len(stack) - 1

    def leave(self, depth: int) -> None:
        """End a part, and any that an exception left open inside it."""
        if len(self.open) > depth:
            self._close()
            del self.open[depth:]

    def cover(self, start_ns: int, cause: Cause) -> None:
        """Give one cause all the time from then up to the last change."""
        segments = self.segments
        while segments and segments[-1][0] >= start_ns:
            segments.pop()
        start_ns = max(start_ns, segments[-1][1] if segments else self.earlier_until_ns)
        if start_ns < self.since_ns:
            segments.append((start_ns, self.since_ns, cause))

    def cut(self) -> Timeline:
        """Take what there is up to now, which `since_ns` then is. The parts that are open stay so."""
        if self.open:
            self._close()
        else:
            self.since_ns = monotonic_ns()
        taken = self.segments, self.earlier_ns, self.earlier_until_ns
        self.segments, self.earlier_ns, self.earlier_until_ns = [], {}, self.since_ns
        return taken

    def _close(self) -> None:
        start_ns, cause, segments = self.since_ns, self.open[-1], self.segments
        self.since_ns = monotonic_ns()
        if segments and segments[-1][2] is cause and segments[-1][1] == start_ns:
            start_ns = segments.pop()[0]
        segments.append((start_ns, self.since_ns, cause))
        if len(segments) > _MOST_SEGMENTS:
            for start_ns, self.earlier_until_ns, cause in segments[: _MOST_SEGMENTS // 2]:
                if cause in self.earlier_ns or len(self.earlier_ns) < _MOST_SEGMENTS:
                    self.earlier_ns[cause] = self.earlier_ns.get(cause, 0) + self.earlier_until_ns - start_ns
            del segments[: _MOST_SEGMENTS // 2]
