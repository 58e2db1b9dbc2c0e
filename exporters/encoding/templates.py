"""Encode once what many records share, and gather the encoded spans into requests and lines.

Nearly all of a span's bytes are those of an earlier span, and gathering takes no step of Python for each span.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, groupby
from operator import attrgetter, itemgetter
from typing import Any, AnyStr, Generic, TypeVar, cast

from gputrace.schema.attributes import ATTRIBUTES, Attribute
from gputrace.schema.record import Attributes, AttributeValue, Record

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_MOST_ENTRIES = 2048

# The fields that choose a record's template. Every other attribute differs from record to record.
LABELS = (
    *("kind", "model", "action", "model_version", "function", "executor", "pool", "thread_id", "holds_executor"),
    *("result", "weight", "trace_state", "device", "device_uuid", "stream", "kept", "queue_inferred", "error_type"),
    *("blocker_model", "blocker_action", "gpu_overlapped", "random_trace_id", "joined"),
)
_LABEL_ATTRIBUTES = [(row.key, row.type, attrgetter(row.field)) for row in ATTRIBUTES if row.field in LABELS]
OWN_ATTRIBUTES = sorted((row for row in ATTRIBUTES if row.field not in LABELS), key=lambda row: row.type is not int)


class Memo(dict[Key, Value]):
    """A bounded cache of a function, read by subscript, which costs far less than a call."""

    def __init__(self, make: Callable[[Key], Value]) -> None:
        self._make = make

    def __missing__(self, key: Key) -> Value:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        value = self[key] = self._make(key)
        return value


class ByResource(Generic[Value]):
    """A bounded cache of a function of resources, which are known by identity."""

    def __init__(self, make: Callable[[Attributes], Value]) -> None:
        self._make = make
        self._known: dict[int, tuple[Attributes, Value]] = {}

    def of(self, resource: Attributes) -> Value:
        if id(resource) not in self._known:
            if len(self._known) >= _MOST_ENTRIES:
                self._known.clear()
            self._known[id(resource)] = resource, self._make(resource)  # holding it keeps its id from being reused
        return self._known[id(resource)][1]

    def of_each(self, records: Sequence[Record]) -> list[Value]:
        if not records:
            return []
        value = self.of(first := records[0].resource)
        return [value if record.resource is first else self.of(record.resource) for record in records]


def record_of_labels(labels: tuple[Any, ...]) -> Record:
    record = Record("", "", 0, 0)
    for field, value in zip(LABELS, labels, strict=True):
        setattr(record, field, value)
    return record


# Spelled out, this is four times as fast as `attrgetter`.
templates_of: Callable[[Memo[tuple[object, ...], Value], Sequence[Record]], list[Value]] = eval(
    f"lambda templates, records: [templates[{', '.join(f'r.{field}' for field in LABELS)}] for r in records]"
)


def own_fields_encoder(
    encoder_of: Callable[[Attribute], str | Callable[[Any], str | bytes]],
) -> Callable[[Any, Record], Any]:
    """A function that appends `OWN_ATTRIBUTES` to a span. Each has a pattern with one `%s`, or a function.

    The loop is unrolled into source, as `dataclasses` does: run for each record, it slows encoding by 20 to 50%.
    """
    names: dict[str, Any] = {row.field: encoder_of(row) for row in OWN_ATTRIBUTES}
    source = "def append(span, r):\n"
    for field, how in names.items():
        piece = f"{field}(n)" if callable(how) else ' f"{n}" '.join(map(repr, how.split("%s")))
        source += f"    if r.{field} is not None: n = r.{field}; span += {piece}\n"
    exec(source + "    return span", names)
    return cast(Callable[[Any, Record], Any], names["append"])


def label_attributes(record: Record) -> Iterator[tuple[str, AttributeValue]]:
    for key, kind, read in _LABEL_ATTRIBUTES:
        if (value := read(record)) is not None:
            yield key, kind(value)


def by_resource(items: Sequence[tuple[AnyStr, AnyStr]]) -> Iterator[tuple[AnyStr, list[AnyStr]]]:
    """Group pairs of a resource and its spans into stretches that have one resource."""
    if items and [resource for resource, _ in items].count(items[0][0]) == len(items):  # as in a running program
        yield items[0][0], [spans for _, spans in items]
        return
    for resource, stretch in groupby(items, itemgetter(0)):
        yield resource, list(map(itemgetter(1), stretch))


def runs(texts: Sequence[str], room: int) -> Iterator[list[str]]:
    """Split texts into stretches that fit the room, with a character after each. One that is too long stands alone."""
    ends = list(accumulate(map(len, texts), initial=0))
    start = 0
    while start < len(texts):
        stop = bisect_right(ends, ends[start] + room) - 1
        while stop > start and ends[stop] - ends[start] + stop - start > room:
            stop -= 1
        stop = max(stop, start + 1)
        yield list(texts[start:stop])
        start = stop
