"""What each consumer has taken from queues, and has done no traced work for yet."""

import itertools
import os
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from gputrace.core.arguments import LARGEST_BATCH, rows_of, subject_of
from gputrace.core.span import Span, inside_explicit_task
from gputrace.native.twins import bind, twin
from gputrace.process.fork import reset_in_child
from gputrace.process.logs import report_fault
from gputrace.queue_waits import matching
from gputrace.queue_waits.enqueue_times import QueueState, Stamp
from gputrace.queue_waits.items import DequeuedItem, key_of

_MOST_LEFT_OVER = 256
_FEW = 8
_NOBODY: frozenset[int] = frozenset()
_new_tuple = tuple.__new__  # half the cost of calling a named tuple's class

_numbers = itertools.count(1)
is_tracking = False  # whether any integration is on; until then a traced call need not look for items


class Arrival(NamedTuple):
    """The wait of one task, before its work began."""

    enqueued_ns: int | None
    dequeued_ns: int | None
    parent: object
    pool: str | None
    inferred: bool
    queue: str | None = None
    executor: str | None = None  # where that is not the thread


class Consumer:
    """A thread or an asyncio task, with the items that it has taken from queues."""

    __slots__ = ("_is_untraced", "_spent", "held", "number", "offer", "owner", "served", "standing", "surplus", "work")

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.number = next(_numbers) << 32 | os.getpid()  # it is sent with items to other processes
        self.served: frozenset[int] = _NOBODY  # the other consumers whose items its latest work was for
        self.held: list[DequeuedItem] = []
        self.offer: list[Arrival] | None = None  # from a pool, to the traced function that it is about to call
        self.standing: list[Arrival] | None = None  # the offer to each later call, where all work is for one batch
        self.work: Span | None = None  # the latest task that had one item to itself
        self._spent: list[DequeuedItem] = []  # some of those that the latest work used up
        self.surplus = 0  # how many more items than rows that work had
        self._is_untraced = False  # it has taken many items without ever starting a traced task

    def take(self, item: object, queue_state: QueueState, stamp: Stamp, now_ns: int) -> None:
        """Note an item that it has taken. native/consumers.c does the same."""
        taken = DequeuedItem(item, queue_state, stamp, now_ns)
        if not self._is_untraced and taken.look_inside(item):  # the program traces this item's wait itself
            return
        taken.is_result = self.number in stamp.answers
        if self._spent:
            self._begin_round()
        self._make_room(queue_state)
        self.held.append(taken)

    def _make_room(self, queue_state: QueueState) -> None:
        held = self.held
        if queue_state.one_at_a_time:
            held.clear()
        elif len(held) >= (_FEW if self._is_untraced else LARGEST_BATCH):
            self._is_untraced = True
            del held[: -_FEW // 2]

    def _begin_round(self) -> None:
        for taken in self._spent:
            taken.queue_state.kept += 1
        self._spent, self.surplus, self.work = [], 0, None
        if self.held:
            self.held[:] = [taken for taken in self.held[-_MOST_LEFT_OVER:] if not taken.is_finished]
            for taken in self.held:
                taken.left_over = True

    def drop(self) -> None:
        self.held.clear()
        self.offer, self.surplus = None, 0

    def acknowledge(self, queue_state: QueueState) -> None:
        for taken in reversed(self.held[-_FEW:]):
            if taken.queue_state is queue_state and not taken.acknowledged:
                taken.acknowledged = True
                return

    def give(self, item: object, queue_state: QueueState) -> Stamp | None:
        """Note that the consumer puts an item in a queue. If it only puts it back, return the item's first stamp."""
        address = id(item)
        for among in (self.held, self._spent):
            for taken in among[-_FEW:] if among else ():
                if taken.address == address and not taken.is_gone and taken.key == key_of(item):
                    among.remove(taken)
                    if taken.queue_state is not queue_state:
                        return None
                    beside_work = self._spent and all(other.queue_state is not queue_state for other in self._spent)
                    if among is self.held and not beside_work:
                        return taken.stamp
                    queue_state.returned += 1
                    self._take_back(taken)
                    return None
        return None

    def _take_back(self, taken: DequeuedItem) -> None:
        """Remove a task's queue phase, as its item was only borrowed. The task may have been written out by now."""
        work = self.work
        if (
            work is not None
            and work.queue_inferred
            and work.dequeued_ns == taken.dequeued_ns
            and taken.queue_state.lends
        ):
            work.enqueued_ns = work.dequeued_ns = work.queue_inferred = None

    @twin
    def claim(
        self, label: tuple[Any, ...], size: object, args: tuple[Any, ...], kwargs: Mapping[str, Any], /
    ) -> list[Arrival]:
        """Remove the items that a call with this model and action is the work for, and return their waits."""
        try:
            if inside_explicit_task():
                return []
            if (offer := self.offer) is not None:
                self.offer = self.standing
                return offer
            if len(self.held) == 1:
                return self._claim_only_item(args, kwargs)
            return self._claim_some(label, size, args, kwargs)
        except Exception:
            self.drop()
            report_fault()
            return []

    def _claim_only_item(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Arrival]:
        """What `_claim_some` comes to with one item, for which neither the call's name nor its rows matter."""
        taken = self.held.pop()
        self._spent, self._is_untraced = [taken], False
        if inferred := not matching.is_argument(taken, args, kwargs):
            self.surplus = 0
            if taken.queue_state.lends:
                self.served = _NOBODY
                return []
        producer = taken.stamp.producer
        self.served = _NOBODY if producer == self.number else frozenset((producer,))
        return [_arrival_of(taken, inferred)]

    def _claim_some(
        self, label: tuple[Any, ...], size: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> list[Arrival]:
        held = self.held
        subject = subject_of(args, kwargs, lists=True)
        rows = size if type(size) is int else rows_of(subject)
        if not held:
            self._note_further_work(rows)
            return []
        if chosen := matching.by_identity(held, args, kwargs, rows):
            inferred, among = False, set(chosen)
            later = [taken for taken in held if taken not in among and not taken.queue_state.lends]
        else:
            inferred = True
            if self._is_untraced:
                del held[:-1]
            name = " ".join([part for part in label if type(part) is str])
            chosen, later = matching.by_inference(held, subject, rows, name)
            self.surplus = max(len(chosen) - rows, 0) if rows else 0
        self._spent = [*held[-_FEW:]] if not later else [*self._spent[-_FEW:], *chosen[-_FEW:]]
        self._is_untraced = False
        self.served = frozenset([taken.stamp.producer for taken in chosen]) - {self.number}
        held[:] = later
        return [_arrival_of(taken, inferred) for taken in chosen]

    def _note_further_work(self, rows: int | None) -> None:
        """Note a later call. If the calls' rows add up to the items taken, the consumer divides its batches."""
        if rows == self.surplus and self._spent:
            self._spent[-1].queue_state.splits = True
        self.surplus = max(self.surplus - rows, 0) if rows else 0


def _arrival_of(taken: DequeuedItem, inferred: bool) -> Arrival:
    stamp, state = taken.stamp, taken.queue_state
    return _new_tuple(Arrival, (stamp[0], taken.dequeued_ns, stamp[1], state.pool, inferred, state.name, None))


class _ThreadConsumers(threading.local):
    def __init__(self) -> None:
        self.consumer = Consumer()  # not in a context variable: a worker may run each item in the context of its sender


of_thread = _ThreadConsumers()
# An asyncio task's. Tasks that it starts see it too, so that `create_task(handle(item))` finds the item.
of_task: ContextVar[Consumer | None] = ContextVar("gputrace.consumer", default=None)


@twin
def with_items() -> Consumer | None:
    """The consumer whose items the next traced call here may be for, if there is one."""
    own, consumer = of_thread.consumer, of_task.get()
    if own.offer is not None:
        return own
    if consumer is not None and (consumer.offer or consumer.held or (consumer.surplus and not own.held)):
        return consumer
    return own if own.held or own.surplus else None


def claim(label: tuple[Any, ...], size: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Arrival]:
    """Return the waits of the items that a call with this model and action is the work for."""
    return [] if (consumer := with_items()) is None else consumer.claim(label, size, args, kwargs)


def _forget_parent() -> None:
    of_thread.__init__()  # type: ignore[misc]
    of_task.set(None)


reset_in_child(_forget_parent)
bind(Consumer=Consumer, of_thread=of_thread, get_consumer_of_task=of_task.get)
bind(Arrival=Arrival, NOBODY=_NOBODY, is_argument=matching.is_argument)
