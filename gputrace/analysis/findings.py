"""The report's findings: problems that the data proves. Each rule stays silent when the recording cannot support it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.groups import Group
from gputrace.analysis.holds import EXECUTORS
from gputrace.analysis.intervals import open_at, run_starts, split_by, union_ns
from gputrace.analysis.table.table import ABSENT, BATCH, REQUEST, TASK, Ints, Table
from gputrace.analysis.wording import duration, percent

_FEWEST = 10  # tasks or execs, before a pattern is more than chance
_SATURATED = 0.9
_BACKLOGGED, _BACKLOG = 0.7, 10  # less busy will do, where tasks queue for this many execs
_IDLE_WITH_WORK = 0.25
_OUTLIER = 5  # times the median
_NOTICEABLE_NS = 1_000_000
_WORTH_WARMING_NS = 20_000_000
_CORRELATED = 0.8
_BLOCKING_NS = 50_000_000  # a shorter exec may only have lost the CPU


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    text: str
    cost_ns: float  # the time that tasks, or a worker or device, lost to it
    rank: int | None = None  # of a straggler
    is_advised: bool = False  # the report's advice is on this


def _saturated(blame: Blame, rows: Ints, period: tuple[int, int]) -> Iterator[Finding]:
    table = blame.table
    rows = rows[table.phase_ns["queue"][rows] > 0]
    for code, at in split_by(blame.queues(rows)):
        if code == ABSENT or len(at) < _FEWEST:
            continue
        place = blame.place(EXECUTORS, code)
        known = (place.start_ns <= period[1]) & (place.existed_ns < place.end_ns)  # as for a wait of the whole period
        existed, start, end = (each[known].clip(*period) for each in (place.existed_ns, place.start_ns, place.end_ns))
        busy = int((end - start).sum()) / max(1, int((end - existed).sum()))
        queued = float(table.phase_ns["queue"][rows[at]].mean())
        # A busy worker is a problem only if tasks wait for it.
        exec_ns = table.spent_ns("exec", rows[at]).mean()
        if (busy >= _SATURATED and queued >= exec_ns / 2) or (busy >= _BACKLOGGED and queued >= _BACKLOG * exec_ns):
            # An engine's loop fills the time between its requests with work of its own, and takes each one in a step.
            is_filled = exec_ns * len(at) < _SATURATED * int((end - start).sum())
            if is_filled and np.median(table.phase_ns["queue"][rows[at]]) < exec_ns:
                continue
            workers = int(open_at(existed, existed, end).max())
            who = f"its {workers:,} workers were" if workers > 1 else "it was"
            text = f"{who} busy {percent(busy)} of the time, and tasks queued {duration(queued)} on average"
            text = f"{place.name} is saturated: {text}. Add workers, or shed load."
            yield Finding("saturated_executor", text, queued * len(at))


def _idle_streams(table: Table, rows: Ints, period: tuple[int, int]) -> Iterator[Finding]:
    reported = np.zeros(len(table), bool)
    reported[rows] = True
    timed = np.flatnonzero((table.phase_ns["gpu"] >= 0) & (table.stream != ABSENT)).astype(np.int32)
    for code, at in split_by(table.stream[timed]):
        own = timed[at]
        waiters = own[reported[own] & (table.phase_ns["queue"][own] > 0)]
        if len(waiters) < _FEWEST:
            continue
        start, end = np.empty((2, len(own) + len(waiters)), np.int64)
        # While a task is in gpu_wait its stream is busy, even if with work that nobody traced.
        start[: len(own)], end[: len(own)] = table.interval_ns("gpu_wait", own)
        end[: len(own)] += table.phase_ns["gpu"][own]
        busy = union_ns(start[: len(own)].copy(), end[: len(own)].copy(), period)
        start[len(own) :], end[len(own) :] = table.interval_ns("queue", waiters)
        share = (union_ns(start, end, period) - busy) / max(1, period[1] - period[0])
        if share >= _IDLE_WITH_WORK:
            yield Finding(
                "idle_stream",
                f"{table.streams[code]} was idle, as far as it is traced, for {percent(share)} of the time while tasks "
                "for it were queued. What holds them back is not this stream's own work.",
                share * (period[1] - period[0]),
            )


def _execs(blame: Blame, group: Group, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """A row for each of the group's execs, how long its work took, and its size."""
    table, exec_of = blame.table, blame.on_executors.exec_of
    rows = group.rows[exec_of[group.rows] != ABSENT]
    rows = rows[np.argsort(exec_of[rows], kind="stable")]
    rows = rows[run_starts(exec_of[rows])]
    return rows, np.maximum(table.phase_ns["exec"][rows], table.phase_ns["gpu"][rows]), sizes[exec_of[rows]]


