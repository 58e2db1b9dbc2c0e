"""Records from our own spans in OTLP/JSON. This is the loop that a million tasks pass through.

Decoding every attribute takes twice the time that a report may. As we write them, they start with labels, which are
known by their text, and go on with integers, which are lifted out together. Any other layout is decoded in full.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable
from operator import attrgetter
from sys import intern
from typing import Annotated, Any, TypeAlias

import msgspec

from gputrace.readers import validation
from gputrace.readers.context import ReadContext
from gputrace.readers.spans.otlp_schema import OtlpSpan, attributes_of, decode_links, decode_pairs
from gputrace.readers.validation import DECODING_ERRORS
from gputrace.schema.attributes import ATTRIBUTES, BY_KEY, RELATION_KEY
from gputrace.schema.record import Attributes, Link, Mark, Record
from gputrace.schema.tracecontext import RANDOM_ID

Row: TypeAlias = list[Any]  # a record's fields in order: `Record(*row)` takes half the time of keywords

_FIELDS = [field.name for field in dataclasses.fields(Record)]
_PLACES = {row.key: _FIELDS.index(row.field) for row in ATTRIBUTES}
_INTEGER_PLACES = {row.key: _PLACES[row.key] for row in ATTRIBUTES if row.type is int}
_KIND, _RESULT, _ATTRIBUTES = (_FIELDS.index(name) for name in ("kind", "result", "attributes"))
_BLANK = list(attrgetter(*_FIELDS)(Record(trace_id="", span_id="", start_ns=0, end_ns=0, kind="phase")))
_RECENT_LABELS = 6

_DIGITS = b"0123456789"
_INTEGER_LESS_DIGITS = re.compile(r'\{"key":"([\w.]+)","value":\{"intValue":""\}\}[,\]]')
# Leaves `,5  ,7  ` of two integer attributes. A digit in a key would stand after a space, which is not JSON.
_TO_LIST = bytes.maketrans(b"V}", b", "), bytes(set(range(256)) - set(_DIGITS + b"V}"))
_decode_integers = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(le=validation.LONGEST_NS)]]).decode
_LINK = re.compile(
    r'\{"traceId":"([0-9a-f]{32})","spanId":"([0-9a-f]{16})","attributes":\[\{"key":"gputrace\.relation",'
    r'"value":\{"stringValue":"(batch|member|after)"'
)
_new_link = functools.partial(tuple.__new__, Link)


class AttributeReader:
    def __init__(self) -> None:
        self._recent: list[tuple[bytes, Row]] = []

    def row(self, text: bytes) -> Row | None:
        """The fields of a record from a span's attributes, or None for a phase or a span that is not ours."""
        for labels, row in self._recent:  # noqa: B007 (comparing a few is faster than hashing one)
            if text.startswith(labels):
                break
        else:
            if b"gputrace.kind" not in text:
                return None
            labels, row = self._leading_labels(text)
        rest, row = text[len(labels) :], row.copy()
        row[_ATTRIBUTES] = {}
        if places := _integer_places(rest.translate(None, _DIGITS)):
            try:
                numbers = _decode_integers(b"[0 %b]" % rest.translate(*_TO_LIST))
            except ValueError:
                _decode_into(row, b"[" + rest)
            else:
                for at, place in places:
                    row[place] = numbers[at]
        else:
            _decode_into(row, b"[" + rest)
        return row if row[_KIND] in validation.KINDS else None

    def _leading_labels(self, text: bytes) -> tuple[bytes, Row]:
        """The text up to the first duration, and the row that it gives."""
        labels = text[: max(1, text.rfind(b'{"key"', 0, text.find(b'_ns",') + 1))]
        if len(labels) == 1 or not (row := _label_row(labels)):
            return b"[", _BLANK
        self._recent = [(labels, row), *self._recent[: _RECENT_LABELS - 1]]
        return labels, row


@functools.lru_cache(maxsize=4096)
def _label_row(text: bytes) -> Row | None:
    row = _BLANK.copy()
    row[_ATTRIBUTES] = {}
    with contextlib.suppress(ValueError):
        _decode_into(row, text.rstrip().removesuffix(b",") + b"]")
        return None if row[_ATTRIBUTES] else row
    return None


