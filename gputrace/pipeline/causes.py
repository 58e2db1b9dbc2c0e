"""Work out the causes of each slow unit and task, for its record and for the metrics."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from gputrace.core import pauses
from gputrace.core.sites import Label
from gputrace.core.span import SCOPES, Span
from gputrace.core.units import ThreadCall, Unit
from gputrace.pipeline.blame import Window
from gputrace.pipeline.claims import Claim, Rank, overlap_ns, settle
from gputrace.pipeline.evidence import Evidence
from gputrace.probes.snapshot import SLEEPING, WAITING
from gputrace.schema import causes
from gputrace.schema.causes import UNKNOWN, Cause, task_name
from gputrace.schema.record import Record

if TYPE_CHECKING:
    from gputrace.pipeline.generations import GenerationSummary
    from gputrace.probes.watchdog import Watchdog

SLOW_NS = 20_000_000

_RECENT = 4096
_CPU_SHARE, _MOST_CREDIT_NS = 0.1, 200_000_000  # beyond this budget, the report derives causes from the tasks alone
_SHORTEST_WAIT_NS, _HANDOVER_NS = 1_000_000, 2_000_000
_REPLY_NS = 10_000_000
_LATE_DELIVERY_NS = 100_000_000

Shares = Iterator[tuple[Cause, float]]


class CauseFinder:
    """Keeps the recent execs and units that a wait may be charged to. Only the writer uses it."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.watchdog: Watchdog | None = None
        self.slow_ns = SLOW_NS
        self.on_explained: Callable[[Record], None] = lambda _: None
        self._recent: deque[Span] = deque(maxlen=_RECENT)
        self._running: Sequence[Span] = ()
        self._credit_ns, self._credited_ns = float(_MOST_CREDIT_NS), time.monotonic_ns()

    def watch_with(self, watchdog: Watchdog | None) -> None:
        self.watchdog, self.slow_ns = watchdog, min(watchdog.stall_ns, SLOW_NS) if watchdog else SLOW_NS

    def add(self, spans: Sequence[Span], running: Sequence[Span]) -> None:
        self._recent.extend(spans)
        self._running = running

    def finish(self, spans: Sequence[Span]) -> None:
        """Drop what the units of these processed scopes hold. Each forms a cycle with its tasks."""
        for span in spans:
            if (unit := span.unit) is not None:
                for task in unit.tasks:
                    if task.generation is not None and task.generation.summary is not None:
                        task.generation.summary.stalls.clear()
                unit.tasks, unit.thread_calls, unit.sightings, unit.moves = [], [], [], []

    def explain(self, span: Span, record: Record, offset_ns: int) -> None:
        """Give a slow span's record its causes. `offset_ns` is from the monotonic clock to the record's."""
        period = record.start_ns - offset_ns, record.end_ns - offset_ns
        times: dict[Cause, int] | None
        if times := span.times_ns:
            record.causes = causes.to_text(times)
        elif span.kind == "task" and (summary := span.generation and span.generation.summary) and summary.iterations:
            times = _times_of_generation(record, summary)
            record.causes = causes.to_text(times)
        elif span.kind == "task":
            is_paused = any(pause.start_ns < period[1] for pause in pauses.since(period[0]))
            times = self._divide(period, None, [span]) if is_paused else None
            if times and any(cause.kind in ("gc", "compile") for cause in times):
                record.causes = causes.to_text(times)
            else:
                times = times_of_task(record)
        elif span.kind in SCOPES and span.unit is not None and (times := self._divide(period, span.unit, None)):
            record.causes = causes.to_text(times)
        else:
            return
        by_name: dict[tuple[str, str | None], int] = {}
        for cause, time_ns in times.items():
            by_name[cause[:2]] = by_name.get(cause[:2], 0) + time_ns
        record.cause_kind, record.cause_name = largest = max(by_name, key=by_name.__getitem__)
        record.cause_ns = by_name[largest]
        record.cause_where = max((cause for cause in times if cause[:2] == largest), key=times.__getitem__).where
        self.on_explained(record)

    def _divide(self, period: tuple[int, int], unit: Unit | None, tasks: list[Span] | None) -> dict[Cause, int] | None:
        now_ns, cpu_ns = time.monotonic_ns(), time.thread_time_ns()
        self._credit_ns = min(self._credit_ns + _CPU_SHARE * (now_ns - self._credited_ns), _MOST_CREDIT_NS)
        self._credited_ns = now_ns
        if self._credit_ns <= 0:
            return None
        own = tasks if unit is None else [task for task in unit.tasks if task.kind == "task"]
        evidence = Evidence(period, unit, own or (), self._execs(*period), self.watchdog)
        times: Counter[Cause] = Counter()
        for claim in settle(evidence.claims(), *period):
            left_ns = claim.end_ns - claim.start_ns
            for cause, time_ns in self._shares(claim, evidence):
                times[cause] += (taken_ns := min(round(time_ns), left_ns))
                left_ns -= taken_ns
            times[UNKNOWN] += left_ns
        self._credit_ns -= time.thread_time_ns() - cpu_ns
        return +times

    def _ended_since(self, start_ns: int) -> Iterator[Span]:
        since_ns = start_ns - _LATE_DELIVERY_NS
        return takewhile(
            lambda span: (span.ended_ns or span.completed_ns or start_ns) > since_ns, reversed(self._recent)
        )

    def _execs(self, start_ns: int, end_ns: int) -> list[Span]:
        """The execs that held a thread in the period."""
        return [
            span
            for span in dict.fromkeys([*self._ended_since(start_ns), *self._running])
            if span.holds_executor and (span.started_ns or end_ns) < end_ns and (span.completed_ns or end_ns) > start_ns
        ]

    def _shares(self, claim: Claim, evidence: Evidence) -> Shares:
        """Divide a settled period among its blockers. What this leaves out is unknown."""
        start_ns, end_ns, _, cause, waiter = claim
        if isinstance(waiter, Span) and (divided := _in_generation(claim, evidence)) is not None:
            yield from divided
        elif isinstance(waiter, Span):
            yield from self._behind_tasks(claim, evidence)
        elif isinstance(waiter, ThreadCall):
            yield from _behind_thread_calls(claim, evidence)
        elif isinstance(waiter, Unit):
            yield from self._behind_requests(claim, evidence)
        elif cause.kind == WAITING:
            yield from _behind_a_batcher(claim, evidence)
        elif claim.rank == Rank.ON_THREAD:
            yield cause._replace(where=evidence.own_place(start_ns, end_ns)), end_ns - start_ns
        elif cause.kind == "work":
            where = evidence.own_place(start_ns, end_ns) or evidence.place_of(cause.name)
            yield cause._replace(where=where), end_ns - start_ns
        else:
            yield cause, end_ns - start_ns

    def _behind_tasks(self, claim: Claim, evidence: Evidence) -> Shares:
        start_ns, end_ns, _, cause, task = claim
        waiting_at = evidence.own_place(start_ns, end_ns)
        left_ns: float = end_ns - start_ns
        if not (was_taken := cause.kind == "work"):
            blocked = self.window.blocked_ns(task, start_ns, end_ns)
        else:  # its consumer had taken it, and may have run others first
            blocked = _held_by(evidence.execs, task.worker, start_ns, end_ns)
        for label, blocked_ns in blocked.items():
            name = _inner_name(evidence.execs, label, start_ns, end_ns)
            yield Cause("queue", name, evidence.place_of(name) or waiting_at), blocked_ns
            left_ns -= blocked_ns
        if end_ns > (task.started_ns or 0):  # its stream may have waited for an event on another
            yield from _own_device_work(evidence, start_ns, end_ns) if task.device is not None else ()
            return
        if left_ns < _HANDOVER_NS:
            return
        name, untraced = task_name(*task.site.label), evidence.between_tasks(task.worker, start_ns, end_ns)
        for doing, time_ns in (untraced or {}).items():
            if doing.kind != SLEEPING or (task.batch_size or 0) < 2:  # a batcher may sleep to let the batch fill
                yield (cause._replace(where=doing.where) if was_taken else doing._replace(kind="queue")), time_ns
                left_ns -= time_ns
        if task.batch_size is not None or (task.queue_inferred and (untraced is not None or not was_taken)):
            yield Cause("batching", name, waiting_at, inferred=True), max(left_ns, 0)  # its worker was free
        elif was_taken:
            yield cause, max(left_ns, 0)

    def _behind_requests(self, claim: Claim, evidence: Evidence) -> Shares:
        """Divide a request's wait for a server's thread among the requests that had the threads."""
        start_ns, end_ns = claim[:2]
        times: Counter[str | None] = Counter()
        for span in self._ended_since(start_ns):
            if span.kind == "request" and (unit := span.unit) is not None:
                times[unit.action] += overlap_ns(unit.begun_ns, unit.ended_ns or end_ns, start_ns, end_ns)
        execs = [span for span in evidence.execs if span.outermost and span.unit is not None]
        for span in execs:
            time_ns = overlap_ns(span.started_ns or 0, span.completed_ns or end_ns, start_ns, end_ns)
            if span.unit is not None and span.unit.action in times:
                times[span.unit.action] -= time_ns
            times[task_name(*span.site.label)] += time_ns
        scale = min(1, (end_ns - start_ns) / max((+times).total(), 1))
        for name, time_ns in (+times).items():
            yield Cause("queue", name, evidence.place_of(name)), scale * time_ns


