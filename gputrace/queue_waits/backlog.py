"""Work that waits in the program's pools and queues, and that has no span until a worker takes it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gputrace.core.sites import Label
from gputrace.process.fork import reset_in_child
from gputrace.queue_waits.consumers import Arrival
from gputrace.queue_waits.enqueue_times import queue_states

# The calls of traced functions that thread pools have yet to begin, by the id of their list of waits, oldest first.
pool_calls: dict[int, tuple[Label, list[Arrival]]] = {}

reset_in_child(pool_calls.clear)


class Waiting(NamedTuple):
    kind: str  # `task`; or `item` in a plain queue, whose labels are not known until it is taken
    label: Label
    number: int
    since_ns: int  # of the oldest


def in_pools() -> Iterator[Waiting]:
    counts: Counter[Label] = Counter()
    since_ns: dict[Label, int] = {}
    for label, waits in list(pool_calls.values()):
        counts[label] += len(waits)
        since_ns.setdefault(label, waits[0].enqueued_ns or 0)
    return (Waiting("task", label, count, since_ns[label]) for label, count in counts.items())


def in_queues() -> Iterator[Waiting]:
    """The items in those queues whose earlier items have led to traced work."""
    for state in list(queue_states.values()):
        if state.kept and not state.lends and not state.ignored and (waiting := state.waiting()):
            yield Waiting("item", (None, state.name), *waiting)
