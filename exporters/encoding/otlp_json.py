"""Encode spans as OTLP/JSON, in lines short enough for the Collector. The text is ASCII, so its length is its size."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from gputrace.schema.attributes import FORMAT_KEY, RELATION_KEY, SCOPE_NAME, Attribute
from gputrace.schema.record import Attributes, AttributeValue, Mark, Record
from gputrace.schema.tracecontext import RANDOM_ID, SAMPLED
from gputrace.version import FORMAT_VERSION, VERSION

from .span_encoding import SpanEncoding, SpanPieces
from .span_parts import events, has_error, is_server, phase_attributes, phases_in_hex, user_key
from .templates import Memo, label_attributes, own_fields_encoder, runs, templates_of

LONGEST_LINE = 100_000
_LONGEST_RESOURCE = 20_000
_FIXED = ("trace_id", "span_id", "parent_span_id", "kind", "result", "kept", "resource")
_SHORTEST_TEXT = 200
_BYTES_AN_ENTRY = 100


def _value(value: AttributeValue) -> str:
    if isinstance(value, str):
        return f'{{"stringValue":{quoted(value)}}}'
    if isinstance(value, bool):
        return '{"boolValue":true}' if value else '{"boolValue":false}'
    if isinstance(value, int):
        return f'{{"intValue":"{value}"}}'
    if isinstance(value, float):
        return f'{{"doubleValue":{value}}}'
    return f'{{"arrayValue":{{"values":[{",".join(map(_value, value))}]}}}}'


def _attributes(values: Attributes) -> str:
    return ",".join([f'{{"key":{quoted(key)},"value":{_value(value)}}}' for key, value in values.items()])


def _key(key: str) -> str:
    """A further attribute, up to its value."""
    return f',{{"key":{quoted(key)},"value":'


def _own_field(row: Attribute) -> str | Callable[[AttributeValue], str]:
    key = _key(row.key)
    return key + '{"intValue":"%s"}}' if row.type is int else lambda value: f"{key}{_value(value)}}}"


_with_own_fields = own_fields_encoder(_own_field)
# Where model names never recur, and so each record needs a template of its own, the other labels still do.
_label = Memo[tuple[str, AttributeValue], str](lambda pair: _attributes(dict([pair]))).__getitem__
# The resource comes last: the Collector tells files apart by their first kilobyte, which must reach a span's id.
_OPENING = (
    f'{{"resourceSpans":[{{"scopeSpans":[{{"scope":{{"name":"{SCOPE_NAME}","version":"{VERSION}",'
    f'"attributes":[{_attributes({FORMAT_KEY: FORMAT_VERSION})}]}},"spans":['
)


def _closing(resource: Attributes) -> str:
    limit = _LONGEST_RESOURCE
    while len(text := _attributes(resource)) > _LONGEST_RESOURCE:
        resource = _shrunk_attributes(resource, limit := limit // 2)
    return f']}}],"resource":{{"attributes":[{text}]}}}}]}}\n'


def _body(name: str, record: Record, attributes: Attributes) -> str:
    """The text from a span's name up to the end of these attributes, with the list left open."""
    state = f'"traceState":{quoted(record.trace_state)},' if record.trace_state else ""
    flags = f'"flags":{SAMPLED | RANDOM_ID},' if record.random_trace_id else ""
    kind = 2 if is_server(record) else 1
    return f'"name":{quoted(name)},"kind":{kind},{state}{flags}"attributes":[{_attributes(attributes)}'


def _link_ending(relation: str) -> str:
    return f',"attributes":[{{"key":"{RELATION_KEY}","value":{{"stringValue":"{relation}"}}}}]}}'


def _after_attributes(record: Record) -> str:
    text = ""
    if happened := events(record):
        listed = ",".join(
            f'{{"timeUnixNano":"{time_ns}","name":{quoted(name)},"attributes":[{_attributes(attributes)}]}}'
            for name, time_ns, attributes in happened
        )
        text += f',"events":[{listed}]'
    if record.links:
        listed = ",".join(
            f'{{"traceId":"{trace_id}","spanId":"{span_id}"{_link_ending(relation)}'
            for trace_id, span_id, relation in record.links
        )
        text += f',"links":[{listed}]'
    if record.result == "failed":
        text += f',"status":{{"code":2,"message":{quoted(record.error_message or "")}}}'
    return text


