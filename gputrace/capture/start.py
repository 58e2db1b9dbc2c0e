"""Make the state of a new span, and find its parent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from gputrace.capture.task import Task
from gputrace.core import identity, values
from gputrace.core.entry import Site
from gputrace.core.identity import identity_of, otel
from gputrace.core.span import SENT, State, first_open, get_innermost
from gputrace.process.threads import warn

S = TypeVar("S", bound=State)

_MOST_LINKS = 128


def create(kind: type[S], site: Site, parent: object = None) -> S:
    """A state whose parent is `parent`, or else the innermost open task, group or OpenTelemetry span."""
    state = kind(site)
    state.otel_context = context = otel.current()
    outer = get_innermost()
    if outer is not None or context or parent is not None:
        state.outer = first_open(outer)
        try:
            if parent is None or not _adopt_given(state, parent):
                _adopt_surrounding(state, context)
        except Exception:
            message = "parent must be a task, an OpenTelemetry context or a traceparent string"
            warn("parent", f"{message}, not a {type(parent).__name__}; it is ignored")
    return state


def _adopt_given(state: State, parent: object) -> bool:
    if isinstance(parent, Task):
        parent = parent._state
        if parent is None:
            return False
    if isinstance(parent, State):
        _adopt(state, parent)
    elif isinstance(parent, str | bytes):  # a header that is missing or malformed is no parent
        text = parent if isinstance(parent, str) else parent.decode("latin-1")
        state.parent = identity.from_traceparent(text, state.site.model)
        return state.parent is not None
    elif (span := identity.span_in(parent)) is not None:
        state.parent = identity.from_span(span, state.site.model)
    return True


def _adopt_surrounding(state: State, context: Any) -> None:
    outer = state.outer
    span = identity.span_in(context) if context and (outer is None or context is not outer.otel_context) else None
    if span is None or (outer is not None and outer.otel_context and span == identity.span_in(outer.otel_context)):
        if outer is not None:
            _adopt(state, outer)
    elif outer is not None and span.trace_id == (above := identity_of(outer, state.site.model)).trace_id:
        _adopt(state, outer)
        if span.span_id != above.span_id:
            state.parent = above._replace(span_id=span.span_id, sampled=above.sampled and bool(span.trace_flags & 1))
    else:
        state.parent = identity.from_span(span, state.site.model)
        if outer is not None:
            _join_group(state, outer)


def _adopt(state: State, parent: State) -> None:
    state.parent = identity_of(parent, state.site.model)
    _join_group(state, parent)


def _join_group(state: State, parent: State) -> None:
    group = parent if parent.kind == "group" else parent.group
    if group is not None and group.stage < SENT:
        group.keep_open(state.random_ids)
        state.group = group
        if group.action_id is not None:
            state.action_id, state.detailed = group.action_id, True


def add_details(state: State, action_id: object, size: object, attributes: Any, after: Any) -> None:
    """The labels that differ from task to task."""
    state.detailed = True
    if action_id is not None:
        state.action_id = values.label(action_id)
    if size is not None:
        state.size = values.size(size)
    if attributes is not None:
        state.add_attributes(attributes)
    if after is not None:
        earlier = states_of([after] if isinstance(after, Task) else after, "after")
        state.links = tuple((*other.ids(), "after") for other in earlier[:_MOST_LINKS])


def states_of(tasks: Iterable[object], parameter: str) -> list[State]:
    """The states of the tasks that were made while tracing was on."""
    try:
        given = [task for task in tasks if task is not None]
    except TypeError:
        given = [tasks]
    if not all(isinstance(task, Task) for task in given):
        warn(("tasks", parameter), f"{parameter} takes a list of tasks from gputrace.enqueue; other items are ignored")
    return [task._state for task in given if isinstance(task, Task) and task._state is not None]
