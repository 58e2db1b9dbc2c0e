"""A bounded window of recent holds, which tells what a task waited behind by the rule in `gputrace.core.holds`."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from itertools import groupby
from operator import itemgetter

from gputrace.core.holds import END, RESOURCE, SPAN, Hold
from gputrace.core.sites import Label
from gputrace.core.span import Span
from gputrace.native.twins import twin
from gputrace.pipeline.hold_index import HoldQueue, ResourceHistory
from gputrace.pipeline.hold_sources import SOURCES, LiveSource

_GENERATION = 8192  # the window has between one and two times this many holds of each source
_MOST_POOLS = 64  # that one executor serves; this bounds the cost of a hold
_RESOURCE = itemgetter(RESOURCE)
_NO_END = 1 << 63


@twin
def _untrack(holds: list[Hold], /) -> None:
    """Spare the collector its visits to them, as no span refers to a hold. Only the extension can."""


class _SourceWindow:
    """The holds of one source. None is indexed until a task has waited there, so a span may cost one append."""

    def __init__(self, source: LiveSource) -> None:
        self.wait_of, self._holds_of = source.wait, source.holds
        self.was_asked = self.is_wanted = False  # in this round, and in the last
        self._recent: deque[Span] = deque(maxlen=_GENERATION)
        self._running: Sequence[Span] = ()
        self._ready: list[Span] = []
        self._members: defaultdict[Hashable, set[Span]] = defaultdict(set)  # of the batches that are ready
        self._histories: defaultdict[Hashable, ResourceHistory] = defaultdict(ResourceHistory)
        self._queues: defaultdict[Hashable, HoldQueue] = defaultdict(HoldQueue)
        self._indexed = self._now_ns = self._generation_ns = 0

    def add(self, spans: Sequence[Span], running: Sequence[Span]) -> None:
        self._recent.extend(spans)
        self._running = running
        self.is_wanted, self.was_asked = self.was_asked, False

    def index(self, most: int) -> bool:
        """Turn up to `most` of the spans that were added into holds, and return whether any are left."""
        if self._recent:
            self._make_ready()
        count = min(most, _GENERATION - self._indexed)
        holds = self._holds_of(self._ready[:count], self._members, self._now_ns)
        del self._ready[:count]
        _untrack(holds)
        self._add(holds)
        if not self._ready:
            self._members.clear()
        return bool(self._ready)

    def _make_ready(self) -> None:
        spans = list(dict.fromkeys(self._recent))
        self._recent.clear()
        self._now_ns = now_ns = max(self._now_ns, max([span.ended_ns or span.completed_ns or 0 for span in spans]))
        # One that began later may follow execs that are still in the buffer, and would take their time as its prepare.
        spans += [span for span in self._running if (span.started_ns or now_ns) < now_ns]
        for span in spans:
            if span.batch_size is None or span.kind != "task":
                self._ready.append(span)
            else:  # a batch stands for its members
                self._members[span.worker, span.started_ns].add(span)
        del self._ready[: -2 * _GENERATION]

    def _add(self, holds: list[Hold]) -> None:
        # Only the order of the holds on one resource matters, so those of each go in together.
        by_name: defaultdict[Hashable, list[Hold]] = defaultdict(list)
        for (name, _, _), run in groupby(holds, _RESOURCE):
            by_name[name] += run
        for named in by_name.values():
            for _, run in groupby(named, _RESOURCE):
                self._add_alike(list(run))
        self._indexed += len(holds)
        if self._indexed >= _GENERATION:
            self._forget(self._generation_ns)
            self._indexed, self._generation_ns = 0, holds[-1][END]

    def _add_alike(self, holds: list[Hold]) -> None:
        name, pool, thread = holds[0][RESOURCE]
        history = self._histories[name]
        if pool is not None:
            queue = self._queues[pool]
            queue.named_ns = max(queue.named_ns, max([hold[END] for hold in holds]))
            if len(history.queues) < _MOST_POOLS:
                queue.join(history)
        history.add(holds, thread)

    def _forget(self, before_ns: int) -> None:
        kept = {name: history for name, history in self._histories.items() if history.forget(before_ns)}
        self._histories = defaultdict(ResourceHistory, kept)
        for name, queue in list(self._queues.items()):
            # A pool gets every hold of its executors, so one that has gone would stay for as long as they work.
            if (name not in kept and queue.named_ns <= before_ns) or not queue.forget(before_ns):
                for member in self._queues.pop(name).members:
                    member.queues.remove(queue)

    def queue(self, name: Hashable) -> HoldQueue | None:
        """What a task waited for under this name, with every hold so far."""
        self.was_asked = True
        while self._recent or self._ready:
            self.index(_GENERATION)
        if (history := self._histories.get(name)) is not None:
            self._queues[name].join(history)
        return self._queues.get(name)


class Window:
    """The recent holds of a process."""

    def __init__(self) -> None:
        self._sources = [_SourceWindow(source) for source in SOURCES]

    def add(self, spans: Sequence[Span], running: Sequence[Span]) -> None:
        """Take spans whose execs have ended, in that order, and those that still run. A span may come many times."""
        for source in self._sources:
            source.add(spans, running)

    def index_ahead(self, most: int) -> bool:
        """Index up to `most` spans that a likely question would index all at once. Returns whether to go on."""
        return any(source.index(most) for source in self._sources if source.is_wanted)

    def _waits(self, task: Span, start_ns: int = 0, end_ns: int = _NO_END) -> list[tuple[HoldQueue, int, int]]:
        """Where a task waited within a period, and from when until when."""
        waits = []
        for source in self._sources:
            if (wait := source.wait_of(task)) is not None:
                name, since_ns, until_ns = wait
                if since_ns < start_ns or until_ns > end_ns:
                    since_ns, until_ns = max(since_ns, start_ns), min(until_ns, end_ns)
                if since_ns < until_ns and (queue := source.queue(name)) is not None:
                    waits.append((queue, since_ns, until_ns))
        return waits

    def blocked_ns(self, task: Span, start_ns: int = 0, end_ns: int = _NO_END) -> dict[Label, float]:
        """The time that a task waited behind each model and action, within a period."""
        blocked: dict[Label, float] = {}
        for queue, since_ns, until_ns in self._waits(task, start_ns, end_ns):
            for cause, blocked_ns in queue.charges(since_ns, until_ns):
                for label, part in cause:
                    blocked[label] = blocked.get(label, 0) + blocked_ns * part
        return blocked

    def longest_blocker(self, task: Span) -> tuple[Label, int] | None:
        """The model and action that a task waited behind longest, and for how long."""
        longest, longest_ns = None, 0.0
        for label, blocked_ns in self.blocked_ns(task).items():
            if blocked_ns > longest_ns:
                longest, longest_ns = label, blocked_ns
        return (longest, round(longest_ns)) if longest and longest_ns >= 1 else None

    def blockers(self, task: Span) -> list[Span]:
        """The spans that a task waited behind, less those that an earlier call gave."""
        return [hold[SPAN] for queue, *wait in self._waits(task) for hold in queue.take_unlisted(*wait)]