def _phase_spans(task: Record, bodies: Memo[str, str]) -> str:
    return "".join(
        f',{{"traceId":"{task.trace_id}","spanId":"{span_id}","parentSpanId":"{task.span_id}",'
        f'"startTimeUnixNano":"{start_ns}","endTimeUnixNano":"{end_ns}",{bodies[name]}]}}'
        for name, span_id, start_ns, end_ns in phases_in_hex(task)
    )


_PIECES = SpanPieces(
    body=lambda record: _body(record.name, record, {}) + ",".join(map(_label, label_attributes(record))),
    phase_body=lambda task, name: _body(name, task, phase_attributes(task)),
    own_key=lambda row: _key(row.key),
    user_key=lambda key: _key(user_key(key)),
    link_ending=_link_ending,
    resource=_closing,
    with_error=_after_attributes,
)


class JsonSpans(SpanEncoding[str]):
    def __init__(self, *, phase_spans: bool) -> None:
        super().__init__("json", _PIECES, phase_spans=phase_spans)
        self._keys = Memo(_PIECES.user_key)

    def encode(self, records: Sequence[Record]) -> list[tuple[str, str]]:
        """For each record, the closing of a line of its resource, and its spans."""
        closings, spans = self.resources.of_each(records), self.spans(records)
        if records and max(map(len, spans)) >= LONGEST_LINE // 2:  # the rest of a line is far less than half
            spans = list(map(self._cut_to_fit, records, spans, closings))
        return list(zip(closings, spans, strict=True))

    def _cut_to_fit(self, record: Record, span: str, closing: str) -> str:
        limit = room = LONGEST_LINE - len(_OPENING) - len(closing)
        while len(span) >= room:
            [span], limit = self.spans([_shrunk(record, limit)]), limit * 2 // 3
        return span

    def fill(self, records: Sequence[Record]) -> list[str]:
        # Without the extension, this loop is most of what a task costs in the background, so it calls little.
        spans = []
        keys, phase_spans = self._keys, self.phase_spans
        for r, (body, phase_bodies) in zip(records, templates_of(self.templates, records), strict=True):
            own = _with_own_fields("", r)
            if r.attributes:
                for key, value in r.attributes.items():
                    if type(value) is int:
                        own += f'{keys[key]}{{"intValue":"{value}"}}}}'
                    else:
                        own += f"{keys[key]}{_value(value)}}}"
            rest = f',"parentSpanId":"{r.parent_span_id}"' if r.parent_span_id else ""
            if r.links or r.marks or has_error(r):
                rest += _after_attributes(r)
            span = (
                f'{{"traceId":"{r.trace_id}","spanId":"{r.span_id}","startTimeUnixNano":"{r.start_ns}",'
                f'"endTimeUnixNano":"{r.end_ns}",{body}{own}]{rest}}}'
            )
            spans.append(span + _phase_spans(r, phase_bodies) if phase_spans else span)
        return spans


def lines(closing: str, spans: list[str], longest: int) -> Iterator[tuple[int, bytes]]:
    """Lines of spans that share a resource, each with the number of items in it."""
    for run in runs(spans, min(longest, LONGEST_LINE) - len(_OPENING) - len(closing)):
        run[0] = _OPENING + run[0]
        run[-1] += closing
        yield len(run), ",".join(run).encode()


def _shrunk(record: Record, limit: int) -> Record:
    """A copy in which no text or list is much over `limit` bytes. Its attribute `gputrace.truncated` says so."""
    changes: dict[str, Any] = {
        field.name: value[: max(limit, _SHORTEST_TEXT)]
        for field in dataclasses.fields(record)
        if field.name not in _FIXED and isinstance(value := getattr(record, field.name), str)
    }
    changes["marks"] = tuple(Mark(name[:limit], at) for name, at in record.marks[: limit // _BYTES_AN_ENTRY])
    changes["links"] = record.links[: limit // _BYTES_AN_ENTRY]
    changes["attributes"] = {**_shrunk_attributes(record.attributes, limit), "gputrace.truncated": True}
    return dataclasses.replace(record, **changes)


def _shrunk_attributes(attributes: Attributes, limit: int) -> Attributes:
    return {key[:limit]: _cut(value, limit) for key, value in list(attributes.items())[: limit // _BYTES_AN_ENTRY]}


def _cut(value: AttributeValue, limit: int) -> AttributeValue:
    if isinstance(value, tuple):
        return tuple(item[:limit] if isinstance(item, str) else item for item in value[: limit // _BYTES_AN_ENTRY])
    return value[:limit] if isinstance(value, str) else value