def times_of_task(task: Record) -> dict[Cause, int]:
    """Divide a task's time by its phases alone."""
    waited_ns = min((task.queue_ns or 0) + (task.gpu_wait_ns or 0), task.total_ns)
    blocked_ns = min(task.blocker_ns or 0, waited_ns)
    return {
        Cause("queue", task_name(task.blocker_model, task.blocker_action)): blocked_ns,
        Cause("work", task_name(task.model, task.action)): task.total_ns - waited_ns,
        UNKNOWN: waited_ns - blocked_ns,
    }


def _times_of_generation(record: Record, summary: GenerationSummary) -> dict[Cause, int]:
    """Its engine explains all its time, but for the wait of a task that has an exec of its own."""
    times = {cause: time_ns for cause, time_ns in summary.wait_times.items() if time_ns > 0}
    for cause, time_ns in summary.run_times.items():
        times[cause] = times.get(cause, 0) + time_ns
    if (left_ns := record.total_ns - sum(times.values())) > 0:
        blocked_ns, blocker = (
            min(record.blocker_ns or 0, left_ns),
            task_name(record.blocker_model, record.blocker_action),
        )
        for cause, time_ns in ((Cause("queue", blocker), blocked_ns), (UNKNOWN, left_ns - blocked_ns)):
            times[cause] = times.get(cause, 0) + time_ns
    return {cause: time_ns for cause, time_ns in times.items() if time_ns > 0}