def _exec_sizes(blame: Blame) -> Ints:
    """The size of each exec: its batch's, or else the sum of its members', or 0 if unknown."""
    table, exec_of = blame.table, blame.on_executors.exec_of
    sizes = np.zeros(len(table), np.int64)
    sized = (table.size > 0) & (exec_of != ABSENT)
    np.add.at(sizes, exec_of[sized & (table.kind == TASK)], table.size[sized & (table.kind == TASK)])
    sizes[exec_of[sized & (table.kind == BATCH)]] = table.size[sized & (table.kind == BATCH)]
    return sizes


def _slow_first_call(table: Table, group: Group, rows: Ints, work: Ints, sizes: Ints) -> Iterator[Finding]:
    starts = table.interval_ns("exec", rows)[0]
    first = int(starts.argmin())
    others = np.delete(work, first)
    usual = float(np.median(others))
    slow = work[first] >= max(_OUTLIER * usual, usual + _WORTH_WARMING_NS, 2 * np.quantile(others, 0.99))
    requests = table.start_ns[table.kind == REQUEST]
    if len(requests) and table.end_ns(rows[[first]])[0] <= requests.min():  # that was the warm-up
        return
    if slow and sizes[first] <= 2 * np.median(sizes):
        text = f"The first call of {group.name} took {duration(int(work[first]))}, against {duration(usual)} later."
        yield Finding("slow_first_call", f"{text} Warm it up before it takes traffic.", float(work[first]) - usual)


def _large_sizes(group: Group, work: Ints, sizes: Ints) -> Iterator[Finding]:
    work, sizes = work[sizes > 0], sizes[sizes > 0]
    if len(work) < _FEWEST:
        return
    usual, usual_size = float(np.median(work)), float(np.median(sizes))
    slow = work >= max(_OUTLIER * usual, usual + _NOTICEABLE_NS)
    if not slow.any() or np.median(sizes[slow]) < 3 * usual_size:
        return
    if np.corrcoef(work, sizes)[0, 1] >= _CORRELATED:
        yield Finding(
            "large_size",
            f"The slow execs of {group.name} are the large ones: {duration(float(np.median(work[slow])))} at size "
            f"{np.median(sizes[slow]):,.0f}, against {duration(usual)} at the usual {usual_size:,.0f}. "
            "Split them, or cap the size.",
            float((work[slow] - usual).sum()),
        )


