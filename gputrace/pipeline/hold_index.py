"""The holds on each resource and pool, kept so that neither adding many nor asking about a wait visits each."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, groupby, pairwise, product
from operator import itemgetter, sub
from typing import Any, TypeVar

from gputrace.core.holds import CAUSE, END, SPAN, START, Hold, Shares, part_from

Item = TypeVar("Item")

_MOST_CAUSES = 256  # on one executor, pool or stream; this bounds the cost of a question
_START, _END, _CAUSE = itemgetter(START), itemgetter(END), itemgetter(CAUSE)


def _merge(items: list[Item], at: int, more: list[Item], key: Callable[[Any], Any] | None = None) -> None:
    """Add sorted items to others, where the first of them belongs at this position."""
    if len(more) == 1 or at == len(items):
        items[at:at] = more
    else:
        items[at:] = sorted(items[at:] + more, key=key)  # type: ignore[type-var, arg-type]


def _is_among(holds: list[Hold], hold: Hold) -> bool:
    """Whether a span's hold has come before, as it does if the span stayed open after its exec."""
    at = bisect_left(holds, hold[END], key=_END)
    return at < len(holds) and holds[at][SPAN] is hold[SPAN] and holds[at][END] == hold[END]


class _Times:
    """Sorted instants with running totals, so that a wait behind thousands of holds costs no more than behind one."""

    def __init__(self) -> None:
        self.times: list[int] = []
        self.totals = [0]

    def add(self, times_ns: list[int]) -> None:
        at = bisect_right(self.times, times_ns[0])
        del self.totals[at + 1 :]
        _merge(self.times, at, times_ns)

    def drop(self, first: int, stop: int) -> None:
        del self.times[first:stop], self.totals[first + 1 :]

    def total_up(self) -> None:
        totals = self.totals
        totals += accumulate(self.times[len(totals) - 1 :], initial=totals.pop())


def _held_ns(starts: _Times, ends: _Times, now_ns: int) -> int:
    """The sum of the time that holds with these starts and ends had lasted by then."""
    begun, ended = bisect_left(starts.times, now_ns), bisect_left(ends.times, now_ns)
    if len(starts.totals) <= begun:
        starts.total_up()
    if len(ends.totals) <= ended:
        ends.total_up()
    return (begun - ended) * now_ns + ends.totals[ended] - starts.totals[begun]


class _BusyPeriods:
    """When one worker was held: sorted periods that do not overlap."""

    def __init__(self, first_ns: int) -> None:
        self.first_ns = first_ns
        self.starts: list[int] = []
        self.ends: list[int] = []

    def add(self, start_ns: int, end_ns: int) -> list[tuple[int, int]]:
        """Add a period, and return the parts of it in which this worker was held already."""
        starts, ends = self.starts, self.ends
        first, stop = bisect_right(ends, start_ns), bisect_left(starts, end_ns)
        taken = [(max(starts[at], start_ns), min(ends[at], end_ns)) for at in range(first, stop)]
        if taken:
            start_ns, end_ns = min(start_ns, starts[first]), max(end_ns, ends[stop - 1])
        starts[first:stop], ends[first:stop], self.first_ns = [start_ns], [end_ns], min(self.first_ns, start_ns)
        return taken