def _in_generation(claim: Claim, evidence: Evidence) -> list[tuple[Cause, float]] | None:
    """Divide a period of a generation's wait, or of the rest, as its engine divided the whole of that."""
    start_ns, end_ns, _, cause, task = claim
    if (summary := task.generation and task.generation.summary) is None:
        return None
    times = summary.run_times if start_ns >= (task.started_ns or end_ns) else summary.wait_times
    times = {each: time_ns for each, time_ns in times.items() if each.kind not in ("gc", "compile")}  # claimed already
    place = evidence.place_of(cause.name)
    scale = (end_ns - start_ns) / max(sum(times.values()), 1)
    return [(each._replace(where=place) if each == cause else each, scale * ns) for each, ns in times.items()] or None


def times_by_kind(span: Span, record: Record) -> Counter[str]:
    """Return a unit's time by kind. One that was not explained has only its tasks' work."""
    times: Counter[str] = Counter()
    if record.causes:
        for cause, time_ns in causes.from_text(record.causes).items():
            times[cause.kind] += time_ns
    elif span.unit is not None:
        work_ns = sum([(t.completed_ns or 0) - t.started_ns for t in span.unit.tasks if t.outermost and t.completed_ns])
        times["work"] = min(work_ns, record.total_ns)
        times["unknown"] = record.total_ns - times["work"]
    return times


