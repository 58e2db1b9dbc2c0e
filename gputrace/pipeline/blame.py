"""A bounded window of recent holds, which tells what a task waited behind by the rule in `gputrace.core.holds`."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, product
from operator import attrgetter

from gputrace.core.holds import Hold, Shares
from gputrace.core.sites import Label
from gputrace.core.span import Span
from gputrace.pipeline.hold_sources import SOURCES

_GENERATION = 8192  # the window has between one and two times this many holds
_MOST_CAUSES = 256  # on one executor, pool or stream; this bounds the cost of a question
_MOST_POOLS = 64  # that one executor serves; this bounds the cost of a hold
_START, _END = attrgetter("start_ns"), attrgetter("end_ns")


class _Times:
    """Sorted instants with running totals, so that a wait behind thousands of holds costs no more than behind one."""

    def __init__(self) -> None:
        self.times: list[int] = []
        self.totals = [0]

    def add(self, time_ns: int) -> None:
        if self.times and time_ns < self.times[-1]:
            del self.totals[bisect_right(self.times, time_ns) + 1 :]
            insort(self.times, time_ns)
        else:
            self.times.append(time_ns)

    def drop(self, first: int, stop: int) -> None:
        del self.times[first:stop], self.totals[first + 1 :]

    def elapsed_ns(self, now_ns: int) -> int:
        """The sum of the time since each instant that has passed."""
        count, totals = bisect_left(self.times, now_ns), self.totals
        if len(totals) <= count:
            totals += accumulate(self.times[len(totals) - 1 :], initial=totals.pop())
        return count * now_ns - totals[count]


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


class _History:
    """The holds on one resource, by thread, and the workers that they show."""

    def __init__(self) -> None:
        self.threads: defaultdict[int | None, list[Hold]] = defaultdict(list)
        self.workers: list[_BusyPeriods] = []
        self.queues: list[_Queue] = []

    def add(self, hold: Hold) -> None:
        """Take the part of a hold that follows the earlier ones of its thread, so that no instant counts twice."""
        (_, _, thread), start_ns, end_ns, _, _ = hold
        holds = self.threads[thread]
        at = bisect_left(holds, end_ns, key=_START) if holds and holds[-1].start_ns >= end_ns else len(holds)
        if at and holds[at - 1].end_ns > start_ns:
            hold = hold._replace(start_ns=(start_ns := holds[at - 1].end_ns))
        if start_ns >= end_ns:
            return
        holds.insert(at, hold)
        for queue in self.queues:
            queue.add(hold, self)
        if self.workers and (first := self.workers[0]).ends[-1] <= start_ns:  # as usual, it overlaps no other
            first.starts.append(start_ns)
            first.ends.append(end_ns)
        elif thread is not None:
            self._occupy([(start_ns, end_ns)])

    def add_first_come(self, hold: Hold) -> None:
        """Add a hold ahead of those that began inside it. A nested exec ends, and so arrives, before its outer one."""
        holds = self.threads[None]
        first = bisect_left(holds, (hold.start_ns, -hold.end_ns), key=lambda each: (each.start_ns, -each.end_ns))
        later = holds[first : bisect_left(holds, hold.end_ns, key=_START)]
        del holds[first : first + len(later)]
        for queue, each in product(self.queues, later):
            queue.remove(each)
        for each in (hold, *later):
            self.add(each)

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


class _Queue:
    """What tasks wait for: one resource, or a pool of them."""

    def __init__(self) -> None:
        self.causes: dict[Shares, tuple[_Times, _Times]] = {}  # the starts and the ends of each one's holds
        self.members: dict[_History, int] = {}  # in the order last held, with what `latest_ns` was then
        self.unlisted: list[Hold] = []  # by end
        self.latest_ns = self.longest_ns = 0
        self.named_ns = 0  # of a pool: the latest end among the holds that named it

    def join(self, member: _History) -> None:
        if self not in member.queues:
            member.queues.append(self)
            for holds in member.threads.values():
                for hold in holds:
                    self.add(hold, member)

    def add(self, hold: Hold, member: _History) -> None:
        _, start_ns, end_ns, cause, _ = hold
        if (times := self.causes.get(cause)) is None and len(self.causes) < _MOST_CAUSES:
            times = self.causes[cause] = _Times(), _Times()
        if times is not None:
            times[0].add(start_ns)
            times[1].add(end_ns)
        if end_ns >= self.latest_ns:
            self.latest_ns = end_ns
            self.unlisted.append(hold)
        else:
            insort(self.unlisted, hold, key=_END)
        if end_ns - start_ns > self.longest_ns:
            self.longest_ns = end_ns - start_ns
        self.members.pop(member, None)
        self.members[member] = self.latest_ns

    def remove(self, hold: Hold) -> None:
        for times, time_ns in zip(self.causes.get(hold.cause, ()), (hold.start_ns, hold.end_ns), strict=False):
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
        self.longest_ns = max([hold.end_ns - hold.start_ns for hold in self.unlisted], default=0)
        return bool(self.members)

    def charges(self, since_ns: int, until_ns: int) -> Iterator[tuple[Shares, float]]:
        """The time that a wait spent behind each cause."""
        changes = {since_ns: 0, until_ns: 0}  # in the number of workers
        for member, held_ns in reversed(self.members.items()):
            if held_ns <= since_ns:
                break
            for worker in member.workers:
                if (known := bisect_right(worker.starts, until_ns)) and worker.ends[known - 1] > since_ns:
                    first_ns, last_ns = max(worker.first_ns, since_ns), min(worker.ends[known - 1], until_ns)
                    changes[first_ns] = changes.get(first_ns, 0) + 1
                    changes[last_ns] = changes.get(last_ns, 0) - 1
        times = sorted(changes)
        for cause, (starts, ends) in self.causes.items():
            if ends.times and ends.times[-1] > since_ns:
                blocked_ns, workers, before_ns = 0.0, 0, None
                for time_ns in times:
                    held_ns = starts.elapsed_ns(time_ns) - ends.elapsed_ns(time_ns)
                    if before_ns is not None:
                        blocked_ns += (held_ns - before_ns) / (workers or 1)
                    workers, before_ns = workers + changes[time_ns], held_ns
                yield cause, blocked_ns

    def take_unlisted(self, since_ns: int, until_ns: int) -> list[Hold]:
        """The holds that overlap a wait, less those that an earlier call gave."""
        holds = self.unlisted
        near = slice(bisect_right(holds, since_ns, key=_END), bisect_left(holds, until_ns + self.longest_ns, key=_END))
        found = [hold for hold in holds[near] if hold.start_ns < until_ns]
        holds[near] = [hold for hold in holds[near] if hold.start_ns >= until_ns]
        return found


class Window:
    """The recent holds of a process. Nothing is indexed until a task has waited, so a span may cost one append."""

    def __init__(self) -> None:
        self._recent: deque[Span] = deque(maxlen=_GENERATION)
        self._running: Sequence[Span] = ()
        self._ready: deque[Span] = deque(maxlen=2 * _GENERATION)
        self._members: defaultdict[Hashable, set[Span]] = defaultdict(set)  # of the batches that are ready
        self._histories: defaultdict[Hashable, _History] = defaultdict(_History)
        self._queues: defaultdict[Hashable, _Queue] = defaultdict(_Queue)
        self._indexed = self._now_ns = self._generation_ns = 0

    def add(self, spans: Sequence[Span], running: Sequence[Span]) -> None:
        """Take spans whose execs have ended, in that order, and those that still run. A span may come many times."""
        self._recent.extend(spans)
        self._running = running

    def index(self, most: int = 2 * _GENERATION) -> bool:
        """Turn up to `most` of the spans that were added into holds, and return whether any are left."""
        if self._recent:
            self._make_ready()
        for _ in range(min(most, len(self._ready))):
            span = self._ready.popleft()
            members = self._members.get((span.worker, span.started_ns), ()) if span.kind == "batch" else ()
            for source in SOURCES:
                if (hold := source.hold(span, members, self._now_ns)) is not None:
                    self._add(hold)
        if not self._ready:
            self._members.clear()
        return bool(self._ready)

    def _make_ready(self) -> None:
        spans = list(self._recent)
        self._recent.clear()
        self._now_ns = now_ns = max(self._now_ns, *[span.ended_ns or span.completed_ns or 0 for span in spans])
        # One that began later may follow execs that are still in the buffer, and would take their time as its prepare.
        spans += [span for span in self._running if (span.started_ns or now_ns) < now_ns]
        for span in spans:
            if span.batch_size is None or span.kind != "task":
                self._ready.append(span)
            else:  # a batch stands for its members
                self._members[span.worker, span.started_ns].add(span)

    def _add(self, hold: Hold) -> None:
        name, pool, thread = hold.resource
        history = self._histories[name]
        if pool is not None:
            queue = self._queues[pool]
            queue.named_ns = max(queue.named_ns, hold.end_ns)
            if len(history.queues) < _MOST_POOLS:
                queue.join(history)
        (history.add_first_come if thread is None else history.add)(hold)
        self._indexed += 1
        if self._indexed % _GENERATION == 0:
            self._forget(self._generation_ns)
            self._generation_ns = hold.end_ns

    def _forget(self, before_ns: int) -> None:
        self._histories = defaultdict(_History, {k: v for k, v in self._histories.items() if v.forget(before_ns)})
        for name, queue in list(self._queues.items()):
            # A pool gets every hold of its executors, so one that has gone would stay for as long as they work.
            if (name not in self._histories and queue.named_ns <= before_ns) or not queue.forget(before_ns):
                for member in self._queues.pop(name).members:
                    member.queues.remove(queue)

    def _waits(self, task: Span) -> Iterator[tuple[_Queue, int, int]]:
        """Where a task waited, and from when until when."""
        if self._recent or self._ready:
            self.index()
        for source in SOURCES:
            if (wait := source.wait(task)) is not None:
                name, since_ns, until_ns = wait
                if name in self._histories:
                    self._queues[name].join(self._histories[name])
                if name in self._queues and since_ns < until_ns:
                    yield self._queues[name], since_ns, until_ns

    def blocked_ns(self, task: Span, start_ns: int, end_ns: int) -> dict[Label, float]:
        """The time that a task waited behind each model and action, within a period."""
        blocked: dict[Label, float] = {}
        for queue, since_ns, until_ns in self._waits(task):
            since_ns, until_ns = max(since_ns, start_ns), min(until_ns, end_ns)
            for cause, blocked_ns in queue.charges(since_ns, until_ns) if since_ns < until_ns else ():
                for label, part in cause:
                    blocked[label] = blocked.get(label, 0) + blocked_ns * part
        return blocked

    def longest_blocker(self, task: Span) -> tuple[Label, int] | None:
        """The model and action that a task waited behind longest, and for how long."""
        blocked = self.blocked_ns(task, 0, 1 << 63)
        longest = max(blocked, key=blocked.__getitem__, default=None)
        return (longest, round(blocked[longest])) if longest and blocked[longest] >= 1 else None

    def blockers(self, task: Span) -> list[Span]:
        """The spans that a task waited behind, less those that an earlier call gave."""
        return [hold.span for queue, *wait in self._waits(task) for hold in queue.take_unlisted(*wait)]