class ResourceHistory:
    """The holds on one resource, by thread, and the workers that they show."""

    def __init__(self) -> None:
        self.threads: defaultdict[int | None, list[Hold]] = defaultdict(list)
        self.workers: list[_BusyPeriods] = []
        self.queues: list[HoldQueue] = []
        self._latest_start_ns = -1  # of the holds with no thread, as they came

    def add(self, holds: list[Hold], thread: int | None) -> None:
        """Take the part of each hold that follows the earlier ones of its thread, so that no instant counts twice."""
        known, run = self.threads[thread], list[Hold]()
        last_start_ns, last_end_ns = (known[-1][START], known[-1][END]) if known else (-1, -1)
        for hold in holds:
            _, start_ns, end_ns, _, _ = hold
            if thread is not None:
                is_in_order = end_ns > last_start_ns
            elif is_in_order := start_ns > self._latest_start_ns:
                self._latest_start_ns = start_ns
            if not is_in_order and start_ns < last_end_ns:
                if _is_among(known, hold):
                    continue
                self._enter(run, len(known), thread)
                self._add_first_come(hold) if thread is None else self._add_early(hold, thread)
                run, last_start_ns, last_end_ns = [], known[-1][START], known[-1][END]
            elif end_ns > last_end_ns and end_ns > start_ns:
                run.append(hold if start_ns >= last_end_ns else part_from(hold, start_ns := last_end_ns))
                last_start_ns, last_end_ns = start_ns, end_ns
        self._enter(run, len(known), thread)

    def _add_early(self, hold: Hold, thread: int | None) -> None:
        holds = self.threads[thread]
        at = bisect_left(holds, hold[END], key=_START)
        if at and holds[at - 1][END] > hold[START]:
            hold = part_from(hold, holds[at - 1][END])
        if hold[START] < hold[END]:
            self._enter([hold], at, thread)

    def _add_first_come(self, hold: Hold) -> None:
        """Add a hold ahead of those that began inside it. A nested exec ends, and so arrives, before its outer one."""
        holds = self.threads[None]
        first = bisect_left(holds, (hold[START], -hold[END]), key=lambda each: (each[START], -each[END]))
        later = holds[first : bisect_left(holds, hold[END], key=_START)]
        del holds[first : first + len(later)]
        for queue, each in product(self.queues, later):
            queue.remove(each)
        for each in (hold, *later):
            self._add_early(each, None)

    def _enter(self, run: list[Hold], at: int, thread: int | None) -> None:
        """Insert holds that are in order and overlap no other of their thread."""
        if not run:
            return
        self.threads[thread][at:at] = run
        for queue in self.queues:
            queue.add(run, self)
        if thread is None:
            return
        for position, hold in enumerate(run):
            if self.workers and (first := self.workers[0]).ends[-1] <= hold[START]:  # as usual, the rest is free
                first.starts += map(_START, run[position:])
                first.ends += map(_END, run[position:])
                return
            self._occupy([(hold[START], hold[END])])

    def _occupy(self, periods: list[tuple[int, int]]) -> None:
        for worker in self.workers:
            if not (periods := [taken for period in periods for taken in worker.add(*period)]):
                return
        self.workers.append(_BusyPeriods(periods[0][0]))
        for period in periods:
            self.workers[-1].add(*period)

    def forget(self, before_ns: int) -> bool:
        """Drop the holds that had ended by then, and return whether any are left."""
        kept = {thread: holds[bisect_right(holds, before_ns, key=_END) :] for thread, holds in self.threads.items()}
        self.threads = defaultdict(list, {thread: holds for thread, holds in kept.items() if holds})
        for worker in self.workers:
            count = bisect_right(worker.ends, before_ns)
            del worker.starts[:count], worker.ends[:count]
        self.workers = [worker for worker in self.workers if worker.ends]
        return bool(self.threads)


