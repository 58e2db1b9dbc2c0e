"""A span's place in a trace, and the link to OpenTelemetry's own context."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from gputrace.core.buffer import buffer
from gputrace.schema import tracecontext
from gputrace.schema.tracecontext import RANDOM_BITS, Identity

if TYPE_CHECKING:
    from collections.abc import Iterator

    from gputrace.core.entry import Entry

_MOST_TRACES = 8192

# With a rate per model, a trace's first task decides for the later ones that know it only by its id.
_thresholds: dict[int, int] = {}


class _Otel:
    """OpenTelemetry's current context, which is imported only when tracing is turned on."""

    __slots__ = ("current",)

    def __init__(self) -> None:
        self.current: Callable[[], Any] = dict

    def load(self) -> None:
        try:
            from opentelemetry import context
        except ImportError:  # `gputrace run` lends gputrace, and nothing else, to another environment
            return

        # Reading the variable itself saves two Python calls a task.
        variable = getattr(getattr(context, "_RUNTIME_CONTEXT", None), "_current_context", None)
        self.current = getattr(variable, "get", context.get_current)


otel = _Otel()


def identity_of(entry: Entry, first_model: str | None = None) -> Identity:
    """`first_model` is the model of its first task, which sets the rate for a group whose own model has none."""
    if entry.identity is None:
        trace_id, span_id = entry.ids()
        parent = entry.parent
        if parent is None:
            model = entry.site.model
            own_rate = first_model is None or entry.kind == "task" or model in buffer.thresholds
            threshold = buffer.threshold(model if own_rate else first_model)
            identity = Identity(trace_id, span_id, trace_id & RANDOM_BITS >= threshold, threshold, "")
        else:
            identity = Identity(trace_id, span_id, parent.sampled, parent.threshold, parent.state)
        if entry.identity is None:  # another thread may have got there meanwhile
            entry.identity = identity
    return entry.identity


def published(entry: Entry) -> Identity:
    """The identity of a span that other code is about to take as its parent."""
    identity = identity_of(entry)
    _threshold_of_trace(identity.trace_id, identity.threshold)
    return identity


def _threshold_of_trace(trace_id: int, proposed: int) -> int:
    if len(buffer.thresholds) == 1:
        return proposed
    if len(_thresholds) >= _MOST_TRACES:
        for old in list(_thresholds)[: _MOST_TRACES // 2]:
            _thresholds.pop(old, None)
    return _thresholds.setdefault(trace_id, proposed)


def _foreign(trace_id: int, span_id: int, sampled: bool, state: str, model: str | None) -> Identity:
    threshold = _threshold_of_trace(trace_id, buffer.threshold(model))
    return tracecontext.join(trace_id, span_id, sampled, state, threshold)


def from_traceparent(text: str, model: str | None) -> Identity | None:
    parts = tracecontext.parse_traceparent(text)
    return parts and _foreign(*parts, "", model)


def span_in(source: Any) -> Any:
    """The `SpanContext` of an OpenTelemetry context, span or span context, or `None` if it has no valid one."""
    from opentelemetry import trace

    if isinstance(source, dict):
        source = trace.get_current_span(source)  # type: ignore[arg-type]
    span = source if isinstance(source, trace.SpanContext) else source.get_span_context()
    return span if span.is_valid else None


def from_span(span: Any, model: str | None) -> Identity:
    state = span.trace_state.to_header() if span.trace_state else ""
    return _foreign(span.trace_id, span.span_id, bool(span.trace_flags & 1), state, model)


def as_current_span(entry: Entry) -> AbstractContextManager[None]:
    try:
        from opentelemetry import context, trace
    except ImportError:
        return nullcontext()

    identity = published(entry)
    state = tracecontext.with_threshold(identity.state, identity.threshold if identity.sampled else None)
    span = trace.SpanContext(
        identity.trace_id,
        identity.span_id,
        is_remote=False,
        trace_flags=trace.TraceFlags(int(identity.sampled)),
        trace_state=trace.TraceState.from_header([state]),
    )

    @contextmanager
    def attached() -> Iterator[None]:
        token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(span)))
        try:
            yield
        finally:
            context.detach(token)

    return attached()
