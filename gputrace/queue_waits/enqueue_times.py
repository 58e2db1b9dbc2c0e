"""When each item in one of the program's queues was put there. No item is referred to: only its address is noted."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from gputrace.native.twins import bind

_MOST_ITEMS = 100_000  # in one queue; later ones are counted, but their wait is absent
_MOST_CONSUMERS = 2  # enough to tell that it is a pool
_SLACK = 1024

_numbers = itertools.count(1)


class Stamp(NamedTuple):
    """When an item was put in a queue, and by whom."""

    enqueued_ns: int | None
    parent: object
    producer: int = 0  # the number of the consumer that put it
    answers: Container[int] = ()  # the producers of the items that this one has just worked on


UNSTAMPED = Stamp(None, None)


@dataclass(slots=True, eq=False)
class QueueState:
    """What is known of one queue."""

    name: str
    watch: Callable[[], object]  # the weak reference that forgets this when the queue is freed
    pool: str | None = None
    ignored: bool = False
    one_at_a_time: bool = False  # its consumer is known to finish with each item before taking the next
    splits: bool = False  # its consumer has been seen to divide what it took among several calls
    kept: int = 0  # items that led to work, and were not put back
    returned: int = 0  # those that were
    _stamps: dict[int, Stamp | deque[Stamp]] = field(default_factory=dict)  # a deque for an object put several times
    _consumers: set[int] = field(default_factory=set)

    @property
    def lends(self) -> bool:
        """Whether it holds things that are borrowed for the work, such as connections, and not the work itself."""
        return self.returned > self.kept

    def note_consumer(self, thread: int) -> None:
        if thread not in self._consumers:
            self._consumers.add(thread)
            if len(self._consumers) >= _MOST_CONSUMERS:
                self.pool = self.name

    def stamp(self, address: int, stamp: Stamp, depth: int | None) -> None:
        """Note an item's put. Stamps beyond the queue's `depth` are of items that were removed without a `get`."""
        stamps = self._stamps
        if depth is None:  # a subclass keeps its items in its own way
            depth = min(len(stamps), _MOST_ITEMS // 4)
        if len(stamps) > 2 * depth + _SLACK:
            for stale in list(stamps)[: len(stamps) - depth - _SLACK // 2]:
                stamps.pop(stale, None)
        earlier = stamps.get(address)
        if earlier is None or not depth:
            if depth < _MOST_ITEMS:
                stamps[address] = stamp
        elif isinstance(earlier, deque):
            earlier.append(stamp)
        else:
            stamps[address] = deque((earlier, stamp), _MOST_ITEMS)

    def waiting(self) -> tuple[int, int] | None:
        """How many items it holds, and when the oldest was put. It takes no lock of the queue's."""
        stamps: list[Stamp] = []
        for found in list(self._stamps.values()):
            stamps += found if isinstance(found, deque) else [found]
        times_ns = sorted([stamp.enqueued_ns for stamp in stamps if stamp.enqueued_ns is not None])
        if isinstance(items := getattr(self.watch(), "__dict__", {}).get("queue"), deque | list):
            times_ns = times_ns[max(0, len(times_ns) - len(items)) :]  # the program may have cleared it
        return (len(times_ns), times_ns[0]) if times_ns else None

    def unstamp(self, address: int, newest: bool) -> Stamp:
        stamps = self._stamps
        found = stamps.get(address, UNSTAMPED)
        if isinstance(found, deque):
            try:
                stamp = found.pop() if newest else found.popleft()
            except IndexError:  # another consumer got there first
                return UNSTAMPED
            if found:
                return stamp
            found = stamp
        stamps.pop(address, None)
        if not stamps:
            stamps.clear()  # gives back the room that a backlog took
        return found


# By address, and not on the queue itself, which the program may copy or pickle.
queue_states: dict[int, QueueState] = {}


def new_queue_state(queue: object) -> QueueState:
    address, forget = id(queue), queue_states.pop
    watch = weakref.ref(queue, lambda _: forget(address, None))
    return queue_states.setdefault(address, QueueState(f"queue-{next(_numbers)}", watch))


bind(QueueState=QueueState, queue_states=queue_states, Stamp=Stamp, STAMPS_SLACK=_SLACK, MOST_STAMPS=_MOST_ITEMS)