class HoldQueue:
    """What tasks wait for: one resource, or a pool of them."""

    def __init__(self) -> None:
        self.causes: dict[Shares, tuple[_Times, _Times]] = {}  # the starts and the ends of each one's holds
        self.members: dict[ResourceHistory, int] = {}  # in the order last held, with what `latest_ns` was then
        self.unlisted: list[Hold] = []  # by end
        self.latest_ns = self.longest_ns = 0
        self.named_ns = 0  # of a pool: the latest end among the holds that named it

    def join(self, member: ResourceHistory) -> None:
        if self not in member.queues:
            member.queues.append(self)
            for holds in filter(None, member.threads.values()):
                self.add(holds, member)

    def add(self, holds: list[Hold], member: ResourceHistory) -> None:
        """Take holds that are in order and do not overlap."""
        by_cause: defaultdict[Shares, list[Hold]] = defaultdict(list)
        for cause, run in groupby(holds, _CAUSE):
            by_cause[cause] += run
        for cause, alike in by_cause.items():
            starts, ends = list(map(_START, alike)), list(map(_END, alike))
            self.longest_ns = max(self.longest_ns, max(map(sub, ends, starts)))
            if (times := self.causes.get(cause)) is None and len(self.causes) < _MOST_CAUSES:
                times = self.causes[cause] = _Times(), _Times()
            if times is not None:
                times[0].add(starts)
                times[1].add(ends)
        _merge(self.unlisted, bisect_right(self.unlisted, holds[0][END], key=_END), holds, _END)
        self.latest_ns = max(self.latest_ns, holds[-1][END])
        self.members.pop(member, None)
        self.members[member] = self.latest_ns

    def remove(self, hold: Hold) -> None:
        for times, time_ns in zip(self.causes.get(hold[CAUSE], ()), (hold[START], hold[END]), strict=False):
            at = bisect_left(times.times, time_ns)
            if times.times[at : at + 1] == [time_ns]:  # unless its cause was beyond the limit when it came
                times.drop(at, at + 1)

    def forget(self, before_ns: int) -> bool:
        """Drop the holds that had ended by then, and return whether any are left."""
        for starts, ends in self.causes.values():
            count = bisect_right(ends.times, before_ns)
            starts.drop(0, count)
            ends.drop(0, count)
        self.causes = {cause: times for cause, times in self.causes.items() if times[1].times}
        self.members = {member: held_ns for member, held_ns in self.members.items() if held_ns > before_ns}
        del self.unlisted[: bisect_right(self.unlisted, before_ns, key=_END)]
        self.longest_ns = max(map(sub, map(_END, self.unlisted), map(_START, self.unlisted)), default=0)
        return bool(self.members)

    def charges(self, since_ns: int, until_ns: int) -> list[tuple[Shares, float]]:
        """The time that a wait spent behind each cause."""
        periods = self._periods(since_ns, until_ns)
        charges = []
        for cause, (starts, ends) in self.causes.items():
            if ends.times and ends.times[-1] > since_ns:
                blocked_ns, before_ns = 0.0, _held_ns(starts, ends, since_ns)
                for end_ns, workers in periods:
                    held_ns = _held_ns(starts, ends, end_ns)
                    blocked_ns, before_ns = blocked_ns + (held_ns - before_ns) / workers, held_ns
                charges.append((cause, blocked_ns))
        return charges

    def _periods(self, since_ns: int, until_ns: int) -> list[tuple[int, int]]:
        """Divide a wait where the number of workers changes. Each period has its end, and that number or else 1."""
        if len(self.members) == 1 and len(next(iter(self.members)).workers) <= 1:
            return [(until_ns, 1)]
        throughout, lives = 0, []
        for member, held_ns in reversed(self.members.items()):
            if held_ns <= since_ns:
                break
            for worker in member.workers:
                if (known := bisect_right(worker.starts, until_ns)) and (last_ns := worker.ends[known - 1]) > since_ns:
                    if worker.first_ns <= since_ns and last_ns >= until_ns:
                        throughout += 1
                    else:
                        lives.append((worker.first_ns, last_ns))
        if not lives or throughout + len(lives) == 1:
            return [(until_ns, throughout or 1)]
        changes = {since_ns: throughout, until_ns: 0}
        for first_ns, last_ns in lives:
            first_ns, last_ns = max(first_ns, since_ns), min(last_ns, until_ns)
            changes[first_ns] = changes.get(first_ns, 0) + 1
            changes[last_ns] = changes.get(last_ns, 0) - 1
        periods, workers = [], 0
        for start_ns, end_ns in pairwise(sorted(changes)):
            workers += changes[start_ns]
            periods.append((end_ns, workers or 1))
        return periods

    def take_unlisted(self, since_ns: int, until_ns: int) -> list[Hold]:
        """The holds that overlap a wait, less those that an earlier call gave."""
        holds = self.unlisted
        near = slice(bisect_right(holds, since_ns, key=_END), bisect_left(holds, until_ns + self.longest_ns, key=_END))
        found = [hold for hold in holds[near] if hold[START] < until_ns]
        holds[near] = [hold for hold in holds[near] if hold[START] >= until_ns]
        return found
