"""`group`: one parent for the several tasks of an action."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from sys import _getframe
from time import monotonic_ns

from gputrace.capture.caller_frame import compiling, style_of
from gputrace.capture.labels import AttributeMap, Labels, site_of
from gputrace.capture.start import start
from gputrace.capture.task import NO_TASK, Task
from gputrace.core import unit_context
from gputrace.core.buffer import buffer
from gputrace.core.contextvar_guard import pin_context
from gputrace.core.identity import identity_of
from gputrace.core.recursion import check_room
from gputrace.core.sites import Site
from gputrace.core.span import Span, set_innermost

_BLOCK = "block"


class GroupSpan(Span):
    """The span of a group. It is RUNNING inside its block, and each of its open tasks keeps it open afterwards."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.kind, self.detailed = "group", True

    def leave(self, error: BaseException | None, result: object = None) -> None:
        now = monotonic_ns()
        if isinstance(error, GeneratorExit):
            pin_context()
        self.leave_scope()
        if self.unit is not None:
            self.unit.block_ended_ns = now
        if error is not None:
            self.note_error(error)
        self.release(_BLOCK, now)
        self.stop_running()

    def deliver(self, leaves_group: bool = True) -> None:
        if self.pending_parent is not None:
            identity_of(self)
        unit_context.close_unit(self)
        super().deliver(leaves_group)


class _Group:
    __slots__ = ("_entered", "_labels")

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._entered: list[Span | None] = []

    def __enter__(self) -> Task:
        if compiling() or not buffer.on:
            self._entered.append(None)
            return NO_TASK
        try:
            check_room()
        except RecursionError:  # the stack may still have room for the block
            self._entered.append(None)
            return NO_TASK
        span = start(site_of(self._labels), self._labels, GroupSpan)
        span.open_block(_BLOCK)
        if span.within is None and span.group is None:
            unit = unit_context.open_unit(span, span.enqueued_ns, style_of(_getframe(1))[1])
            unit.begun_ns = unit.arrived_ns
        self._entered.append(span)
        set_innermost(span)
        return Task(span)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (span := self._entered.pop()) is not None:
            span.leave(error)


def group(
    *,
    model: str | None = None,
    action: str | None = None,
    model_version: str | int | None = None,
    action_id: object = None,
    size: int | None = None,
    attributes: AttributeMap = None,
    parent: object = None,
    after: Iterable[Task] | Task | None = None,
) -> AbstractContextManager[Task, None]:
    """The parent of the tasks started in its block. It ends when the block has exited and its last task has ended."""
    return _Group(Labels(model, action, model_version, None, None, action_id, size, attributes, after, parent))
