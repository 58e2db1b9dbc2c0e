"""Spans as an `ExportTraceServiceRequest`. The field numbers are those of opentelemetry-proto's trace.proto."""

import struct
from binascii import unhexlify
from collections.abc import Callable, Sequence
from functools import partial

from gputrace.schema.attributes import FORMAT_KEY, RELATION_KEY, SCOPE_NAME
from gputrace.schema.record import Attributes, AttributeValue, Record
from gputrace.schema.tracecontext import RANDOM_ID, SAMPLED
from gputrace.version import FORMAT_VERSION, VERSION

from .protobuf_wire import delimited, double, fixed32, fixed64, heading, integer, text
from .span_encoding import SpanEncoding, SpanPieces
from .span_parts import events, has_error, is_server, phase_attributes, phases, user_key
from .templates import Memo, by_resource, label_attributes, own_fields_encoder, templates_of

_SPAN_ATTRIBUTE = 9
_LONGEST_REMEMBERED = 32  # longer text is usually an id or a prompt, which does not recur
_INTERNAL, _SERVER = integer(6, 1), integer(6, 2)
# In hex, 0a10, 1208 and 2208 go before the ids of the trace, the span and its parent; 39 and 41 before the two times.
_times = struct.Struct("<BQBQ").pack
_id_and_times = struct.Struct("<QBQBQ").pack
_IDS_AND_TIMES_BYTES = 18 + 10 + 10 + 9 + 9


def _value(value: AttributeValue) -> bytes:
    if isinstance(value, str):
        return text(1, value)
    if isinstance(value, bool):
        return integer(2, value)
    if isinstance(value, int):
        return integer(3, value)
    if isinstance(value, float):
        return double(4, value)
    return delimited(5, b"".join([delimited(1, _value(item)) for item in value]))


def _attribute(field: int, key: str, value: AttributeValue) -> bytes:
    return delimited(field, text(1, key) + delimited(2, _value(value)))


def _attributes(field: int, values: Attributes) -> bytes:
    return b"".join([_attribute(field, key, value) for key, value in values.items()])


def _integer_attribute(key: str) -> Callable[[int], bytes]:
    """A fast encoder for one attribute. A varint may be padded, and with a fixed width all before it is fixed too."""
    before = _attribute(_SPAN_ATTRIBUTE, key, 1 << 35)[:-6]
    pack = struct.Struct(f"<{len(before)}sHHH").pack

    def encode(number: int) -> bytes:
        if not 0 <= number < 1 << 42:
            return _attribute(_SPAN_ATTRIBUTE, key, number)
        # Each 14 bits become two bytes: adding the upper seven to themselves moves them past the continuation bit.
        low, middle, high = number & 0x3FFF, number >> 14 & 0x3FFF, number >> 28
        return pack(
            before, low + (low & 0x3F80) + 0x8080, middle + (middle & 0x3F80) + 0x8080, high + (high & 0x3F80) + 0x80
        )

    return encode


_with_own_fields = own_fields_encoder(
    lambda row: _integer_attribute(row.key) if row.type is int else partial(_attribute, _SPAN_ATTRIBUTE, row.key)
)
_SCOPE = delimited(1, text(1, SCOPE_NAME) + text(2, VERSION) + _attribute(3, FORMAT_KEY, FORMAT_VERSION))
_RELATIONS: Memo[str, bytes] = Memo(lambda relation: _attribute(4, RELATION_KEY, relation))


def _body(name: str, record: Record, attributes: Attributes) -> bytes:
    state = text(3, record.trace_state) if record.trace_state else b""
    flags = fixed32(16, SAMPLED | RANDOM_ID) if record.random_trace_id else b""
    kind = _SERVER if is_server(record) else _INTERNAL
    return state + flags + text(5, name) + kind + _attributes(_SPAN_ATTRIBUTE, attributes)


def _phase_opening(task: Record, name: str) -> bytes:
    """The bytes of a phase span, up to its ids and times."""
    body = _body(name, task, phase_attributes(task))
    return heading(2, len(body) + _IDS_AND_TIMES_BYTES) + body


