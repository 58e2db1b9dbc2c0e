"""The bridge to the OpenTelemetry SDK: any `SpanExporter` or `SpanProcessor` as a destination.

The object belongs to the program, so it is flushed but never shut down.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opentelemetry import context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanLimits
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from gputrace.errors import ConfigError
from gputrace.exporting import Exporter, Outcome
from gputrace.process import threads
from gputrace.schema.attributes import ATTRIBUTES, FORMAT_KEY, RELATION_KEY, SCOPE_NAME
from gputrace.schema.record import Attributes, Record
from gputrace.schema.tracecontext import RANDOM_ID, SAMPLED
from gputrace.settings.table import Settings
from gputrace.version import FORMAT_VERSION, VERSION

from .encoding.span_parts import events, is_server, phase_attributes, phases_in_hex, user_key
from .encoding.templates import ByResource, Memo

_MOST_SPANS = 512  # the SDK's own batch, and a quarter of its queue
_SPANS_A_SLICE = 8
_SCOPE = InstrumentationScope(SCOPE_NAME, VERSION, attributes={FORMAT_KEY: FORMAT_VERSION})
_SAMPLED, _SAMPLED_AND_RANDOM = TraceFlags(SAMPLED), TraceFlags(SAMPLED | RANDOM_ID)
_UNSET = Status()


class _Parts(NamedTuple):
    shared: dict[str, Any]  # the keywords that `ReadableSpan` and `Span` have in common
    status: Status
    start_ns: int
    end_ns: int


class _OwnSpan(Span):
    """An SDK span that we can construct: the SDK lets only a tracer, or a subclass, make one."""


class SdkExporter(Exporter[list[_Parts]]):
    def __init__(self, target: Any, settings: Settings) -> None:
        if isinstance(target, str | type):
            raise ConfigError("an SDK destination is a SpanExporter or SpanProcessor object, given to configure().")
        self.name = f"sdk:{type(target).__name__}"
        self._target = target
        self._hooks: Any = _Hooks(target)
        self._is_processor = hasattr(target, "on_end")
        self._phase_spans = settings.phase_spans is not False
        self._resources = ByResource(lambda attributes: Resource(dict(attributes)))
        self._states: Memo[str, TraceState] = Memo(lambda text: TraceState.from_header([text]))
        self._limits = SpanLimits(max_span_attributes=SpanLimits.UNSET, max_links=SpanLimits.UNSET)
        # A BatchSpanProcessor drops what does not fit its queue, or comes after its shutdown, and tells nobody.
        self._batcher = getattr(target, "_batch_processor", None)
        queue_size = getattr(self._batcher, "_max_queue_size", None)
        self._most_spans = min(_MOST_SPANS, queue_size // 2) if isinstance(queue_size, int) else _MOST_SPANS

    def encode(self, records: Sequence[Record]) -> list[list[_Parts]]:
        return [self._spans(record) for record in records]

    def send(self, items: Sequence[list[_Parts]]) -> Outcome:
        if len(items) > 1 and sum(map(len, items)) > self._most_spans:
            return Outcome(too_large=True)
        # As the SDK does, so that the exporter's own requests are not traced.
        token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        try:
            return self._process(items) if self._is_processor else self._export(items)
        finally:
            context.detach(token)

    def retune(self, settings: Settings) -> None:
        self._phase_spans = settings.phase_spans is not False

    def flush(self) -> None:
        if not self._is_processor and hasattr(self._target, "force_flush"):
            self._target.force_flush()

    def _export(self, items: Sequence[list[_Parts]]) -> Outcome:
        spans = [
            ReadableSpan(**shared, status=status, start_time=start_ns, end_time=end_ns)
            for item in items
            for shared, status, start_ns, end_ns in item
        ]
        # An exporter makes its own retries, so its failure is final.
        if self._target.export(spans) is SpanExportResult.FAILURE:
            return Outcome(rejected=range(len(items)), reason="the exporter reported a failure")
        return Outcome()

    def _process(self, items: Sequence[list[_Parts]]) -> Outcome:
        if getattr(self._batcher, "_shutdown", False) is True:
            return Outcome(rejected=range(len(items)), reason="the processor has been shut down")
        rejected, reason = [], ""
        for at, item in enumerate(items):
            try:
                for shared, status, start_ns, end_ns in item:
                    span = _OwnSpan(**shared, span_processor=self._hooks, limits=self._limits)
                    span.start(start_ns)
                    span.set_status(status)
                    span.end(end_ns)
            except Exception as error:
                rejected.append(at)
                reason = f"the processor raised {type(error).__name__}"
            if at % _SPANS_A_SLICE == _SPANS_A_SLICE - 1:
                threads.pause()
        if hasattr(self._target, "force_flush"):
            self._target.force_flush()
        return Outcome(rejected=rejected, reason=reason)

    def _spans(self, record: Record) -> list[_Parts]:
        attributes = {user_key(key): value for key, value in record.attributes.items()}
        attributes |= {row.key: value for row in ATTRIBUTES if (value := getattr(record, row.field)) is not None}
        shared = self._shared(record, record.name, record.span_id, record.parent_span_id, attributes)
        shared["kind"] = SpanKind.SERVER if is_server(record) else SpanKind.INTERNAL
        shared["events"] = [Event(name, details, time_ns) for name, time_ns, details in events(record)]
        shared["links"] = [
            Link(self._context(trace_id, span_id), {RELATION_KEY: relation})
            for trace_id, span_id, relation in record.links
        ]
        status = Status(StatusCode.ERROR, record.error_message) if record.result == "failed" else _UNSET
        spans = [_Parts(shared, status, record.start_ns, record.end_ns)]
        for name, span_id, start_ns, end_ns in phases_in_hex(record) if self._phase_spans else ():
            shared = self._shared(record, name, span_id, record.span_id, phase_attributes(record))
            spans.append(_Parts(shared, _UNSET, start_ns, end_ns))
        return spans

    def _shared(
        self, record: Record, name: str, span_id: str, parent_id: str | None, attributes: Attributes
    ) -> dict[str, Any]:
        flags = _SAMPLED_AND_RANDOM if record.random_trace_id else _SAMPLED
        return {
            "name": name,
            "context": self._context(record.trace_id, span_id, record.trace_state, flags),
            "parent": self._context(record.trace_id, parent_id, record.trace_state, flags) if parent_id else None,
            "resource": self._resources.of(record.resource),
            "attributes": attributes,
            "instrumentation_scope": _SCOPE,
        }

    def _context(self, trace_id: str, span_id: str, trace_state: str = "", flags: TraceFlags = _SAMPLED) -> SpanContext:
        return SpanContext(int(trace_id, 16), int(span_id, 16), False, flags, self._states[trace_state])


class _Hooks:
    """A processor's hooks. One that does not descend from the SDK's class may have only `on_end`."""

    def __init__(self, processor: object) -> None:
        self._processor = processor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name, lambda *arguments, **keywords: None)
