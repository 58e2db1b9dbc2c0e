"""Which exec held each executor and each stream, and when."""

from dataclasses import dataclass

import numpy as np

from gputrace.analysis.intervals import earlier_reach, peak_overlap, run_starts
from gputrace.analysis.table.table import ABSENT, BATCH, GROUP, RESULTS, Floats, Ints, Mask, Table

_DEEPEST_ANCESTOR = 64  # also ends a cycle of parents in a corrupt file


@dataclass(frozen=True, eq=False, repr=False)
class Holders:
    """The outermost execs, sorted by lane (an executor or a stream) and start.

    A batch appears once, or once for each label of its members if it has no labels of its own.
    """

    row: Ints
    lane: Ints
    start_ns: Ints
    end_ns: Ints
    part: Floats  # how much of its exec this entry stands for
    exec_of: Ints  # for every row of the table: a number shared by the rows of one exec, nested or not

    def in_lane(self, lane: int) -> slice:
        return slice(*np.searchsorted(self.lane, np.array([lane, lane + 1], self.lane.dtype)).tolist())


def _sorted_execs(table: Table, phase: str, lanes: Ints) -> tuple[Ints, Ints]:
    """Rows by lane and start, an outer one before those in it, and `Holders.exec_of`."""
    rows = np.flatnonzero((table.phase_ns[phase] >= 0) & (table.kind != GROUP)).astype(np.int32)
    rows = rows[np.lexsort((-table.phase_ns[phase][rows], table.interval_ns(phase, rows)[0], lanes[rows]))]
    start, end = table.interval_ns(phase, rows)
    alone = (lanes[rows] == ABSENT) & (table.batch_size[rows] <= 1)
    exec_of = np.full(len(table), ABSENT, np.int32)
    exec_of[rows] = np.cumsum(run_starts(lanes[rows], start, end) | alone, dtype=np.int32) - 1
    return rows, exec_of


def _naming_rows(table: Table, rows: Ints, exec_of: Ints) -> tuple[Ints, Floats]:
    """The positions in `rows` that give each exec its name, and the part of it that each stands for."""
    execs = exec_of[rows]
    if run_starts(execs).all():
        return np.arange(len(rows), dtype=np.int32), np.broadcast_to(1.0, len(rows))
    labelled = np.array([any(label) for label in table.labels])[table.label[rows]]
    parents = table.parent[rows]
    # Lowest first: a labelled batch, a member, a batch with no labels, and a call that exactly fills its parent.
    rank = np.where(table.kind[rows] == BATCH, np.where(labelled, np.int8(0), np.int8(2)), np.int8(1))
    rank[(parents >= 0) & (exec_of[parents] == execs) & (table.kind[rows] != BATCH)] = 3
    best = np.full(int(execs.max()) + 1, 3, np.int8)
    np.minimum.at(best, execs, rank)
    chosen = np.flatnonzero(rank == best[execs]).astype(np.int32)
    if run_starts(execs[chosen]).all():
        return chosen, np.broadcast_to(1.0, len(chosen))
    chosen = chosen[np.lexsort((table.label[rows[chosen]], execs[chosen]))]
    firsts = np.flatnonzero(run_starts(execs[chosen], table.label[rows[chosen]]))
    members = np.bincount(execs[chosen])
    return chosen[firsts], np.diff(firsts, append=len(chosen)) / members[execs[chosen[firsts]]]


def _inside_same_thread(table: Table, rows: Ints, exec_of: Ints) -> Mask:
    threads = table.executor[rows].astype(np.int64) << 32 | (table.thread[rows] + 1)
    order = np.argsort(threads, kind="stable")
    threads, end = threads[order], table.interval_ns("exec", rows[order])[1]
    firsts = run_starts(threads, exec_of[rows[order]])
    nested = np.empty(len(rows), bool)
    nested[order] = (earlier_reach(threads[firsts], end[firsts]) >= end[firsts])[np.cumsum(firsts) - 1]
    return nested