def _after_attributes(record: Record) -> bytes:
    parts = [
        delimited(11, fixed64(1, time_ns) + text(2, name) + _attributes(3, attributes))
        for name, time_ns, attributes in events(record)
    ]
    parts += [
        delimited(13, unhexlify(f"0a10{trace_id}1208{span_id}") + _RELATIONS[relation])
        for trace_id, span_id, relation in record.links
    ]
    if record.result == "failed":
        parts.append(delimited(15, text(2, record.error_message or "") + integer(3, 2)))
    return b"".join(parts)


_PIECES = SpanPieces(
    body=lambda record: _body(record.name, record, dict(label_attributes(record))),
    phase_body=_phase_opening,
    own_key=lambda row: text(1, row.key),
    user_key=lambda key: text(1, user_key(key)),
    link_ending=_RELATIONS.__getitem__,
    resource=lambda resource: delimited(1, _attributes(1, resource)),
    with_error=_after_attributes,
)


class ProtobufSpans(SpanEncoding[bytes]):
    def __init__(self, *, phase_spans: bool) -> None:
        super().__init__("protobuf", _PIECES, phase_spans=phase_spans)
        self._headings: Memo[int, bytes] = Memo(lambda length: heading(2, length))
        self._integers: Memo[str, Callable[[int], bytes]] = Memo(lambda key: _integer_attribute(user_key(key)))
        self._keys: Memo[str, bytes] = Memo(lambda key: text(1, user_key(key)))
        self._texts: Memo[tuple[str, str], bytes] = Memo(lambda pair: self._user_attribute(*pair))

    def _user_attribute(self, key: str, value: AttributeValue) -> bytes:
        return delimited(_SPAN_ATTRIBUTE, self._keys[key] + delimited(2, _value(value)))

    def encode(self, records: Sequence[Record]) -> list[tuple[bytes, bytes]]:
        """For each record, its resource and its spans."""
        return list(zip(self.resources.of_each(records), self.spans(records), strict=True))

    def fill(self, records: Sequence[Record]) -> list[bytes]:
        # Without the extension, this loop is most of what a task costs in the background, so it calls little.
        items = []
        headings, phase_spans = self._headings, self.phase_spans
        for r, (body, phase_openings) in zip(records, templates_of(self.templates, records), strict=True):
            own = _with_own_fields(_times(0x39, r.start_ns, 0x41, r.end_ns), r)
            if r.attributes:
                for key, value in r.attributes.items():
                    if type(value) is int:
                        own += self._integers[key](value)
                    elif type(value) is str and len(value) < _LONGEST_REMEMBERED:
                        own += self._texts[key, value]
                    else:
                        own += self._user_attribute(key, value)
            if r.links or r.marks or has_error(r):
                own += _after_attributes(r)
            if r.parent_span_id:
                ids = unhexlify(f"0a10{r.trace_id}1208{r.span_id}2208{r.parent_span_id}")
            else:
                ids = unhexlify(f"0a10{r.trace_id}1208{r.span_id}")
            spans = b"".join((headings[len(ids) + len(body) + len(own)], ids, body, own))
            if phase_spans and (children := phases(r)):
                ids = unhexlify(f"0a10{r.trace_id}2208{r.span_id}1208")
                parts = [spans]
                for name, span_id, start_ns, end_ns in children:
                    parts += phase_openings[name], ids, _id_and_times(span_id, 0x39, start_ns, 0x41, end_ns)
                spans = b"".join(parts)
            items.append(spans)
        return items


def request(items: Sequence[tuple[bytes, bytes]]) -> bytes:
    parts: list[bytes] = []
    for resource, spans in by_resource(items):
        length = len(_SCOPE) + sum(map(len, spans))
        opening = resource + heading(2, length)
        parts += [heading(1, len(opening) + length), opening, _SCOPE, *spans]
    return b"".join(parts)
