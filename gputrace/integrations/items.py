"""What is remembered of an item that a consumer took: enough to know it again, and nothing that keeps it alive."""

import enum
import gc
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any
from weakref import ref

from gputrace.capture.task import Task
from gputrace.integrations.arguments import is_array, rows_of
from gputrace.integrations.lines import Line, Stamp

_MOST_PARTS = 8
_LONGEST_TAG = 64
_SCALARS = (str, int, float, bytes)
_SIGNALS = (str, int, float, bytes, enum.Enum, BaseException, type, type(...))
_FUTURES = ("concurrent.futures._base", "_asyncio")


def key_of(item: Any) -> Hashable:
    """Stands for identity. An address alone does not, as the next object of the same size gets a dead one's."""
    kind: Any = type(item)
    if kind is tuple:
        return tuple(map(id, item[:_MOST_PARTS]))
    if kind is list or kind is dict:
        return id(item), kind, id(next(iter(item), None))
    if kind in _SCALARS:
        return id(item), kind, len(item) if kind is bytes else hash(item)
    return id(item), kind


def _parts_of(item: Any) -> Sequence[Any]:
    """Its elements or fields, found without running any of the program's code."""
    kind = type(item)
    if kind is tuple or kind is list:
        return item[:_MOST_PARTS]  # type: ignore[no-any-return]
    if kind is dict:
        return list(islice(item.values(), _MOST_PARTS))
    parts = [part for part in gc.get_referents(item)[: _MOST_PARTS + 1] if part is not kind]
    return _parts_of(parts[0]) if len(parts) == 1 and type(parts[0]) is dict else parts


class Taken:
    """An item in a consumer's hand."""

    __slots__ = (
        "acknowledged",
        "address",
        "dequeued_ns",
        "is_result",
        "itself",
        "key",
        "kind",
        "left_over",
        "line",
        "parts",
        "rows",
        "stamp",
        "tags",
    )

    def __init__(self, item: object, line: Line, stamp: Stamp, dequeued_ns: int) -> None:
        self.kind = kind = type(item)
        self.address, self.key = id(item), key_of(item)
        self.line, self.stamp, self.dequeued_ns = line, stamp, dequeued_ns
        self.itself = ref(item) if kind.__weakrefoffset__ else None
        self.parts: list[ref[Any]] = []
        self.tags: list[str] = []  # its short texts, one of which may name its model
        self.left_over = False  # the consumer has since done other work, and come back for more
        self.rows: int | None = None  # of the first array that it is or holds
        self.is_result = False  # it answers something that this consumer sent
        self.acknowledged = False  # by `task_done`

    def look_inside(self, item: object) -> bool:
        """Note its parts, and return whether it is or holds a task."""
        if is_array(self.kind):
            self.rows = rows_of(item)
            return False
        for part in () if self.kind in _SCALARS else _parts_of(item):
            kind = type(part)
            if kind is str:
                if len(part) <= _LONGEST_TAG:
                    self.tags.append(part)
            elif kind is Task:
                return True
            elif kind.__weakrefoffset__:
                self.parts.append(ref(part))
                if self.rows is None and is_array(kind):
                    self.rows = rows_of(part)
        return self.kind is Task

    @property
    def is_signal(self) -> bool:
        """Whether, beside a request, it would be a sentinel or a token."""
        return self.kind is object or issubclass(self.kind, _SIGNALS)

    @property
    def is_gone(self) -> bool:
        return self.itself is not None and self.itself() is None

    @property
    def is_finished(self) -> bool:
        """Whether the consumer seems done with it: it is acknowledged, answered, or wholly let go of."""
        alive = [part for part in (weak() for weak in self.parts) if part is not None]
        if not alive and (self.is_gone or (self.itself is None and self.parts)):
            return True
        return self.acknowledged or any(type(part).__module__ in _FUTURES and _is_done(part) for part in alive)


def _is_done(future: Any) -> bool:
    return getattr(future, "_state", None) in ("FINISHED", "CANCELLED", "CANCELLED_AND_NOTIFIED")
