"""A span as one JSON object on one line of ASCII: the document of `ndjson:` and Elasticsearch."""

import functools
import json
import time
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from gputrace.schema.attributes import BY_KEY, RANK_KEY, Attribute
from gputrace.schema.record import Attributes, Record, Scalar
from gputrace.version import FORMAT_VERSION

from .span_encoding import SpanEncoding, SpanPieces
from .span_parts import has_error, phases_in_hex, user_key
from .templates import Memo, label_attributes, own_fields_encoder, templates_of

# The parts of the resource that a document repeats as text fields, so that they can be indexed.
INDEXED_RESOURCE = ("service.name", "service.version", "host.name", "k8s.pod.name", "k8s.namespace.name")

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def _own_key(row: Attribute) -> str:
    return f',"{row.field}":'


def _own_field(row: Attribute) -> str | Callable[[Scalar], str]:
    key = _own_key(row)
    return key + "%s" if row.type is int else lambda value: key + _to_json(value)


_with_own_fields = own_fields_encoder(_own_field)


def _members(values: dict[str, Any]) -> str:
    """An object's members, to be added to another's."""
    return f",{_to_json(values)[1:-1]}" if values else ""


def _present(**values: object) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, "")}


def _label_members(record: Record, name: str = "") -> str:
    """The members for a record's labels, ending with the object `gputrace`, left open.

    `kind` is that object's first key, which `max_disk` relies on.
    """
    members = _present(name=name or record.name, trace_state=record.trace_state, random_trace_id=record.random_trace_id)
    if record.thread_id is not None:
        members["thread"] = {"id": record.thread_id}
    if record.function is not None:
        members["code"] = {"function": {"name": record.function}}
    ours = {BY_KEY[key].field: value for key, value in label_attributes(record) if key.startswith("gputrace.")}
    if name:
        ours = _present(kind="phase", model=record.model, action=record.action)
    return _members(members | {"gputrace": ours | {"format_version": FORMAT_VERSION}})[:-1]


def _resource_members(resource: Attributes) -> str:
    fields: dict[str, object] = {key: str(resource[key]) for key in INDEXED_RESOURCE if key in resource}
    for path, key in (("process.pid", "process.pid"), ("process.rank", RANK_KEY)):
        if type(resource.get(key)) is int:
            fields[path] = resource[key]
    members: dict[str, Any] = {}
    for path, value in fields.items():
        *groups, name = path.split(".")
        functools.reduce(lambda node, group: node.setdefault(group, {}), groups, members)[name] = value
    return _members(members | {"resource": dict(resource)})


def _as_text(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _other_members(record: Record) -> str:
    members: dict[str, Any] = {}
    if error := _present(type=record.error_type, message=record.error_message, stack_trace=record.error_stack):
        members["error"] = error
    if record.attributes:
        members["attributes"] = attributes = {user_key(key): value for key, value in record.attributes.items()}
        members["labels"] = [
            f"{key}={_as_text(item)}"
            for key, value in attributes.items()
            for item in (value if isinstance(value, tuple) else (value,))
        ]
    if record.marks:
        members["marks"] = [{"name": name, "offset_ns": time_ns - record.start_ns} for name, time_ns in record.marks]
    if record.links:
        members["links"] = [link._asdict() for link in record.links]
    return _members(members)


_PIECES = SpanPieces(
    body=_label_members,
    phase_body=_label_members,
    own_key=_own_key,
    # Without its closing quote. A key that is renamed may collide with another, which only `fill` sorts out.
    user_key=lambda key: None if key in BY_KEY else quoted(key)[:-1],
    link_ending=lambda relation: f',"relation":{quoted(relation)}}}',
    resource=_resource_members,
    with_error=_other_members,
)


class Documents(SpanEncoding[str]):
    """An encoder of documents. With `for_bulk`, each follows the line that tells Elasticsearch to create it."""

    def __init__(self, *, phase_spans: bool, for_bulk: bool = False) -> None:
        super().__init__("bulk" if for_bulk else "documents", _PIECES, phase_spans=phase_spans)
        self._for_bulk = for_bulk
        self._seconds: Memo[int, str] = Memo(lambda second: time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)))

    def encode(self, records: Sequence[Record]) -> list[str]:
        """For each record, its lines."""
        return self.spans(records)

    def fill(self, records: Sequence[Record]) -> list[str]:
        items = []
        for r, (labels, phase_labels) in zip(records, templates_of(self.templates, records), strict=True):
            rest = f',"parent_span_id":"{r.parent_span_id}"' if r.parent_span_id else ""
            if r.attributes or r.links or r.marks or has_error(r):
                rest += _other_members(r)
            lines = self._lines(r, r.span_id, r.start_ns, r.end_ns, _with_own_fields(labels, r), rest)
            if self.phase_spans:
                for name, span_id, start_ns, end_ns in phases_in_hex(r):
                    parent = f',"parent_span_id":"{r.span_id}"'
                    lines += self._lines(r, span_id, start_ns, end_ns, phase_labels[name], parent)
            items.append(lines)
        return items

    def _lines(self, record: Record, span_id: str, start_ns: int, end_ns: int, labels: str, rest: str) -> str:
        # With its own id, a document that is sent twice is stored once.
        action = f'{{"create":{{"_id":"{record.trace_id}-{span_id}"}}}}\n' if self._for_bulk else ""
        second, fraction = divmod(start_ns, 1_000_000_000)
        return (
            f'{action}{{"@timestamp":"{self._seconds[second]}.{fraction:09}Z","trace_id":"{record.trace_id}",'
            f'"span_id":"{span_id}"{labels},"total_ns":{end_ns - start_ns}}}{self.resources.of(record.resource)}'
            f'{rest},"trace":{{"id":"{record.trace_id}"}},"span":{{"id":"{span_id}"}}}}\n'
        )
