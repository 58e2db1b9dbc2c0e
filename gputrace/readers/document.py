"""A record from the document that `ndjson:` files and Elasticsearch hold."""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from sys import intern
from typing import Any

from msgspec import Struct, field

from gputrace.attributes import ATTRIBUTES, BY_FIELD
from gputrace.readers import fields
from gputrace.readers.context import Context
from gputrace.readers.fields import KINDS, LATEST_NS, LONGEST_NS, RESULTS, Integer
from gputrace.record import Mark, Record

_OURS = {row.field: row for row in ATTRIBUTES if row.key.startswith("gputrace.")}
_TIME = re.compile(r"(.{10}[Tt ]\d\d:\d\d(?::\d\d)?)(?:[.,](\d+))?\s*([Zz]|[+-][\d:]+|)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Mark(Struct, gc=False):
    name: str
    offset_ns: Integer


class _Link(Struct, gc=False):
    trace_id: str
    span_id: str
    relation: str


class _Error(Struct, gc=False):
    type: str | None = None
    message: str | None = None
    stack_trace: str | None = None


class Document(Struct, gc=False):
    timestamp: str = field(name="@timestamp")
    trace_id: str
    span_id: str
    gputrace: dict[str, Any]
    parent_span_id: str | None = None
    trace_state: str = ""
    resource: dict[str, Any] = {}
    attributes: dict[str, Any] = {}
    thread: dict[str, Integer] | None = None
    code: dict[str, dict[str, str]] | None = None
    error: _Error | None = None
    marks: tuple[_Mark, ...] = ()
    links: tuple[_Link, ...] = ()


class DocumentReader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._written_resource: dict[str, Any] = {}
        self._resource = context.resource({})

    def record(self, document: Document) -> Record | None:
        """None for a phase. Raises `ValueError` if the document cannot be a span."""
        ours = document.gputrace
        if ours.get("format_version") != 1:
            fields.check_version(ours.get("format_version"))
        values: dict[str, Any] = {}
        for name, value in ours.items():
            if row := _OURS.get(name):
                if type(value) is str is row.type:
                    values[name] = intern(value)
                elif type(value) is row.type and 0 <= value <= LONGEST_NS:  # type: ignore[operator]
                    values[name] = value
                elif value is not None:
                    values[name] = fields.field_value(row, value)
        if values.get("kind") not in KINDS:
            return None
        if document.resource != self._written_resource:
            self._written_resource = document.resource
            self._resource = self._context.resource(_attributes(document.resource))

        start_ns = parse_time(document.timestamp)
        total_ns: Any = fields.field_value(BY_FIELD["exec_ns"], ours.get("total_ns"))
        if total_ns is None or not 0 <= start_ns <= LATEST_NS - total_ns:
            raise ValueError("it has no end")
        record = Record(
            trace_id=fields.hex_id(document.trace_id, 32),
            span_id=fields.hex_id(document.span_id, 16),
            start_ns=start_ns,
            end_ns=start_ns + total_ns,
            resource=self._resource,
            trace_state=document.trace_state,
            attributes=_attributes(document.attributes, fields.user_key) if document.attributes else {},
            **values,
        )
        _add_details(record, document)
        return record


def _add_details(record: Record, document: Document) -> None:
    if record.result not in RESULTS:
        record.result = "unknown"
    if document.parent_span_id:
        record.parent_span_id = fields.hex_id(document.parent_span_id, 16)
    if document.thread:
        record.thread_id = document.thread.get("id")
    if document.code and (function := document.code.get("function", {}).get("name")) is not None:
        record.function = intern(function)
    if error := document.error:
        record.error_type, record.error_message, record.error_stack = error.type, error.message, error.stack_trace
    if document.marks:
        record.marks = tuple(Mark(intern(mark.name), record.start_ns + mark.offset_ns) for mark in document.marks)
        if not all(0 <= mark.time_ns <= LATEST_NS for mark in record.marks):
            raise ValueError("a mark is at no time")
    if document.links:
        links = (fields.link(link.trace_id, link.span_id, link.relation) for link in document.links)
        record.links = tuple(filter(None, links))


def _attributes(written: dict[str, Any], name: Callable[[str], str] = intern) -> dict[str, Any]:
    return {name(key): fields.attribute_value(value) for key, value in written.items() if value is not None}


def parse_time(text: str) -> int:
    """Nanoseconds since the Unix epoch, from RFC 3339. `datetime` alone would drop the last three digits."""
    if not (match := _TIME.fullmatch(text)):
        raise ValueError("it is not a time")
    seconds, fraction, zone = match.groups("")
    return _whole_seconds(seconds + zone) * 10**9 + int(fraction[:9].ljust(9, "0"))


@functools.lru_cache(maxsize=256)
def _whole_seconds(text: str) -> int:
    return (datetime.fromisoformat(text.upper()).astimezone(UTC) - _EPOCH) // timedelta(seconds=1)
