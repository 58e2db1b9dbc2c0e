"""Pack many records into a line of JSON, a column a field, which takes a fifth of their memory."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from gputrace.process import threads
from gputrace.schema.record import Attributes, Link, Mark, Record

VERSION = 1

_PACK_SLICE = 200
_FIELDS = dataclasses.fields(Record)
_NAMES = [field.name for field in _FIELDS]
_DEFAULTS: dict[str, Any] = {field.name: field.default for field in _FIELDS} | {"attributes": {}}
_row = attrgetter(*_NAMES)
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=dict).encode


def packed(records: Sequence[Record], *, yield_gil: bool) -> list[bytes]:
    """Encode records as several lines, between which the program may have the GIL."""
    lines: list[bytes] = []
    for start in range(0, len(records), _PACK_SLICE):
        if lines and yield_gil:
            threads.pause()
        lines.append(pack(records[start : start + _PACK_SLICE]))
    return lines


def pack(records: Sequence[Record]) -> bytes:
    """Encode records as a line. `same` has the fields that they share, unless at the default; `each` has the rest."""
    columns = dict(zip(_NAMES, zip(*map(_row, records), strict=True), strict=True))
    resources = {id(resource): resource for resource in columns["resource"]}
    numbers = {identity: number for number, identity in enumerate(resources)}
    columns["resource"] = tuple(map(numbers.__getitem__, map(id, columns["resource"])))
    same, each = {}, {}
    for name, column in columns.items():
        # Equal attributes may still differ, as 1, 1.0 and True do.
        if column.count(column[0]) < len(column) or (name == "attributes" and column[0]):
            each[name] = column
        elif column[0] != _DEFAULTS[name]:
            same[name] = column[0]
    line = {"version": VERSION, "count": len(records), "resources": [*resources.values()], "same": same, "each": each}
    return _to_json(line).encode() + b"\n"


def unpack(line: bytes) -> list[Record]:
    """Decode a line into its records. Raises `ValueError` if the line is damaged."""
    try:
        packed = json.loads(line)
        if packed["version"] != VERSION:
            raise ValueError(f"it has version {packed['version']}")
        columns = [_column(packed, name) for name in _NAMES]
        return [Record(*row) for row in zip(*columns, strict=True)]
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not packed records: {error!r}") from None


def _column(packed: Mapping[str, Any], name: str) -> Any:
    restore = _RESTORE.get(name)
    if name == "resource":
        restore = [_attributes(resource) for resource in packed["resources"]].__getitem__
    if name in packed["each"]:
        return map(restore, packed["each"][name]) if restore else packed["each"][name]
    value = packed["same"].get(name, _DEFAULTS[name])
    if value is dataclasses.MISSING:
        raise KeyError(name)
    return repeat(restore(value) if restore else value, packed["count"])


def _attributes(values: Mapping[str, Any]) -> Attributes:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


_RESTORE: dict[str, Callable[[Any], object]] = {
    "attributes": _attributes,
    "marks": lambda marks: tuple(Mark(*mark) for mark in marks),
    "links": lambda links: tuple(Link(*link) for link in links),
}