def _own_device_work(evidence: Evidence, start_ns: int, end_ns: int) -> Shares:
    for task in evidence.tasks:
        if task.device is not None and (
            ran_ns := overlap_ns(task.device.start_ns, task.device.end_ns, start_ns, end_ns)
        ):
            yield Cause("work", name := task_name(*task.site.label), evidence.place_of(name)), ran_ns


def _held_by(execs: list[Span], worker: object, start_ns: int, end_ns: int) -> dict[Label, float]:
    held: dict[Label, float] = {}
    for span in execs:
        if span.worker is worker and span.outermost:
            time_ns = overlap_ns(span.started_ns or 0, span.completed_ns or end_ns, start_ns, end_ns)
            held[span.site.label] = held.get(span.site.label, 0) + time_ns
    return held


def _inner_name(execs: list[Span], label: Label, start_ns: int, end_ns: int) -> str | None:
    """Name a blocker. A pool's task is named for the model inside it, where that took most of the wait."""
    workers = {span.worker for span in execs if span.automatic and span.site.label == label}
    inner: Counter[str | None] = Counter()
    for span in execs if workers else ():
        if span.worker in workers and not span.outermost and span.outer and span.outer.site.label == label:
            time_ns = overlap_ns(span.started_ns or 0, span.completed_ns or end_ns, start_ns, end_ns)
            inner[task_name(*span.site.label)] += time_ns
    name, time_ns = inner.most_common(1)[0] if inner else (None, 0)
    return name if 2 * time_ns > end_ns - start_ns else task_name(*label)


def _behind_thread_calls(claim: Claim, evidence: Evidence) -> Shares:
    """Name what filled a limiter. Where nothing did, the wait was for a thread to start, and is unknown."""
    start_ns, end_ns, _, _, waiter = claim
    if end_ns - start_ns < _SHORTEST_WAIT_NS:
        return
    times: Counter[str | None] = Counter()
    for call in evidence.calls_ahead_of(waiter):
        if call.started_ns:
            since_ns, until_ns = max(call.started_ns, start_ns), min(call.ended_ns or end_ns, end_ns)
            if since_ns < until_ns and call.ended_ns and call.ended_ns <= (waiter.started_ns or end_ns):
                held = _held_by(evidence.execs, call.worker, since_ns, until_ns)
                for label, time_ns in held.items():
                    times[task_name(*label)] += round(time_ns)
                times[call.function] += until_ns - since_ns - round(sum(held.values()))
    scale = min(1, (end_ns - start_ns) / max(times.total(), 1))
    for name, time_ns in times.items():
        yield Cause("lock", name, evidence.place_of(name) or evidence.own_place(start_ns, end_ns)), scale * time_ns


def _behind_a_batcher(claim: Claim, evidence: Evidence) -> Shares:
    """Infer what a bare future was for: a task of nobody's that ended just before the reply."""
    start_ns, end_ns, _, cause, _ = claim
    answers = [
        span
        for span in evidence.execs
        if span.outermost and (span.unit is None or span.unit.ended_ns) and span.unit is not evidence.unit
        if end_ns - _REPLY_NS <= (span.completed_ns or 0) <= end_ns and (span.started_ns or 0) >= evidence.start_ns
    ]
    if answers and not evidence.tasks and not (evidence.unit and evidence.unit.is_elsewhere):
        answer = max(answers, key=lambda span: span.completed_ns or 0)
        name, started_ns = task_name(*answer.site.label), max(answer.started_ns or 0, start_ns)
        yield (
            Cause("work", name, evidence.place_of(name), inferred=True),
            max((answer.completed_ns or 0) - started_ns, 0),
        )
        blocked = _held_by(evidence.execs, answer.worker, start_ns, started_ns)
        for label, time_ns in blocked.items():
            yield Cause("queue", other := task_name(*label), evidence.place_of(other), inferred=True), time_ns
        yield Cause("batching", name, cause.where, inferred=True), started_ns - start_ns - sum(blocked.values())
    else:
        yield Cause("unknown", None, cause.where), end_ns - start_ns
