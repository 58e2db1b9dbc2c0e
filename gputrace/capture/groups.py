"""Several tasks for one action."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from time import monotonic_ns

from gputrace.capture.caller_frame import compiling
from gputrace.capture.labels import AttributeMap, Labels
from gputrace.capture.start import add_details, create
from gputrace.capture.task import NO_TASK, Task
from gputrace.core.buffer import buffer
from gputrace.core.contextvar_guard import pin_context
from gputrace.core.entry import Site
from gputrace.core.sites import site_for
from gputrace.core.span import RUNNING, State, innermost, running

_BLOCK = "block"


class GroupState(State):
    """It is RUNNING inside its block. Each of its open tasks is a reason for it to stay open afterwards."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.kind = "group"

    def leave(self, error: BaseException | None, result: object = None) -> None:
        now = monotonic_ns()
        if isinstance(error, GeneratorExit):
            pin_context()
        self.leave_scope()
        if error is not None:
            self.note_error(error)
        self.release(_BLOCK, now)
        self.stop_running()


def begin_group(labels: Labels) -> GroupState:
    """Open a group, without making it innermost. The caller must `leave` it."""
    site = site_for(labels.model, labels.action, labels.model_version, None, None, None)
    state = create(GroupState, site, labels.parent)
    add_details(state, labels.action_id, labels.size, labels.attributes, labels.after)
    state.stage, state.enqueued_ns = RUNNING, monotonic_ns()
    state.keep_open(_BLOCK)
    running[state] = None
    return state


class _Group:
    __slots__ = ("_entered", "_labels")

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._entered: list[GroupState | None] = []

    def __enter__(self) -> Task:
        state = None if compiling() or not buffer.on else begin_group(self._labels)
        self._entered.append(state)
        if state is None:
            return NO_TASK
        innermost.set(state)
        return Task(state)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (state := self._entered.pop()) is not None:
            state.leave(error)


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
