"""Spans as an `ExportTraceServiceRequest`. The field numbers are those of opentelemetry-proto's trace.proto."""

import struct
from binascii import unhexlify
from collections.abc import Callable, Sequence

from gputrace.schema.attributes import FORMAT_KEY, RELATION_KEY, SCOPE_NAME
from gputrace.schema.record import Attributes, AttributeValue, Record
from gputrace.schema.tracecontext import RANDOM_ID, SAMPLED
from gputrace.version import FORMAT_VERSION, VERSION

from .protobuf_wire import delimited, double, fixed32, fixed64, heading, integer, text
from .span_parts import events, is_server, own_texts, phase_attributes, phases, user_key
from .templates import ByResource, Memo, Templates, by_resource, label_attributes, measures_encoder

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


_with_measures = measures_encoder(lambda row: _integer_attribute(row.key))
_SCOPE = delimited(1, text(1, SCOPE_NAME) + text(2, VERSION) + _attribute(3, FORMAT_KEY, FORMAT_VERSION))
_RELATIONS: Memo[str, bytes] = Memo(lambda relation: _attribute(4, RELATION_KEY, relation))


def _body(name: str, record: Record, attributes: Attributes) -> bytes:
    state = text(3, record.trace_state) if record.trace_state else b""
    flags = fixed32(16, SAMPLED | RANDOM_ID) if record.random_trace_id else b""
    kind = _SERVER if is_server(record) else _INTERNAL
    return state + flags + text(5, name) + kind + _attributes(_SPAN_ATTRIBUTE, attributes)


def _phase_openings(task: Record) -> Memo[str, bytes]:
    """The bytes of a task's phase spans by name, up to their ids and times."""

    def opening(name: str) -> bytes:
        body = _body(name, task, phase_attributes(task))
        return heading(2, len(body) + _IDS_AND_TIMES_BYTES) + body

    return Memo(opening)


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


class ProtobufSpans:
    def __init__(self, *, phase_spans: bool) -> None:
        self.phase_spans = phase_spans
        self._templates = Templates(lambda r: (_body(r.name, r, dict(label_attributes(r))), _phase_openings(r)))
        self._resources = ByResource(lambda resource: delimited(1, _attributes(1, resource)))
        self._headings: Memo[int, bytes] = Memo(lambda length: heading(2, length))
        self._integers: Memo[str, Callable[[int], bytes]] = Memo(lambda key: _integer_attribute(user_key(key)))
        self._keys: Memo[str, bytes] = Memo(lambda key: text(1, user_key(key)))
        self._texts: Memo[tuple[str, str], bytes] = Memo(lambda pair: self._user_attribute(*pair))

    def _user_attribute(self, key: str, value: AttributeValue) -> bytes:
        return delimited(_SPAN_ATTRIBUTE, self._keys[key] + delimited(2, _value(value)))

    def encode(self, records: Sequence[Record]) -> list[tuple[bytes, bytes]]:
        """For each record, its resource and its spans."""
        # This loop is most of what a task costs in the background, so it calls little.
        items = []
        headings, phase_spans = self._headings, self.phase_spans
        resource, encoded_resource = None, b""
        for r, (body, phase_openings) in zip(records, self._templates.of(records), strict=True):
            own = _with_measures(_times(0x39, r.start_ns, 0x41, r.end_ns), r)
            if r.action_id is not None:
                own += _attribute(_SPAN_ATTRIBUTE, "gputrace.action_id", r.action_id)
            if (
                r.causes
                or r.cause_kind
                or r.cause_name
                or r.cause_where
                or r.token_gaps
                or r.iteration_periods
                or r.open_kind
            ):
                for field, own_text in own_texts(r):
                    own += _attribute(_SPAN_ATTRIBUTE, f"gputrace.{field}", own_text)
            if r.attributes:
                for key, value in r.attributes.items():
                    if type(value) is int:
                        own += self._integers[key](value)
                    elif type(value) is str and len(value) < _LONGEST_REMEMBERED:
                        own += self._texts[key, value]
                    else:
                        own += self._user_attribute(key, value)
            if r.links or r.marks or r.result == "failed" or r.error_type or r.error_message or r.error_stack:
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
            if r.resource is not resource:
                encoded_resource = self._resources.of(resource := r.resource)
            items.append((encoded_resource, spans))
        return items


def request(items: Sequence[tuple[bytes, bytes]]) -> bytes:
    parts: list[bytes] = []
    for resource, spans in by_resource(items):
        length = len(_SCOPE) + sum(map(len, spans))
        opening = resource + heading(2, length)
        parts += [heading(1, len(opening) + length), opening, _SCOPE, *spans]
    return b"".join(parts)
