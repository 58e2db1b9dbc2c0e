"""Records from our own spans in OTLP/JSON. This is the loop that a million tasks pass through."""

import functools
import re
from collections.abc import Iterable
from sys import intern

from gputrace.readers import validation
from gputrace.readers.context import Context
from gputrace.readers.spans.otlp_attributes import AttributeReader, Row
from gputrace.readers.spans.otlp_schema import Span, attributes_of, decode_links
from gputrace.schema.attributes import RELATION_KEY
from gputrace.schema.record import Attributes, Link, Mark, Record

_LINK = re.compile(
    r'\{"traceId":"([0-9a-f]{32})","spanId":"([0-9a-f]{16})","attributes":\[\{"key":"gputrace\.relation",'
    r'"value":\{"stringValue":"(batch|member|after)"'
)
_new_link = functools.partial(tuple.__new__, Link)


def read_spans(
    spans: Iterable[Span], resource: Attributes, attributes: AttributeReader, context: Context
) -> list[Record]:
    """The records among these spans. Phase spans and other instrumentation's are left out."""
    records = []
    for span in spans:
        try:
            if row := attributes.row(bytes(span.attributes)):
                records.append(_record(row, span, resource))
        except (ValueError, OverflowError, RecursionError):
            context.skip()
    return validation.with_valid_ids(records, context)


def _record(row: Row, span: Span, resource: Attributes) -> Record:
    record = Record(*row)
    record.trace_id, record.span_id = span.trace_id, span.span_id
    record.start_ns = start_ns = span.start_time_unix_nano
    record.end_ns = end_ns = span.end_time_unix_nano
    record.trace_state, record.resource = span.trace_state, resource
    if end_ns < start_ns:
        raise ValueError("it ends before it starts")
    if span.parent_span_id:
        record.parent_span_id = validation.hex_id(span.parent_span_id, 16)
    if span.status is not None and span.status.message:
        record.error_message = span.status.message
    if span.events:
        _add_events(record, span)
    if span.links:
        record.links = _links(bytes(span.links)) or _plain_links(bytes(span.links), record)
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
    """Links that lack attributes, as another writer may leave them. The record tells what they are."""
    plain = [link for link in decode_links(text) or () if not link.attributes]
    relations = ["member" if record.kind == "batch" else "after"] * len(plain)
    if plain and record.kind == "task" and record.batch_size:  # a batch has a trace of its own
        relations[max(range(len(plain)), key=lambda at: plain[at].trace_id != record.trace_id)] = "batch"
    links = (validation.link(link.trace_id, link.span_id, how) for link, how in zip(plain, relations, strict=True))
    return tuple(filter(None, links))
