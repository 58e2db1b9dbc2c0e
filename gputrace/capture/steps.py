"""The spans of a training loop, and `step`, which marks one by hand."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from gputrace.capture.caller_frame import compiling
from gputrace.capture.labels import AttributeMap, Labels, site_of
from gputrace.capture.start import start
from gputrace.capture.task import NO_TASK, Task
from gputrace.core import observers
from gputrace.core.buffer import buffer
from gputrace.core.identity import identity_of
from gputrace.core.loops import PARTS, Loop, Timeline, loops
from gputrace.core.recursion import check_room
from gputrace.core.sites import Site, site_for
from gputrace.core.span import Span, set_innermost
from gputrace.core.units import announce_work, on_first_unit
from gputrace.core.worker import this_thread
from gputrace.schema.causes import STEP_PARTS, Cause, task_name

MOST_CHILDREN = 512  # tasks and parts of one step

_BLOCK = "block"
_MOST_LOOPS = 64
_HOST_PARTS = ("data", "checkpoint", "evaluation", "collective")
_SHORTEST_PART_NS = 20_000
_PART_SITES = {kind: site_for(None, kind, None, None, None, None) for kind in STEP_PARTS}


class StepSpan(Span):
    """The span of a step. It ends on the host, and waits for the device times of its parts before it is delivered."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.kind, self.detailed = "step", True
        self.children: list[Span] = []
        self.loop: Loop | None = None
        self.timeline: Timeline = [], {}, 0
        self.host_end_ns = 0

    def adopt(self, child: Span) -> None:
        if len(self.children) < MOST_CHILDREN:
            self.children.append(child)
            if child.parent is None and child.identity is None:
                child.parent = identity_of(self)

    def release(self, reason: object, at_ns: int | None, leaves_group: bool = True) -> bool:
        """Release it without moving its end for a task, whose work on the device does not make the step longer."""
        return super().release(reason, None if type(reason) is int else at_ns, leaves_group)

    def close(self, loop: Loop, end_ns: int | None = None, timeline: Timeline | None = None) -> None:
        """End it now, or at an earlier time, with what the loop had done by then."""
        self.loop, self.timeline = loop, timeline or loop.cut()
        self.host_end_ns = end_ns or loop.since_ns
        for start_ns, until_ns, cause in self.timeline[0]:
            is_shown = cause.kind in _HOST_PARTS and until_ns - start_ns >= _SHORTEST_PART_NS
            if is_shown and len(self.children) < MOST_CHILDREN:
                part = PartSpan(cause.kind, self, self.executor)
                part.end_in_past(start_ns, until_ns)
        if self.kind == "step":
            self.step_number = loop.steps = loop.steps + 1
        self.release(_BLOCK, self.host_end_ns)
        self.stop_running()


class PartSpan(Span):
    """The span of a part of a step. It is the parent of nothing, and holds no executor, so tasks stay as they were."""

    def __init__(self, part: str, step: StepSpan, executor: str | None) -> None:
        super().__init__(_PART_SITES[part])
        self.kind, self.holds_executor = "part", False
        self.worker, self.executor, self._step = step.worker, executor, step
        step.adopt(self)
        step.keep_open(self)

    def deliver(self, leaves_group: bool = True) -> None:
        super().deliver(leaves_group)
        step = vars(self).pop("_step")  # or the two would form a cycle
        step.release(self, None)


def open_step(loop: Loop, span: Any, start_ns: int | None = None) -> StepSpan:
    step: StepSpan = span
    step.open_block(_BLOCK)
    step.enqueued_ns = start_ns or step.enqueued_ns
    step.worker, step.executor = loop.worker, this_thread.current[0].name
    loop.step = step
    if on_first_unit and loop.is_watched:
        announce_work()
    return step


def is_serving(scope: Span | None) -> bool:
    """Whether what runs inside this scope works for a request."""
    unit = None if scope is None else scope.within
    return unit is not None and unit.ended_ns is None and unit.span is not None and unit.span.kind == "request"


def loop_here() -> Loop | None:
    return loops.get(this_thread.current[1]) if loops else None


def begin_loop() -> Loop | None:
    """Give this thread a loop, unless too many have one."""
    if len(loops) >= _MOST_LOOPS:
        for worker, other in list(loops.items()):
            if other.training is not None and other.is_orphaned():
                other.training.end_loop()
            if other.step is None or not other.steps:
                loops.pop(worker, None)
    if len(loops) >= _MOST_LOOPS:
        return None
    if _observer not in observers.everywhere:
        observers.everywhere.insert(0, _observer)  # before device timing asks whether a task is sampled
    loop = loops[this_thread.current[1]] = Loop(this_thread.current[1])
    return loop


class _LoopObserver(observers.Observer):
    """Puts each task of a loop's thread in that loop's step."""

    def on_start(self, span: Any, stream: object, in_coroutine: bool) -> None:
        if (loop := loops.get(span.worker)) is not None and span.kind != "part":
            cause, loop.next_task = loop.next_task, None
            if not loop.is_manual and loop.training is not None and is_serving(span.outer):
                loop.training.note_serving()
                return
            if span.holds_executor and not span.automatic:
                span.in_loop = loop, loop.enter(cause or Cause("work", task_name(*span.site.label)))
            if loop.step is not None and loop.is_watched:
                loop.step.adopt(span)

    def on_end(self, span: Any) -> None:
        if span.in_loop is not None:
            (loop, depth), span.in_loop = span.in_loop, None
            loop.leave(depth)
            if span.timings and span.group is None and loop.step is not None and loop.is_watched:
                loop.step.keep_open(span.random_ids)
                span.group = loop.step  # which it then releases, once its device time is known
            if loop.training is not None and loop.training.evaluating_since_ns and not depth:
                loop.cover(loop.training.evaluating_since_ns, PARTS["evaluation"])


_observer = _LoopObserver()


class _Step:
    __slots__ = ("_entered", "_labels")

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._entered: list[tuple[Loop, StepSpan] | None] = []

    def __enter__(self) -> Task:
        try:
            entered = None if compiling() or not buffer.on else self._begin()
        except RecursionError:  # the stack may still have room for the block
            entered = None
        self._entered.append(entered)
        return NO_TASK if entered is None else Task(entered[1])

    def _begin(self) -> tuple[Loop, StepSpan] | None:
        check_room()
        if (loop := loop_here() or begin_loop()) is None or (loop.is_manual and loop.step is not None):
            return None  # a step inside a step is a part of that one
        if not loop.is_manual:
            if loop.training is not None:
                loop.training.end_loop()
            loop.is_manual = loop.is_watched = True
        loop.cut()
        step = open_step(loop, start(site_of(self._labels, None, "train"), self._labels, StepSpan), loop.since_ns)
        set_innermost(step)
        return loop, step

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._entered and (entered := self._entered.pop()) is not None:
            loop, step = entered
            loop.step = None
            step.leave_scope()
            if error is not None and not isinstance(error, StopIteration):  # as from `next(batches)` at the end
                step.note_error(error)
            elif error is not None:
                step.kind = "remainder"
            step.close(loop)


def step(
    *, model: str | None = None, action: str | None = None, size: int | None = None, attributes: AttributeMap = None
) -> AbstractContextManager[Task, None]:
    """One step of a training loop, in any framework. PyTorch's are found without it under `gputrace run`."""
    return _Step(Labels(model, action, size=size, attributes=attributes))
