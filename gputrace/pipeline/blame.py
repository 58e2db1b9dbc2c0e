"""A bounded window of recent execs, which tells what a task waited behind."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Hashable, Iterator, Sequence

from gputrace.core.sites import Label
from gputrace.core.span import Span
from gputrace.core.worker import Worker

_GENERATION = 8192  # the window holds between one and two times this many execs
_MOST_SERIES = 256  # on one executor, pool or stream; this bounds the cost of a question
_ON_EXECUTOR, _ON_STREAM = 1, 2


class _Series:
    """The execs of one model and action on one worker or stream. They are in order, and do not overlap."""

    __slots__ = ("before", "ends", "listed", "spans", "starts")

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.before = [0]  # running totals, so that a wait behind thousands of execs costs no more than behind one
        self.listed = range(0)

    def add(self, span: Span, start_ns: int, end_ns: int) -> None:
        if self.ends and start_ns < self.ends[-1]:
            start_ns = self.ends[-1]
            end_ns = max(start_ns, end_ns)
        self.spans.append(span)
        self.starts.append(start_ns)
        self.ends.append(end_ns)
        self.before.append(self.before[-1] + end_ns - start_ns)

    def pop(self) -> None:
        for column in (self.spans, self.starts, self.ends, self.before):
            column.pop()

    def overlap_ns(self, since_ns: int, until_ns: int) -> int:
        first, last = bisect_right(self.ends, since_ns), bisect_left(self.starts, until_ns)
        if first >= last:
            return 0
        outside_ns = max(0, since_ns - self.starts[first]) + max(0, self.ends[last - 1] - until_ns)
        return self.before[last] - self.before[first] - outside_ns

    def unlisted(self, since_ns: int, until_ns: int) -> list[Span]:
        """The execs that overlap, less those that the previous call gave."""
        first, last = bisect_right(self.ends, since_ns), bisect_left(self.starts, until_ns)
        known, self.listed = self.listed, range(first, last)
        return self.spans[first : min(last, known.start)] + self.spans[max(first, known.stop) : last]


class _Lane:
    """An executor, a pool or a stream."""

    __slots__ = ("order", "series", "workers")

    def __init__(self) -> None:
        self.series: dict[tuple[str | None, Label], _Series] = {}
        self.workers: dict[str, Worker] = {}  # of each executor, the thread that it last ran on
        self.order: list[_Series] = []  # of a stream: the series of each exec

    def add(self, span: Span, executor: str | None, start_ns: int, end_ns: int) -> _Series | None:
        series = self.series.get((executor, span.site.label))
        if series is None:
            if len(self.series) >= _MOST_SERIES:
                return None
            series = self.series[executor, span.site.label] = _Series()
        if executor is not None and span.worker is not None:
            self.workers[executor] = span.worker
        series.add(span, start_ns, end_ns)
        return series

    def add_to_stream(self, span: Span, start_ns: int, end_ns: int) -> None:
        # A nested exec ends, and so arrives, before the one around it, which alone holds the stream.
        while self.order and self.order[-1].starts[-1] >= start_ns and self.order[-1].ends[-1] <= end_ns:
            self.order.pop().pop()
        if (series := self.add(span, None, start_ns, end_ns)) is not None:
            self.order.append(series)


class Window:
    """Execs are indexed only once somebody asks, so a service whose tasks never wait pays for one append each."""

    def __init__(self) -> None:
        self._recent: deque[Span] = deque(maxlen=_GENERATION)
        self._lanes: dict[Hashable, _Lane] = {}
        self._older: dict[Hashable, _Lane] = {}
        self._indexed = 0

    def add(self, spans: Sequence[Span]) -> None:
        """Take execs in the order that they ended. One may come twice: before its task has ended, and after."""
        self._recent.extend(spans)

    def index(self, most: int = _GENERATION) -> bool:
        """Work through up to `most` of the execs that were added, and return whether any are left."""
        recent = self._recent
        for _ in range(min(most, len(recent))):
            span = recent.popleft()
            if span.batch_size is None or span.kind == "batch":  # a batch stands for its members
                self._index(span)
        return bool(recent)

    def _index(self, span: Span) -> None:
        if self._indexed >= _GENERATION:
            self._older, self._lanes, self._indexed = self._lanes, {}, 0
        if span.outermost and not span.indexed & _ON_EXECUTOR and span.started_ns and span.completed_ns:
            span.indexed |= _ON_EXECUTOR
            self._lane(span.pool() or span.executor).add(span, span.executor, span.started_ns, span.completed_ns)
        if (device := span.device) is not None and not span.indexed & _ON_STREAM:
            span.indexed |= _ON_STREAM
            self._lane((device.device_uuid, device.stream)).add_to_stream(span, device.start_ns, device.end_ns)

    def _lane(self, key: Hashable) -> _Lane:
        self._indexed += 1
        return self._lanes.get(key) or self._lanes.setdefault(key, _Lane())

    def _waits(self, span: Span) -> Iterator[tuple[list[_Lane], int, int]]:
        """Where the task waited, and from when until when."""
        self.index()
        waits: list[tuple[Hashable, int, int]] = []
        nested = span.holds_executor and not span.outermost
        until_ns = span.dequeued_ns or span.started_ns or span.ended_ns
        if span.enqueued_ns and until_ns and not nested:
            waits.append((span.pool() or span.executor or span.site.executor, span.enqueued_ns, until_ns))
        if (device := span.device) is not None and span.started_ns:
            waits.append(((device.device_uuid, device.stream), span.started_ns, device.start_ns))
        for key, since_ns, until_ns in waits:
            yield [lanes[key] for lanes in (self._older, self._lanes) if key in lanes], since_ns, until_ns

    def longest_blocker(self, span: Span) -> tuple[Label, int] | None:
        """The model and action that the task waited behind longest. Each of N workers counts 1/N."""
        blocked: dict[Label, int] = {}
        for lanes, since_ns, until_ns in self._waits(span):
            workers = _workers(lanes)
            worker_count = len(workers) or 1
            for lane in lanes:
                for (_, label), series in lane.series.items():
                    if series.ends and series.ends[-1] > since_ns:
                        blocked[label] = blocked.get(label, 0) + series.overlap_ns(since_ns, until_ns) // worker_count
            for holder, started_ns in _still_running(workers, span, until_ns):
                label = holder.site.label
                blocked[label] = blocked.get(label, 0) + (until_ns - max(since_ns, started_ns)) // worker_count
        longest = max(blocked, key=blocked.__getitem__, default=None)
        return (longest, blocked[longest]) if longest and blocked[longest] > 0 else None

    def blockers(self, span: Span) -> Iterator[Span]:
        """The execs that the task waited behind. Some that an earlier call gave are left out."""
        for lanes, since_ns, until_ns in self._waits(span):
            for lane in lanes:
                for series in lane.series.values():
                    if series.ends and series.ends[-1] > since_ns and series.starts[0] < until_ns:
                        yield from series.unlisted(since_ns, until_ns)
            yield from (holder for holder, _ in _still_running(_workers(lanes), span, until_ns))


def _workers(lanes: list[_Lane]) -> dict[str, Worker]:
    return (
        lanes[0].workers
        if len(lanes) == 1
        else {name: worker for lane in lanes for name, worker in lane.workers.items()}
    )


def _still_running(workers: dict[str, Worker], waiter: Span, until_ns: int) -> Iterator[tuple[Span, int]]:
    """Execs on the pool's other workers that began before the wait ended, and have not ended themselves."""
    for executor, worker in workers.items():
        holder = worker.holder
        if (
            holder
            and holder.executor == executor != waiter.executor
            and (started_ns := holder.started_ns or until_ns) < until_ns
        ):
            yield holder, started_ns
