"""A span's place in a trace, and the link to OpenTelemetry's own context."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar, get_type_hints

from gputrace.core.buffer import buffer
from gputrace.core.span import Span, first_open, get_innermost
from gputrace.core.units import Unit
from gputrace.native.twins import bind
from gputrace.schema import tracecontext
from gputrace.schema.tracecontext import RANDOM_BITS, ForeignParent, Identity, ParentPolicy

Value = TypeVar("Value")

_MOST_TRACES = 8192
_FIELD_TYPES: dict[type[Identity | ForeignParent], list[type]] = {
    kind: list(get_type_hints(kind).values()) for kind in (Identity, ForeignParent)
}

# With a rate per model, a trace's first task decides for the later ones that know it only by its id.
_thresholds: dict[int, int] = {}
# A `traceparent` carries no threshold, so one of ours that comes back is known by its span id.
_published: dict[int, Identity] = {}


class InUnit(NamedTuple):
    """Another tracer's span that was current inside a unit."""

    parent: Any
    unit: Unit


class _Otel:
    """OpenTelemetry's current context, which is imported only when tracing is turned on, and what its spans decide."""

    __slots__ = ("current", "policy")

    def __init__(self) -> None:
        self.current: Callable[[], Any] = dict
        self.policy = ParentPolicy()

    def load(self) -> None:
        try:
            from opentelemetry import context
        except ImportError:  # `gputrace run` lends gputrace, and nothing else, to another environment
            return

        # Reading the variable itself saves two Python calls a task.
        variable = getattr(getattr(context, "_RUNTIME_CONTEXT", None), "_current_context", None)
        self.current = getattr(variable, "get", context.get_current)


otel = _Otel()
bind(Otel=_Otel, otel=otel, root_identity=Identity(0, 0, False, 0, ""), RANDOM_BITS=RANDOM_BITS)


def identity_of(span: Span, first_model: str | None = None) -> Identity:
    """A span's ids and sampling decision. Its first task's `first_model` sets the rate of a group that has none."""
    if span.identity is None:
        model = span.site.model
        if first_model is not None and span.kind != "task" and model not in buffer.thresholds:
            model = first_model
        if (pending := span.pending_parent) is not None:
            span.parent = identity_of(pending, model) if isinstance(pending, Span) else from_foreign(*pending, model)
        trace_id, span_id = span.ids()
        parent = span.parent
        if parent is None:
            threshold = buffer.threshold(model)
            identity = Identity(trace_id, span_id, trace_id & RANDOM_BITS >= threshold, threshold, "")
        else:
            identity = tuple.__new__(Identity, (trace_id, span_id) + parent[2:])  # noqa: RUF005 (the fastest copy)
        if span.identity is None:  # another thread may have got there meanwhile
            span.identity = identity
    return span.identity


def surrounding_parent() -> object:
    """What a task that began here would take as its parent, in a form that holds none of the program's objects."""
    scope, context = first_open(get_innermost()), otel.current()
    if context and (scope is None or context is not scope.otel_context) and (foreign := span_in(context)) is not None:
        return foreign if scope is None or scope.within is None else InUnit(foreign, scope.within)
    return scope


def published(span: Span) -> Identity:
    """The identity of a span that other code is about to take as its parent."""
    identity = identity_of(span)
    if len(buffer.thresholds) > 1 and identity.parent_weight == 1:
        _remember(_thresholds, identity.trace_id, identity.threshold)
    return _remember(_published, identity.span_id, identity)


def _remember(table: dict[int, Value], key: int, proposed: Value) -> Value:
    if len(table) >= _MOST_TRACES:
        for old in list(table)[: _MOST_TRACES // 2]:
            table.pop(old, None)
    return table.setdefault(key, proposed)


def from_foreign(trace_id: int, span_id: int, flags: int, state: str, model: str | None) -> Identity:
    if (own := _published.get(span_id)) is not None and own.trace_id == trace_id and own.trace_flags == flags:
        return own
    threshold = buffer.threshold(model)
    if len(buffer.thresholds) > 1:
        threshold = _remember(_thresholds, trace_id, threshold)
    return tracecontext.join(trace_id, span_id, flags, state, threshold, otel.policy)


def from_traceparent(text: str, model: str | None) -> Identity | None:
    parts = tracecontext.parse_traceparent(text)
    return parts and from_foreign(*parts, "", model)


def span_in(source: Any) -> Any:
    """The `SpanContext` of an OpenTelemetry context, span or span context, or `None` if it has no valid one."""
    from opentelemetry import trace

    if isinstance(source, dict):
        source = trace.get_current_span(source)  # type: ignore[arg-type]
    foreign = source if isinstance(source, trace.SpanContext) else source.get_span_context()
    return foreign if foreign.is_valid else None


def from_span(foreign: Any, model: str | None) -> Identity:
    state = foreign.trace_state
    return from_foreign(
        foreign.trace_id, foreign.span_id, foreign.trace_flags, state.to_header() if state else "", model
    )


def portable(parent: Any, first_model: str | None = None) -> Identity | ForeignParent:
    """What `surrounding_parent` gave, as plain values for another process."""
    if (unit := unit_of(parent)) is not None:
        unit.is_elsewhere = True
    if isinstance(parent, Span):
        return identity_of(parent, first_model if parent.kind == "request" else None)
    if isinstance(parent, Identity | ForeignParent):  # it came from another process
        return parent
    return as_foreign_parent(parent.parent if type(parent) is InUnit else parent)


def unit_of(parent: object) -> Unit | None:
    """The unit of what `surrounding_parent` gave."""
    return parent.within if isinstance(parent, Span) else parent.unit if type(parent) is InUnit else None


def as_foreign_parent(parent: Any) -> ForeignParent:
    state = parent.trace_state.to_header() if parent.trace_state else ""
    return ForeignParent(parent.trace_id, parent.span_id, int(parent.trace_flags), state)


def plain_parent(parent: object) -> tuple[Any, ...] | None:
    """What `surrounding_parent` gave, as built-in values that a process without gputrace can receive too."""
    return None if parent is None else tuple(portable(parent))


def parent_from(plain: Any) -> Identity | ForeignParent | None:
    """The parent that `plain_parent` gave. Anything else is no parent, as it may have come through a broker."""
    if not isinstance(plain, tuple | list):
        return None
    for kind, types in _FIELD_TYPES.items():
        fields = plain[: len(types)]  # a later version may have more
        if [type(field) for field in fields] == types:
            parent = kind(*fields)
            return parent if 0 < parent.trace_id < 1 << 128 and 0 < parent.span_id < 1 << 64 else None
    return None


def as_current_span(span: Span) -> AbstractContextManager[None]:
    try:
        from opentelemetry import context, trace
    except ImportError:
        return nullcontext()

    identity = published(span)
    foreign = trace.SpanContext(
        identity.trace_id,
        identity.span_id,
        is_remote=False,
        trace_flags=trace.TraceFlags(identity.trace_flags),
        trace_state=trace.TraceState.from_header([identity.trace_state]),
    )

    @contextmanager
    def attached() -> Iterator[None]:
        token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(foreign)))
        try:
            yield
        finally:
            context.detach(token)

    return attached()