def _head_of_line(table: Table, group: Group, rows: Ints, work: Ints) -> Iterator[Finding]:
    """Find usual tasks that queued behind a few slow execs of their group, whose tail shows only those execs."""
    usual, (start, end) = float(np.median(work)), table.interval_ns("exec", rows)
    slow = (end - start >= max(2 * _OUTLIER * usual, _BLOCKING_NS)) & table.holds_executor[rows].astype(bool)
    slow &= start > start.min()  # the first call has a finding of its own
    others = group.rows[table.phase_ns["exec"][group.rows] < _OUTLIER * usual]
    if not 0 < slow.sum() <= len(rows) / _FEWEST or not len(others):
        return
    tail = others[np.argsort(-table.total_ns[others])[: -(-len(others) // 100)]]
    behind = behind_in_all = 0.0
    for code, at in split_by(table.executor[rows[slow]]):
        waiters = others[(table.executor[others] == code) & (table.phase_ns["queue"][others] > 0)]
        edges = np.sort(np.concatenate((start[slow][at], end[slow][at])))
        held = np.cumsum(np.diff(edges, prepend=edges[0]) * (np.arange(len(edges)) % 2))  # up to each edge
        enqueued, dequeued = table.interval_ns("queue", waiters)
        held_up = np.interp(dequeued, edges, held) - np.interp(enqueued, edges, held)
        behind += float(held_up[np.isin(waiters, tail)].sum())
        behind_in_all += float(held_up.sum())
    if (share := behind / max(1, int(table.total_ns[tail].sum()))) >= 0.5:
        took = f"{duration(float(np.median(work[slow])))}, against {duration(usual)} as a rule"
        yield Finding(
            "head_of_line",
            f"{group.name} is held up by {slow.sum():,} of its own execs ({took}): the slowest of its other tasks "
            f"spent {percent(share)} of their time queued behind such an exec. Split that work, or give it a worker "
            "of its own.",
            behind_in_all,
        )


def _batches_of_one(blame: Blame, group: Group, execs: int) -> Iterator[Finding]:
    table = blame.table
    rows = group.rows[table.phase_ns["queue"][group.rows] >= 0]
    if (table.batch_size[rows] == 1).sum() < max(_FEWEST, execs / 2):
        return
    missed = 0
    for _, at in split_by(blame.queues(rows)):
        enqueued, dequeued = table.interval_ns("queue", rows[at])
        taken = dequeued[table.batch_size[rows[at]] == 1]
        left = np.searchsorted(np.sort(enqueued), taken) - np.searchsorted(np.sort(dequeued), taken, "right")
        missed += int((left > 0).sum())
    if missed >= max(_FEWEST, execs / 2):
        text = f"{group.name} ran {missed:,} of its {execs:,} batches with one task while more were queued."
        exec_ns = float(table.spent_ns("exec", rows).mean())  # which the tasks that were left waited, each time
        yield Finding("batches_of_one", f"{text} Check the limit on batch size.", missed * exec_ns)


def find_causes(blame: Blame, groups: Sequence[Group], rows: Ints, period: tuple[int, int]) -> tuple[Finding, ...]:
    table = blame.table
    whole = not table.estimated and not table.dropped  # what is missing could be the first call, or fill a gap
    findings: list[Finding] = []
    if not table.estimated:
        # An engine is always busy by design, and takes its tasks together.
        engines = [group.rows for group in groups if group.generation and not table.holds_executor[group.rows].all()]
        findings += _saturated(blame, np.setdiff1d(rows, np.concatenate(engines)) if engines else rows, period)
    if whole and table.streams:
        findings += _idle_streams(table, rows, period)
    exec_sizes = _exec_sizes(blame)
    first_start = np.full(len(table.labels), np.iinfo(np.int64).max)
    np.minimum.at(first_start, table.label[table.kind == TASK], table.start_ns[table.kind == TASK])
    for group in sorted(groups, key=lambda group: -(group.total.sum if group.total else 0)):
        if len(group.rows) < _FEWEST or group.generation:  # whose length is that of its output
            continue
        execs, work, sizes = _execs(blame, group, exec_sizes)
        if len(execs) < _FEWEST:
            continue
        # A filter may have left out the real first call.
        if whole and table.start_ns[group.rows].min() == first_start[table.label[group.rows[0]]]:
            findings += _slow_first_call(table, group, execs, work, sizes)
        findings += _large_sizes(group, work, sizes)
        if not table.estimated:
            findings += _head_of_line(table, group, execs, work)
            findings += _batches_of_one(blame, group, len(execs))
    return tuple(findings)