def _inside_ancestor(table: Table, rows: Ints, exec_of: Ints) -> Ints:
    """Those of `rows` whose exec lies in that of an ancestor on their executor."""
    found = [rows[:0]]
    ancestors = table.parent[rows]
    for _ in range(_DEEPEST_ANCESTOR):
        rows, ancestors = rows[ancestors >= 0], ancestors[ancestors >= 0]
        if not len(rows):
            break
        (start, end), (outer_start, outer_end) = table.interval_ns("exec", rows), table.interval_ns("exec", ancestors)
        inside = (outer_start <= start) & (end <= outer_end) & (table.executor[rows] == table.executor[ancestors])
        inside &= table.holds_executor[ancestors] & (exec_of[ancestors] >= 0) & (exec_of[ancestors] != exec_of[rows])
        inside &= (table.thread[rows] == ABSENT) | (table.thread[ancestors] == ABSENT)
        found.append(rows[inside])
        rows, ancestors = rows[~inside], table.parent[ancestors[~inside]]
    return np.concatenate(found)


def _held_from(lanes: Ints, execs: Ints, start: Ints, end: Ints) -> Ints:
    """A stream runs one thing at a time, so where intervals overlap, the one that began first holds it."""
    firsts = run_starts(execs)
    reach: Ints = earlier_reach(lanes[firsts], end[firsts])[np.cumsum(firsts) - 1]
    return reach.clip(start, end, out=reach)


def _are_kernels(table: Table, rows: Ints) -> Mask:
    """Whether each exec is itself the work on a stream, rather than the call that submits it."""
    same: Mask = table.phase_ns["gpu"][rows] == table.phase_ns["exec"][rows]
    return same & (table.phase_ns["gpu_wait"][rows] < 0)


def executor_holders(table: Table) -> Holders:
    rows, exec_of = _sorted_execs(table, "exec", table.executor)
    rows = rows[table.holds_executor[rows] & (table.executor[rows] != ABSENT) & (table.phase_ns["exec"][rows] > 0)]
    nested = np.zeros(len(table), bool)  # by exec
    threaded = table.thread[rows] != ABSENT
    # With no thread ids an executor is one thread, except in an import, which may give many workers one name.
    serial = rows[threaded | (table.result[rows] != RESULTS.index("unknown"))]
    nested[exec_of[serial[_inside_same_thread(table, serial, exec_of)]]] = True
    del serial
    if not threaded.all():
        nested[exec_of[_inside_ancestor(table, rows[~nested[exec_of[rows]]], exec_of)]] = True
    rows = rows[~nested[exec_of[rows]]]
    named, part = _naming_rows(table, rows, exec_of)
    rows = rows[named]
    lanes, (start, end) = table.executor[rows], table.interval_ns("exec", rows)
    # A kernel's executor is its stream, which an overlap of rounded times must not turn into two workers.
    if table.streams and (kernels := _are_kernels(table, rows)).any():
        start = np.where(kernels, _held_from(lanes, exec_of[rows], start, end), start)
    return Holders(rows, lanes, start, end, part, exec_of)


def stream_holders(table: Table) -> Holders:
    rows, exec_of = _sorted_execs(table, "gpu", table.stream)
    start, end = table.interval_ns("gpu", rows)
    start = _held_from(table.stream[rows], exec_of[rows], start, end)
    holding = (table.stream[rows] != ABSENT) & (end > start)
    rows, start, end = rows[holding], start[holding], end[holding]
    named, part = _naming_rows(table, rows, exec_of)
    return Holders(rows[named], table.stream[rows[named]], start[named], end[named], part, exec_of)


def count_workers(holders: Holders, lanes: int) -> Ints:
    """For each executor, the most execs that it ran side by side; at least 1."""
    firsts = run_starts(holders.exec_of[holders.row]) & (holders.end_ns > holders.start_ns)
    lane, start, end = holders.lane[firsts], holders.start_ns[firsts], holders.end_ns[firsts]
    workers = np.ones(lanes, np.int64)
    for parallel in np.unique(lane[earlier_reach(lane, end) > start]):
        own = slice(np.searchsorted(lane, parallel), np.searchsorted(lane, parallel, "right"))
        workers[parallel] = peak_overlap(start[own], end[own])
    return workers
