"""Start a span, under its parent. Every task, batch and group begins here."""

from collections.abc import Iterable
from time import monotonic_ns
from typing import Any

from gputrace.capture.labels import NO_LABELS, site_of
from gputrace.capture.task import Task
from gputrace.core import identity, values
from gputrace.core.buffer import buffer
from gputrace.core.identity import InUnit, identity_of, otel
from gputrace.core.sites import Site
from gputrace.core.span import SENT, Span, first_open, get_innermost
from gputrace.core.units import Unit
from gputrace.native.twins import bind, twin
from gputrace.process.logs import warn
from gputrace.schema.tracecontext import ForeignParent, Identity, below

_MOST_LINKS = 128
_new = object.__new__


@twin
def start(site: Site, labels: tuple[Any, ...] = NO_LABELS, kind: type[Span] = Span, /) -> Span:
    """A span whose parent is that of `labels`, or else the innermost open task, group or OpenTelemetry span."""
    span = kind(site)
    _, _, _, _, _, action_id, size, attributes, after, parent, _ = labels
    span.otel_context = context = otel.current()
    span.outer = outer = first_open(get_innermost())
    if parent is not None or (context and (outer is None or context is not outer.otel_context)):
        _adopt_foreign(span, parent)
    elif outer is not None:
        try:  # noqa: SIM105, as `suppress` needs stack too
            _adopt_outer(span, outer)
        except RecursionError:  # the caller is at the limit, and its task goes without a parent
            pass
    if action_id is not None or size is not None or attributes is not None or after is not None:
        add_details(span, action_id, size, attributes, after)
    return span


@twin
def queued(span: Span, enqueued_ns: int | None, /) -> Task:
    """Put a new span in its queue phase, and give its handle."""
    span.enqueued_ns = enqueued_ns
    span.outer = span.otel_context = None  # its exec will have surroundings of its own
    span.wait_in_queue()
    task = _new(Task)  # a third of the cost of calling the class
    task._span = span
    return task


@twin
def start_in_queue(*labels: Any) -> Task:
    """Start a task that waits from now on. It takes each of the `Labels` but the stream."""
    now = monotonic_ns()
    return queued(start(site_of(labels), (*labels, None)), now)


def _adopt_outer(span: Span, outer: Span) -> None:
    _adopt(span, outer)
    if outer.within is not None:
        _join_unit(span, outer.within)


def _adopt_foreign(span: Span, parent: object) -> None:
    """Take the parent that was given, or else weigh OpenTelemetry's current span against the innermost scope."""
    try:
        if parent is None or not _adopt_given(span, parent):
            _adopt_surrounding(span, span.otel_context)
            if span.outer is not None and span.outer.within is not None:
                _join_unit(span, span.outer.within)
    except RecursionError:
        pass
    except Exception:
        message = "parent must be a task, an OpenTelemetry context or a traceparent string"
        warn("parent", f"{message}, not a {type(parent).__name__}; it is ignored")


def _adopt_given(span: Span, parent: object) -> bool:
    if isinstance(parent, Task):
        parent = parent._span
        if parent is None:
            return False
    unit = None if span.outer is None else span.outer.within
    if type(parent) is InUnit:
        parent, unit = parent
    if isinstance(parent, Span):
        _adopt(span, parent)
        unit = parent.within
    elif isinstance(parent, str | bytes):  # a header that is missing or malformed is no parent
        text = parent if isinstance(parent, str) else parent.decode("latin-1")
        span.parent = identity.from_traceparent(text, span.site.model)
        if span.parent is None:
            return False
    elif type(parent) is Identity:
        span.parent = parent
    elif type(parent) is ForeignParent:
        span.parent = identity.from_foreign(*parent, span.site.model)
    elif (foreign := identity.span_in(parent)) is not None:
        span.parent = identity.from_span(foreign, span.site.model)
    if unit is not None:
        _join_unit(span, unit)
    return True


def _adopt_surrounding(span: Span, context: Any) -> None:
    outer = span.outer
    foreign = identity.span_in(context) if context and (outer is None or context is not outer.otel_context) else None
    if foreign is None or (outer and outer.otel_context and foreign == identity.span_in(outer.otel_context)):
        if outer is not None:
            _adopt(span, outer)
    elif (
        outer is not None
        and outer.kind != "request"  # which leaves the program's own spans their tasks, and their sampling
        and foreign.trace_id == (above := identity_of(outer, span.site.model)).trace_id
    ):
        _adopt(span, outer)
        if foreign.span_id != above.span_id:
            span.parent = below(above, foreign.span_id, foreign.trace_flags, otel.policy)
    else:
        span.parent = identity.from_span(foreign, span.site.model)
        if outer is not None:
            _join_group(span, outer)


def _adopt(span: Span, parent: Span) -> None:
    if parent.kind == "request" and span.kind == "group" and len(buffer.thresholds) > 1:
        span.pending_parent = parent  # so that the group's first task still decides the rate
        return
    span.parent = identity_of(parent, span.site.model)
    _join_group(span, parent)


def _join_unit(span: Span, unit: Unit) -> None:
    if unit.ended_ns is None:
        span.within = unit
        if span.kind == "task":
            unit.add_task(span)


def _join_group(span: Span, parent: Span) -> None:
    group = parent if parent.kind == "group" else parent.group
    if group is not None and group.stage < SENT and group.kind == "group":
        group.keep_open(span.random_ids)
        span.group = group
        if group.action_id is not None:
            span.action_id, span.detailed = group.action_id, True


def add_details(span: Span, action_id: object, size: object, attributes: Any, after: Any) -> None:
    """Set the labels that differ from task to task."""
    span.detailed = True
    if action_id is not None:
        span.action_id = values.label(action_id)
    if size is not None:
        span.size = values.size(size)
    if attributes is not None:
        span.add_attributes(attributes)
    if after is not None:
        earlier = spans_of([after] if isinstance(after, Task) else after, "after")
        span.links = tuple((*other.ids(), "after") for other in earlier[:_MOST_LINKS])


def spans_of(tasks: Iterable[object], parameter: str) -> list[Span]:
    """The spans of the tasks that were made while tracing was on."""
    try:
        given = [task for task in tasks if task is not None]
    except TypeError:
        given = [tasks]
    if not all(isinstance(task, Task) for task in given):
        warn(("tasks", parameter), f"{parameter} takes a list of tasks from gputrace.enqueue; other items are ignored")
    return [task._span for task in given if isinstance(task, Task) and task._span is not None]


bind(NO_LABELS=NO_LABELS, adopt_foreign=_adopt_foreign, adopt_outer=_adopt_outer, add_details=add_details)
