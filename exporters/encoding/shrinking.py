"""Cut down a record that is too large for a destination, so that its task is not lost."""

import dataclasses
from typing import Any

from gputrace.schema.record import Attributes, AttributeValue, Mark, Record

_FIXED = ("trace_id", "span_id", "parent_span_id", "kind", "result", "kept", "resource")
_SHORTEST_TEXT = 200
_BYTES_AN_ENTRY = 100


def shrunk(record: Record, limit: int) -> Record:
    """A copy in which no text or list is much over `limit` bytes. Its attribute `gputrace.truncated` says so."""
    changes: dict[str, Any] = {
        field.name: value[: max(limit, _SHORTEST_TEXT)]
        for field in dataclasses.fields(record)
        if field.name not in _FIXED and isinstance(value := getattr(record, field.name), str)
    }
    changes["marks"] = tuple(Mark(name[:limit], at) for name, at in record.marks[: limit // _BYTES_AN_ENTRY])
    changes["links"] = record.links[: limit // _BYTES_AN_ENTRY]
    changes["attributes"] = {**shrunk_attributes(record.attributes, limit), "gputrace.truncated": True}
    return dataclasses.replace(record, **changes)


def shrunk_attributes(attributes: Attributes, limit: int) -> Attributes:
    return {key[:limit]: _cut(value, limit) for key, value in list(attributes.items())[: limit // _BYTES_AN_ENTRY]}


def _cut(value: AttributeValue, limit: int) -> AttributeValue:
    if isinstance(value, tuple):
        return tuple(item[:limit] if isinstance(item, str) else item for item in value[: limit // _BYTES_AN_ENTRY])
    return value[:limit] if isinstance(value, str) else value
