"""Turn what is known about one slow unit or task into claims on its time."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from gputrace.core import pauses
from gputrace.core.span import Span
from gputrace.core.units import ThreadCall, Unit, first_served_ns, recent_thread_calls
from gputrace.core.worker import Worker
from gputrace.pipeline.claims import Claim, Rank, overlap_ns
from gputrace.probes.gil import GilWait
from gputrace.probes.snapshot import AWAITING, AWAITING_LOCK, WAITING
from gputrace.schema.causes import START_UP, UNKNOWN, Cause, task_name

if TYPE_CHECKING:
    from gputrace.probes.watchdog import GilHold, Watchdog

_SLACK_NS = 15_000_000  # within which a unit that was held up is seen to move on
_SHORTEST_BLOCK_NS = 1_000_000
_ONE_LOOK_NS = 5_000_000
_LONGEST_GUESS_NS = 150_000_000
_RANKS = {"lock": Rank.LOCK, "code": Rank.CODE, "event_loop": Rank.LOOP, AWAITING_LOCK: Rank.AWAITED_LOCK}


class Evidence:
    """The period of a unit or a lone task, with its tasks, and the execs of this process that overlap it."""

    def __init__(
        self, period: tuple[int, int], unit: Unit | None, tasks: Sequence[Span], execs: list[Span], dog: Watchdog | None
    ) -> None:
        (self.start_ns, self.end_ns), self.unit, self.tasks, self.execs = period, unit, tasks, execs
        self._watchdog = dog
        self._calls = unit.thread_calls if unit else []
        self._loop = unit.worker if unit and unit.asyncio_tasks else None
        stamps = [t for s in tasks for t in (s.enqueued_ns, s.dequeued_ns, s.started_ns, s.completed_ns, s.ended_ns)]
        stamps += [time for call in self._calls for time in (call.asked_ns, call.started_ns, call.ended_ns)]
        stamps.append(unit.block_ended_ns if unit else None)
        self._stamps = sorted({*period, unit.begun_ns if unit else self.start_ns, *filter(None, stamps)})
        self._progress = sorted([*self._stamps, *[seen_ns for _, seen_ns in (unit.moves if unit else ())]])

    def claims(self) -> list[Claim]:
        found = [claim for task in self.tasks for claim in self._of_task(task)]
        found += self._of_pauses()
        if (unit := self.unit) is None:
            return found
        found += [*self._of_thread_calls(), *self._of_sightings(unit), *self._of_loop(unit)]
        if first_served_ns and first_served_ns[0] - unit.arrived_ns > _SLACK_NS:  # its socket listened before that
            found.append(Claim(unit.arrived_ns, first_served_ns[0], Rank.START_UP, START_UP))
        for_loop = [claim for claim in found if claim.cause.kind == "event_loop"]
        for hold in recent_gil_holds(self._watchdog, self.start_ns, self.end_ns):
            found += self._of_one_call(unit, hold) if hold.wait.is_one_call else self._of_contention(hold, for_loop)
        return found

    def calls_ahead_of(self, waiter: ThreadCall) -> list[ThreadCall]:
        """The calls that filled its limiter when it asked for a thread, or none if there was room."""
        ahead = [
            call
            for call in self._all_calls
            if call.asked_ns <= waiter.asked_ns < (call.ended_ns or math.inf) and call.limiter == waiter.limiter
        ]
        return ahead if len(ahead) > waiter.tokens else []  # it is among them itself

    @cached_property
    def _thread_starts(self) -> list[tuple[int, int]]:
        """The periods in which it waited only for a thread to get going."""
        late = [call for call in self._calls if (call.started_ns or 0) - call.asked_ns >= _SHORTEST_BLOCK_NS]
        return [(call.asked_ns, call.started_ns or 0) for call in late if not self.calls_ahead_of(call)]

    @cached_property
    def _all_calls(self) -> list[ThreadCall]:
        """The thread calls, of any unit, that overlap the period."""
        calls = list(recent_thread_calls)
        return [
            each for each in calls if (each.ended_ns or self.end_ns) > self.start_ns and each.asked_ns < self.end_ns
        ]

    def place_of(self, name: str | None) -> str | None:
        return self._watchdog.places.get(name) if self._watchdog else None

    def own_place(self, start_ns: int, end_ns: int) -> str | None:
        """Return where the unit itself was seen longest in the period."""
        places: Counter[str] = Counter()
        for first_ns, last_ns, cause in self.unit.sightings if self.unit else ():
            if cause.where and cause.kind in ("code", AWAITING, WAITING) and first_ns <= end_ns and last_ns >= start_ns:
                places[cause.where] += 1 + overlap_ns(first_ns, last_ns, start_ns, end_ns)
        return places.most_common(1)[0][0] if places else None

    def between_tasks(self, worker: Worker | None, start_ns: int, end_ns: int) -> Counter[Cause] | None:
        """Return the time that a worker was seen in untraced code in the period, or `None` if it was not looked at."""
        seen = list(self._watchdog.threads.get(worker.ident, ())) if self._watchdog and worker else []
        first = bisect_left(seen, start_ns, key=lambda each: each.last_ns)
        seen = seen[first : bisect_left(seen, end_ns, key=lambda each: each.first_ns)]
        edges = [start_ns, *[(one.last_ns + other.first_ns) // 2 for one, other in pairwise(seen)], end_ns]
        times: Counter[Cause] = Counter()
        for each, (since_ns, until_ns) in zip(seen, pairwise(edges), strict=False):
            if each.cause is not None:
                times[each.cause] += until_ns - since_ns
        return times if seen else None

    def _moves_on_after(self, start_ns: int, end_ns: int) -> bool:
        """Whether it made progress soon after an interruption. Otherwise it was waiting for something else anyway."""
        if end_ns >= self.end_ns:
            return True
        next_ns = self._progress[bisect_left(self._progress, max(start_ns, end_ns - _ONE_LOOK_NS))]
        return next_ns <= end_ns + max(_SLACK_NS, (end_ns - start_ns) // 4)

    def _threads_at(self, start_ns: int, end_ns: int) -> set[int]:
        """The threads that worked for it in most of the period, other than an event loop's."""
        periods = [(call.worker, call.started_ns, call.ended_ns) for call in self._calls]
        periods += [(task.worker, task.started_ns, task.completed_ns) for task in self.tasks if task.holds_executor]
        if self.unit is not None and self._loop is None:
            periods.append((self.unit.worker, self.unit.begun_ns, self.unit.block_ended_ns))
        start_ns, end_ns = max(start_ns, self.start_ns), min(end_ns, self.end_ns)
        return {
            worker.ident
            for worker, first_ns, last_ns in periods
            if worker and first_ns
            if 2 * overlap_ns(first_ns, last_ns or self.end_ns, start_ns, end_ns) >= end_ns - start_ns
        }

    def _of_task(self, task: Span) -> Iterator[Claim]:
        work = Cause("work", task_name(*task.site.label))
        started_ns, ended_ns = task.started_ns, task.ended_ns
        waited_until_ns = task.dequeued_ns or started_ns or ended_ns or self.end_ns
        rank = Rank.AWAITED_QUEUE if task.worker is self._loop and self._loop else Rank.QUEUE
        # What a thread call does before its task is the unit's own code, though the task counts it as a wait.
        is_called = any(
            call.worker is task.worker and call.asked_ns <= (task.enqueued_ns or 0) <= (call.started_ns or 0)
            for call in self._calls
        )
        if task.enqueued_ns and not is_called:
            yield Claim(task.enqueued_ns, waited_until_ns, rank, Cause("queue"), task)
        if task.dequeued_ns and started_ns and not is_called:
            yield Claim(task.dequeued_ns, started_ns, rank, work, task)
        if started_ns and task.generation is not None and task.generation.summary is not None:
            ran_until_ns = max(task.completed_ns or 0, ended_ns or 0)
            yield Claim(started_ns, ran_until_ns, Rank.WORK if task.holds_executor else Rank.AWAITED_WORK, work, task)
        elif started_ns:
            completed_ns = task.completed_ns or self.end_ns
            yield Claim(started_ns, completed_ns, Rank.WORK if task.holds_executor else Rank.AWAITED_WORK, work)
            yield Claim(completed_ns, ended_ns or completed_ns, Rank.AWAITED_WORK, work)
            if task.device is not None:  # until its work began, the stream ran that of others
                yield Claim(max(started_ns, self.start_ns), task.device.start_ns, Rank.QUEUE, Cause("queue"), task)
                yield Claim(task.device.start_ns, task.device.end_ns, Rank.WORK, work)

    def _of_thread_calls(self) -> Iterator[Claim]:
        for call in self._calls:
            started_ns = call.started_ns or call.ended_ns or self.end_ns
            yield Claim(call.asked_ns, started_ns, Rank.ON_THREAD, Cause("lock"), call)
            yield Claim(started_ns, call.ended_ns or self.end_ns, Rank.ON_THREAD, UNKNOWN)

    def _of_pauses(self) -> Iterator[Claim]:
        for pause in pauses.since(self.start_ns):
            start_ns, end_ns, cause, worker = pause.start_ns, pause.end_ns, pause.cause, pause.worker
            if start_ns >= self.end_ns:
                continue
            is_own = worker is not None and worker.ident in self._threads_at(start_ns, end_ns)
            stops_it = cause.kind == "gc" or (worker is self._loop and worker is not None)
            if is_own or (stops_it and self._moves_on_after(start_ns, end_ns)):
                yield Claim(start_ns, end_ns, Rank.PAUSE, cause)
            elif cause.kind != "gc":
                for since_ns, until_ns in self._waits_behind(worker, start_ns, end_ns):
                    yield Claim(max(start_ns, since_ns), min(end_ns, until_ns), Rank.PAUSE, cause)

    def _waits_behind(self, worker: object, start_ns: int, end_ns: int) -> Iterator[tuple[int, int]]:
        """The periods in which it waited for that worker, or for a lock that its task held."""
        held = [
            span
            for span in self.execs
            if span.worker is worker and overlap_ns(span.started_ns or 0, span.completed_ns or end_ns, start_ns, end_ns)
        ]
        for task in self.tasks:
            if task.enqueued_ns and (task.worker is worker or any(_shares_queue(task, span) for span in held)):
                yield task.enqueued_ns, task.dequeued_ns or task.started_ns or self.end_ns
        yield from [(call.asked_ns, call.started_ns or 0) for call in self._calls if call.worker is worker]
        names = {task_name(*span.site.label) for span in held}
        for claim in self._of_sightings(self.unit) if self.unit else ():
            if claim.cause.kind == "lock" and claim.cause.name in names:
                yield claim.start_ns, claim.end_ns

    def _of_sightings(self, unit: Unit) -> Iterator[Claim]:
        """Each sighting stands for the time up to its neighbours, or up to a stamp that shows a change."""
        seen, stamps = unit.sightings, self._stamps
        for at, (first_ns, last_ns, cause) in enumerate(seen):
            start_ns = stamps[max(bisect_right(stamps, first_ns) - 1, 0)]
            end_ns = stamps[min(bisect_left(stamps, last_ns), len(stamps) - 1)]
            if at and start_ns < seen[at - 1][1]:
                start_ns = (seen[at - 1][1] + first_ns) // 2
            elif first_ns - start_ns > max(_ONE_LOOK_NS, (last_ns - first_ns) // 2):  # too long unseen to guess
                since_ns, start_ns = start_ns, first_ns - _ONE_LOOK_NS // 2
                if cause.kind in ("lock", AWAITING_LOCK) and first_ns - since_ns < _LONGEST_GUESS_NS:
                    yield Claim(since_ns, start_ns, _rank_of(cause), cause._replace(kind="lock", inferred=True))
            if at + 1 < len(seen) and end_ns > seen[at + 1][0]:
                end_ns = (last_ns + seen[at + 1][0]) // 2
            kind = {AWAITING: "code", AWAITING_LOCK: "lock"}.get(cause.kind, cause.kind)
            yield Claim(start_ns, end_ns, _rank_of(cause), cause._replace(kind=kind))

    def _of_loop(self, unit: Unit) -> Iterator[Claim]:
        if self._loop is None:
            yield Claim(unit.arrived_ns, unit.begun_ns, Rank.SERVER, Cause("queue"), unit)
            return
        for span in self.execs:
            if span.worker is self._loop and span.outermost and span.unit is not unit and span.started_ns:
                start_ns, end_ns = span.started_ns, span.completed_ns or self.end_ns
                if end_ns <= unit.begun_ns or (
                    end_ns - start_ns >= _SHORTEST_BLOCK_NS and self._moves_on_after(start_ns, end_ns)
                ):
                    name = task_name(*span.site.label)
                    yield Claim(start_ns, end_ns, Rank.LOOP_TASK, Cause("event_loop", name, self.place_of(name)))
        longest_ns, longest = 0, Cause("event_loop")
        for block in self._loop_blocks(unit):
            start_ns, end_ns = block[0].start_ns, block[-1].end_ns
            if start_ns < unit.begun_ns or self._moves_on_after(start_ns, end_ns - _ONE_LOOK_NS):
                yield from block
            if (time_ns := overlap_ns(start_ns, end_ns, unit.arrived_ns, unit.begun_ns)) > longest_ns:
                longest_ns, longest = time_ns, max(block, key=lambda claim: claim.end_ns - claim.start_ns).cause
        # Until the server began it, it can only have waited for the loop.
        is_named = 2 * longest_ns >= unit.begun_ns - unit.arrived_ns
        yield Claim(unit.arrived_ns, unit.begun_ns, Rank.SERVER, longest if is_named else Cause("event_loop"))

    def _loop_blocks(self, unit: Unit) -> Iterator[list[Claim]]:
        """The periods in which two or more looks in a row found the loop running one task of another's."""
        seen = list(self._watchdog.loops.get(unit.worker, ())) if self._watchdog else []
        first = max(bisect_left(seen, self.start_ns, key=lambda each: each.last_ns) - 1, 0)
        block: list[Claim] = []
        for at in range(first, len(seen)):
            first_ns, last_ns, cause, owner = seen[at]
            if cause is None or any(owner is task for task in unit.asyncio_tasks):
                continue
            after = seen[at + 1] if at + 1 < len(seen) else None
            start_ns = (seen[at - 1].last_ns + first_ns) // 2 if at else first_ns
            end_ns = (last_ns + after.first_ns) // 2 if after else last_ns
            block.append(Claim(start_ns, end_ns, _rank_of(cause), cause))
            if after is None or after.cause is None or after.owner is not owner:
                if len(block) > 1 or last_ns > first_ns:
                    yield block
                block = []
                if last_ns > self.end_ns:
                    return

    def _of_contention(self, hold: GilHold, for_loop: list[Claim]) -> Iterator[Claim]:
        """Charge a thread that runs Python with the time in which the unit's thread, or its loop, hardly ran."""
        (start_ns, end_ns, _, starved, _), cause = hold.wait, hold.cause
        own = self._threads_at(start_ns, end_ns)
        if own and own <= starved:
            yield Claim(start_ns, end_ns, Rank.CONTENDED_THREAD, cause)
        if self._loop is not None and self._loop.ident in starved and own <= starved:
            waits = [(claim.start_ns, claim.end_ns, Rank.CONTENDED_LOOP) for claim in for_loop]
            waits += [(*period, Rank.CONTENDED_THREAD) for period in self._thread_starts]
            for since_ns, until_ns, rank in (*waits, (start_ns, end_ns, Rank.CONTENDED)):
                if since_ns < end_ns and until_ns > start_ns:
                    yield Claim(max(start_ns, since_ns), min(end_ns, until_ns), rank, cause)

    def _of_one_call(self, unit: Unit, hold: GilHold) -> Iterator[Claim]:
        (start_ns, end_ns, busy, _, _), cause = hold.wait, hold.cause
        own = self._threads_at(start_ns, end_ns)
        is_loop = self._loop is not None and hold.ident == self._loop.ident
        if hold.ident in own or (is_loop and any(hold.owner is task for task in unit.asyncio_tasks)):
            # No look was possible meanwhile.
            earlier_ns = max(start_ns - _SLACK_NS, self._stamps[max(bisect_right(self._stamps, start_ns) - 1, 0)])
            yield Claim(max(earlier_ns, unit.begun_ns), end_ns, Rank.CODE, cause._replace(kind="code"))
        elif (hold.ident is not None or own.isdisjoint(busy)) and self._moves_on_after(start_ns, end_ns):
            yield Claim(start_ns, end_ns, Rank.GIL, cause._replace(kind="event_loop") if is_loop and not own else cause)
            if unit.arrived_ns < start_ns <= unit.begun_ns:  # it began to hold the GIL before the watchdog was due
                early = cause._replace(kind="event_loop") if is_loop else cause
                yield Claim(start_ns - 3 * _SLACK_NS, start_ns, Rank.CONTENDED, early)


def _rank_of(sighting: Cause) -> Rank:
    return _RANKS.get(sighting.kind, Rank.AWAITING)


def recent_gil_holds(watchdog: Watchdog | None, start_ns: int, end_ns: int) -> list[GilHold]:
    holds = list(watchdog.gil_holds) if watchdog else []
    first = bisect_left(holds, start_ns, key=lambda hold: hold.wait.end_ns)
    holds = holds[max(first - 1, 0) : bisect_left(holds, end_ns, key=lambda hold: hold.wait.start_ns) + 1]
    # One contention is seen in pieces, as some of the watchdog's wake-ups are on time by luck.
    between = [
        after._replace(wait=GilWait(one.end_ns, other.start_ns, other.busy, one.starved & other.starved, False))
        for before, after in pairwise(holds)
        if not (one := before.wait).is_one_call and not (other := after.wait).is_one_call
        if before.cause.name == after.cause.name and 0 < other.start_ns - one.end_ns < _LONGEST_GUESS_NS
    ]
    return [hold for hold in holds + between if hold.wait.end_ns >= start_ns and hold.wait.start_ns < end_ns]


def _shares_queue(task: Span, other: Span) -> bool:
    return other.pool() == pool if (pool := task.pool()) else other.executor == task.executor
