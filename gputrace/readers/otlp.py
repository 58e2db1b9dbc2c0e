"""Records from our own spans in OTLP/JSON. This is the loop that a million tasks pass through."""

import dataclasses
from collections.abc import Iterable
from sys import intern
from typing import Any

from gputrace.attributes import ATTRIBUTES, BY_KEY, RELATION_KEY
from gputrace.readers import fields
from gputrace.readers.context import Context
from gputrace.readers.fields import KINDS, LONGEST_NS, RESULTS
from gputrace.readers.otlp_json import Span, attributes_of
from gputrace.record import Attributes, Mark, Record

# A record is built from a row of all its fields in order, which takes half the time of building it by keyword.
_PLACE = {field.name: at for at, field in enumerate(dataclasses.fields(Record))}
_DEFAULTS: list[Any] = [None if f.default is dataclasses.MISSING else f.default for f in dataclasses.fields(Record)]
_TYPED_PLACE = {row.key: (row.type, _PLACE[row.field]) for row in ATTRIBUTES}
_KIND, _RESOURCE, _ATTRIBUTES = _PLACE["kind"], _PLACE["resource"], _PLACE["attributes"]
_USERS_OWN = (None, 0)
_UNPREFIXED = {f"user.{key}": key for key in BY_KEY}


def read_spans(spans: Iterable[Span], resource: Attributes, context: Context) -> list[Record]:
    """The records among these spans. Phase spans and other instrumentation's are left out."""
    blank = _DEFAULTS.copy()
    blank[_KIND], blank[_RESOURCE] = None, resource
    records = []
    for span in spans:
        try:
            if record := _record(span, blank.copy()):
                records.append(record)
        except (ValueError, OverflowError, RecursionError):
            if any(pair.key == "gputrace.kind" for pair in span.attributes):
                context.skip()
    if not fields.is_hex("".join([record.trace_id + record.span_id for record in records])):
        records = [record for record in records if _mend_ids(record, context)]
    return records


def _record(span: Span, row: list[Any]) -> Record | None:
    row[_ATTRIBUTES] = attributes = {}
    for pair in span.attributes:
        kind, place = _TYPED_PLACE.get(pair.key, _USERS_OWN)
        if kind is str:
            if (text := pair.value.string_value) is not None:
                row[place] = intern(text)
                continue
        elif kind is int:
            if (number := pair.value.int_value) is not None and 0 <= number <= LONGEST_NS:
                row[place] = number
                continue
        elif kind is float:
            if (fraction := pair.value.double_value) is not None and 0.0 <= fraction <= 1e18:
                row[place] = fraction
                continue
        elif kind is bool:
            if (truth := pair.value.bool_value) is not None:
                row[place] = truth
                continue
        else:
            if (value := pair.value.plain()) is not None:
                attributes[_UNPREFIXED.get(pair.key) or intern(pair.key)] = fields.attribute_value(value)
            continue
        row[place] = fields.field_value(BY_KEY[pair.key], pair.value.plain())
    if row[_KIND] not in KINDS:
        return None

    record = Record(*row)
    record.trace_id, record.span_id = trace_id, span_id = span.trace_id, span.span_id
    record.start_ns, record.end_ns = start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
    record.trace_state = span.trace_state
    if end_ns < start_ns:
        raise ValueError("it ends before it starts")
    if len(trace_id) != 32 or len(span_id) != 16:
        record.trace_id, record.span_id = fields.hex_id(trace_id, 32), fields.hex_id(span_id, 16)
    if record.result not in RESULTS:
        record.result = "unknown"
    if span.parent_span_id:
        record.parent_span_id = fields.hex_id(span.parent_span_id, 16)
    if span.status is not None and span.status.message:
        record.error_message = span.status.message
    if span.events:
        _add_events(record, span)
    if span.links:
        _add_links(record, span)
    return record


def _add_events(record: Record, span: Span) -> None:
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


def _add_links(record: Record, span: Span) -> None:
    links = [
        fields.link(link.trace_id, link.span_id, pair.value.string_value)
        for link in span.links
        for pair in link.attributes
        if pair.key == RELATION_KEY
    ]
    record.links = tuple(filter(None, links))


def _mend_ids(record: Record, context: Context) -> bool:
    try:
        record.trace_id, record.span_id = fields.hex_id(record.trace_id, 32), fields.hex_id(record.span_id, 16)
    except ValueError:
        context.skip()
        return False
    return True
