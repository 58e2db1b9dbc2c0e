"""The parts of OTLP/JSON that we read, as msgspec types. Keys that are not named here cost almost nothing."""

from typing import Any, Generic, TypeVar

from msgspec import Raw, Struct, field, json

from gputrace.readers.validation import Instant, Integer, attribute_value
from gputrace.schema.record import AttributeValue

SpanType = TypeVar("SpanType")


class OtlpMessage(Struct, rename="camel", gc=False):
    """The base of the OTLP types. Nothing decoded from JSON can form a cycle, so the collector need not track it."""


class Value(OtlpMessage):
    string_value: str | None = None
    int_value: Integer | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: "Values | None" = None
    kvlist_value: "Pairs | None" = None
    bytes_value: str | None = None

    def plain(self) -> Any:
        for scalar in (self.string_value, self.int_value, self.double_value, self.bool_value, self.bytes_value):
            if scalar is not None:
                return scalar
        if self.array_value:
            return [value.plain() for value in self.array_value.values]
        if self.kvlist_value:
            return {pair.key: pair.value.plain() for pair in self.kvlist_value.values}
        return None


class Pair(OtlpMessage):
    key: str = ""
    value: Value = field(default_factory=Value)


class Values(OtlpMessage):
    values: tuple[Value, ...] = ()


class Pairs(OtlpMessage):
    values: tuple[Pair, ...] = ()


class OtlpEvent(OtlpMessage):
    name: str = ""
    time_unix_nano: Instant = 0
    attributes: tuple[Pair, ...] = ()


class SpanLink(OtlpMessage):
    trace_id: str = ""
    span_id: str = ""
    attributes: tuple[Pair, ...] = ()


class OtlpStatus(OtlpMessage):
    message: str = ""


class OtlpSpan(OtlpMessage):
    trace_id: str
    span_id: str
    start_time_unix_nano: Instant = 0
    end_time_unix_nano: Instant = 0
    parent_span_id: str | None = None
    trace_state: str = ""
    flags: Any = None  # no form of it makes a span unreadable
    attributes: Raw = Raw(b"[]")
    events: tuple[OtlpEvent, ...] = ()
    links: Raw = Raw()
    status: OtlpStatus | None = None


class Described(OtlpMessage):
    """A resource or a scope."""

    name: str = ""
    version: Any = None
    attributes: tuple[Pair, ...] = ()


class ScopeSpans(OtlpMessage, Generic[SpanType]):
    scope: Described | None = None
    spans: tuple[SpanType, ...] = ()


class ResourceSpans(OtlpMessage, Generic[SpanType]):
    resource: Described | None = None
    scope_spans: tuple[ScopeSpans[SpanType], ...] = ()


class ExportRequest(OtlpMessage, Generic[SpanType]):
    resource_spans: tuple[ResourceSpans[SpanType], ...]


# Not strict, because OTLP writes 64-bit integers as strings.
decode_request = json.Decoder(ExportRequest[OtlpSpan], strict=False).decode
decode_envelope = json.Decoder(ExportRequest[Raw], strict=False).decode
decode_span = json.Decoder(OtlpSpan, strict=False).decode
decode_pairs = json.Decoder(tuple[Pair, ...], strict=False).decode
decode_links = json.Decoder(tuple[SpanLink, ...] | None, strict=False).decode


def attributes_of(pairs: tuple[Pair, ...]) -> dict[str, AttributeValue]:
    return {pair.key: attribute_value(value) for pair in pairs if (value := pair.value.plain()) is not None}