@functools.lru_cache(maxsize=256)
def _integer_places(less_digits: bytes) -> list[tuple[int, int]] | None:
    """Where each number goes in the row, if the text is nothing but our own integer attributes."""
    if b"stringValue" in less_digits:
        return None
    parts = _INTEGER_LESS_DIGITS.split(less_digits.decode())
    if any(parts[::2]) or not all(key in _INTEGER_PLACES for key in parts[1::2]):
        return None
    return [(at, _INTEGER_PLACES[key]) for at, key in enumerate(parts[1::2], 1)]


def _decode_into(row: Row, text: bytes) -> None:
    for pair in decode_pairs(text):
        place, number = _INTEGER_PLACES.get(pair.key), pair.value.int_value
        if place and number is not None and 0 <= number <= validation.LONGEST_NS:
            row[place] = number
        elif (value := pair.value.plain()) is None:
            continue
        elif place := _PLACES.get(pair.key):
            row[place] = validation.field_value(BY_KEY[pair.key], value)
        else:
            row[_ATTRIBUTES][validation.user_key(pair.key)] = validation.attribute_value(value)
    if row[_RESULT] not in validation.RESULTS:
        row[_RESULT] = "unknown"


def read_spans(
    spans: Iterable[OtlpSpan], resource: Attributes, attributes: AttributeReader, context: ReadContext
) -> list[Record]:
    """The records among these spans. Phase spans and other instrumentation's are left out."""
    records = []
    for span in spans:
        try:
            if row := attributes.row(bytes(span.attributes)):
                records.append(_record(row, span, resource))
        except DECODING_ERRORS:
            context.skip()
    return validation.with_valid_ids(records, context)


def _record(row: Row, span: OtlpSpan, resource: Attributes) -> Record:
    record = Record(*row)
    record.trace_id, record.span_id = span.trace_id, span.span_id
    record.start_ns = start_ns = span.start_time_unix_nano
    record.end_ns = end_ns = span.end_time_unix_nano
    record.trace_state, record.resource = span.trace_state, resource
    if end_ns < start_ns:
        raise ValueError("it ends before it starts")
    if span.parent_span_id:
        record.parent_span_id = validation.hex_id(span.parent_span_id, 16)
    if type(span.flags) is int and span.flags & RANDOM_ID:
        record.random_trace_id = True
    if span.status is not None and span.status.message:
        record.error_message = span.status.message
    if span.events:
        _add_events(record, span)
    if span.links:
        record.links = _links(bytes(span.links)) or _plain_links(bytes(span.links), record)
    return record


def _add_events(record: Record, span: OtlpSpan) -> None:
    marks = []
    for event in span.events:
        if event.name == "exception" and event.attributes:
            details = {key: str(value) for key, value in attributes_of(event.attributes).items()}
            record.error_type = record.error_type or details.get("exception.type")
            record.error_message = details.get("exception.message", record.error_message)
            record.error_stack = details.get("exception.stacktrace")
        else:
            marks.append(Mark(intern(event.name), event.time_unix_nano))
    record.marks = tuple(marks)


@functools.lru_cache(maxsize=16)  # the members of a batch have the same link
def _links(text: bytes) -> tuple[Link, ...]:
    if (found := _LINK.findall(text.decode())) and len(found) == text.count(b'"traceId"'):
        return tuple(map(_new_link, found))
    links = [
        validation.link(link.trace_id, link.span_id, pair.value.string_value)
        for link in decode_links(text) or ()
        for pair in link.attributes
        if pair.key == RELATION_KEY
    ]
    return tuple(filter(None, links))


def _plain_links(text: bytes, record: Record) -> tuple[Link, ...]:
    """Decode links that another writer left without attributes, inferring each relation from the record."""
    plain = [link for link in decode_links(text) or () if not link.attributes]
    relations = ["member" if record.kind in ("batch", "iteration") else "after"] * len(plain)
    if plain and record.kind == "task" and record.batch_size:  # a batch has a trace of its own
        relations[max(range(len(plain)), key=lambda at: plain[at].trace_id != record.trace_id)] = "batch"
    links = (validation.link(link.trace_id, link.span_id, how) for link, how in zip(plain, relations, strict=True))
    return tuple(filter(None, links))
