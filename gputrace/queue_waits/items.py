"""What is remembered of an item that a consumer took: enough to know it again, and nothing that keeps it alive."""

import enum
import gc
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any
from weakref import ref

from gputrace.core.arguments import is_array, rows_of
from gputrace.native.twins import bind, twin
from gputrace.queue_waits.enqueue_times import QueueState, Stamp

_MOST_PARTS = 8
_LONGEST_TAG = 64
_SCALARS = (str, int, float, bytes)
_SIGNALS = (str, int, float, bytes, enum.Enum, BaseException, type, type(...))
_STOP_WORDS = frozenset(("stop", "done", "end", "eof", "exit", "quit", "shutdown", "sentinel", "flush"))
_FUTURES = ("concurrent.futures._base", "_asyncio")
_IS_WEAK, _IS_TASK, _IS_FUTURE, _IS_ARRAY = 1, 2, 4, 8  # the first: it can have a weak reference
_MOST_KINDS = 1024

_known_traits: dict[type, int] = {}


@twin
def key_of(item: Any, /) -> Hashable:
    """A key that tells objects apart. An address alone does not, as a new object may get that of a dead one."""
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


def _says_stop(item: Any) -> bool:
    """Whether it is one of the usual sentinels that have the same type as the requests."""
    kind = type(item)
    if kind is str:
        return len(item) <= _LONGEST_TAG and item.strip("_<>").lower() in _STOP_WORDS
    if kind is tuple:
        return all(part is None for part in item)
    return kind is int and item == -1


class DequeuedItem:
    """An item that a consumer has taken from a queue. native/queue_items.c makes one in the same way."""

    __slots__ = (
        "acknowledged",
        "address",
        "dequeued_ns",
        "futures",
        "is_result",
        "itself",
        "key",
        "kind",
        "left_over",
        "parts",
        "queue_state",
        "rows",
        "says_stop",
        "stamp",
        "tags",
    )

    def __init__(self, item: object, queue_state: QueueState, stamp: Stamp, dequeued_ns: int) -> None:
        self.kind = kind = type(item)
        self.address, self.key = id(item), key_of(item)
        self.queue_state, self.stamp, self.dequeued_ns = queue_state, stamp, dequeued_ns
        self.itself = ref(item) if kind.__weakrefoffset__ else None
        self.parts: list[ref[Any]] = []
        self.futures: tuple[ref[Any], ...] = ()
        self.tags: list[str] = []  # its short texts, one of which may name its model
        self.left_over = False  # the consumer has since done other work, and come back for more
        self.rows: int | None = None  # of the first array that it is or holds
        self.is_result = False  # it answers something that this consumer sent
        self.acknowledged = False  # by `task_done`
        self.says_stop = _says_stop(item)

    def look_inside(self, item: object) -> bool:
        """Note its parts, and return whether it is or holds a task."""
        if (own := _traits_of(self.kind)) & _IS_ARRAY:
            self.rows = rows_of(item)
            return False
        for part in () if self.kind in _SCALARS else _parts_of(item):
            kind = type(part)
            if kind is str:
                if len(part) <= _LONGEST_TAG:
                    self.tags.append(part)
            elif (traits := _traits_of(kind)) & _IS_TASK:
                return True
            elif traits & _IS_WEAK:
                self.parts.append(ref(part))
                if traits & _IS_FUTURE:
                    self.futures += (ref(part),)
                elif self.rows is None and traits & _IS_ARRAY:
                    self.rows = rows_of(part)
        return bool(own & _IS_TASK)

    @property
    def is_signal(self) -> bool:
        """Whether, beside a request, it would be a sentinel or a token."""
        return self.kind is object or issubclass(self.kind, _SIGNALS)

    @property
    def is_gone(self) -> bool:
        return self.itself is not None and self.itself() is None

    @property
    def is_finished(self) -> bool:
        """Whether the consumer is done with it: it is acknowledged, or can be given no answer any more."""
        return self.acknowledged or any(_is_settled(weak()) for weak in self.futures)


def _traits_of(kind: type) -> int:
    if (traits := _known_traits.get(kind)) is None:
        if len(_known_traits) > _MOST_KINDS:
            _known_traits.clear()
        traits = _known_traits[kind] = (
            _IS_WEAK * bool(kind.__weakrefoffset__)
            | _IS_TASK * (kind.__name__ == "Task" and kind.__module__.startswith("gputrace."))
            | _IS_FUTURE * (kind.__name__ == "Future" and kind.__module__ in _FUTURES)
            | _IS_ARRAY * is_array(kind)
        )
    return traits


def forget_classes() -> None:
    _known_traits.clear()


def _is_settled(future: Any) -> bool:
    return future is None or future._state in ("FINISHED", "CANCELLED", "CANCELLED_AND_NOTIFIED")


bind(DequeuedItem=DequeuedItem, known_traits=_known_traits, traits_of=_traits_of, says_stop=_says_stop)
bind(rows_of=rows_of, get_referents=gc.get_referents)
