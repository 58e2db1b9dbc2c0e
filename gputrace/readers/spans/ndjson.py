"""Read records from the documents that `ndjson:` files and Elasticsearch hold."""

import dataclasses
import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from sys import intern
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct, field

from gputrace.readers import validation
from gputrace.readers.context import ReadContext
from gputrace.readers.validation import DECODING_ERRORS, KINDS, LATEST_NS, RESULTS, Integer, Length
from gputrace.schema.attributes import ATTRIBUTES, Attribute
from gputrace.schema.record import Attributes, Link, Mark, Record
from gputrace.version import FORMAT_VERSION

_TIME = re.compile(r"(.{10}[Tt ]\d\d:\d\d(?::\d\d)?)(?:[.,](\d+))?\s*([Zz]|[+-][\d:]+|)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# Text first, so that it can be interned in one sweep.
_OURS = sorted((row for row in ATTRIBUTES if row.key.startswith("gputrace.")), key=lambda row: row.type is not str)
_TEXTS = sum(row.type is str for row in _OURS)


def _checked(row: Attribute) -> Any:
    if row.type is int:
        return Length if validation.is_amount(row) else Integer
    return Annotated[float, Meta(ge=0, le=1e18)] if row.type is float else row.type


_Ours: Any = msgspec.defstruct(
    "_Ours",
    [
        *((row.field, _checked(row) | None, None) for row in _OURS),
        ("total_ns", Length | None, None),
        ("format_version", Annotated[int, Meta(le=FORMAT_VERSION)], FORMAT_VERSION),
    ],
    gc=False,
)

# A record is built from its fields in order, which takes half the time of keywords. These are the values at hand.
_AT_HAND = [*_Ours.__struct_fields__, "trace_id", "span_id", "start_ns", "end_ns", "resource", "trace_state"]
_AT_HAND += ["attributes", "marks", "links", "random_trace_id", "absent"]
_in_order = itemgetter(*(_AT_HAND.index(f.name) if f.name in _AT_HAND else -1 for f in dataclasses.fields(Record)))


class _Mark(Struct, gc=False):
    name: str
    offset_ns: Integer


class _Link(Struct, gc=False, frozen=True):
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
    gputrace: _Ours
    parent_span_id: str | None = None
    trace_state: str = ""
    random_trace_id: bool | None = None
    resource: Raw = Raw(b"{}")
    attributes: dict[str, Any] | None = None
    thread: dict[str, Integer] | None = None
    code: dict[str, dict[str, str]] | None = None
    error: _Error | None = None
    marks: tuple[_Mark, ...] = ()
    links: tuple[_Link, ...] = ()


decode_documents = msgspec.json.Decoder(Document, strict=False).decode_lines


def loosely_decoded(value: dict[str, Any]) -> Document:
    """Decode a document whose values another tool has given other types. Raises `NewerFormat` for a later version."""
    ours = value["gputrace"]
    validation.check_version(ours.get("format_version"))
    ours |= {row.field: validation.field_value(row, ours[row.field]) for row in _OURS if row.field in ours}
    return decode_documents(msgspec.json.encode(value))[0]


class DocumentReader:
    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._written_resource = Raw(b"{}")
        self._resource = context.resource({})

    def records(self, documents: list[Document]) -> list[Record]:
        """The records in these documents. Phases are left out."""
        records = []
        for document in documents:
            try:
                if document.gputrace.kind in KINDS:
                    records.append(self._record(document))
            except DECODING_ERRORS:
                self._context.skip()
        records = validation.with_valid_ids(records, self._context)
        self._context.found += len(records)
        return records

    def _record(self, document: Document) -> Record:
        if document.resource != self._written_resource:
            resource = _attributes(msgspec.json.decode(document.resource, type=dict))
            self._written_resource, self._resource = document.resource.copy(), self._context.resource(resource)
        start_ns, total_ns = parse_time(document.timestamp), document.gputrace.total_ns
        if total_ns is None or not 0 <= start_ns <= LATEST_NS - total_ns:
            raise ValueError("it has no end")
        ours = msgspec.structs.astuple(document.gputrace)
        at_hand = (
            *[text and intern(text) for text in ours[:_TEXTS]],
            *ours[_TEXTS:],
            *(document.trace_id, document.span_id, start_ns, start_ns + total_ns, self._resource, document.trace_state),
            _attributes(document.attributes, validation.user_key) if document.attributes else {},
            _marks(document.marks, start_ns) if document.marks else (),
            _links(document.links) if document.links else (),
            document.random_trace_id,
            None,
        )
        record = Record(*_in_order(at_hand))
        if record.result not in RESULTS:
            record.result = "unknown" if record.result else "ok"
        if document.parent_span_id:
            record.parent_span_id = validation.hex_id(document.parent_span_id, 16)
        if document.thread:
            record.thread_id = document.thread.get("id")
        if document.code and (function := document.code.get("function", {}).get("name")) is not None:
            record.function = intern(function)
        if error := document.error:
            record.error_type, record.error_message, record.error_stack = error.type, error.message, error.stack_trace
        return record


def _marks(written: tuple[_Mark, ...], start_ns: int) -> tuple[Mark, ...]:
    marks = tuple(Mark(intern(mark.name), start_ns + mark.offset_ns) for mark in written)
    if not all(0 <= mark.time_ns <= LATEST_NS for mark in marks):
        raise ValueError("a mark is at no time")
    return marks


@functools.lru_cache(maxsize=16)  # the members of a batch have the same link
def _links(written: tuple[_Link, ...]) -> tuple[Link, ...]:
    return tuple(filter(None, [validation.link(link.trace_id, link.span_id, link.relation) for link in written]))


def _attributes(written: dict[str, Any], name: Callable[[str], str] = intern) -> Attributes:
    return {name(key): validation.attribute_value(value) for key, value in written.items() if value is not None}


def parse_time(text: str) -> int:
    """Nanoseconds since the Unix epoch, from RFC 3339. `datetime` alone would drop the last three digits."""
    if len(text) == 30 and text[19] == "." and text[29] == "Z" and (fraction := text[20:29]).isdecimal():
        return _whole_seconds(text[:19] + "Z") * 10**9 + int(fraction)  # as we write it
    if not (match := _TIME.fullmatch(text)):
        raise ValueError("it is not a time")
    seconds, fraction, zone = match.groups("")
    return _whole_seconds(seconds + zone) * 10**9 + int(fraction[:9].ljust(9, "0"))


@functools.lru_cache(maxsize=256)
def _whole_seconds(text: str) -> int:
    return (datetime.fromisoformat(text.upper()).astimezone(UTC) - _EPOCH) // timedelta(seconds=1)
