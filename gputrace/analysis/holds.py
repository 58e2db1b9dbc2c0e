"""The holds in a recording: what kept each executor and each stream from other work, and when."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gputrace.analysis.intervals import NEVER, earlier_reach, outer_first, run_starts, split_by
from gputrace.analysis.table.short_names import short_names
from gputrace.analysis.table.table import (
    ABSENT,
    BATCH,
    GROUP,
    ITERATION,
    MOST_ANCESTORS,
    RESULTS,
    Floats,
    Ints,
    Mask,
    Table,
)


@dataclass(frozen=True, eq=False, repr=False)
class Holds:
    """Holds as columns, sorted by resource. A batch with no labels appears once for each label of its members."""

    resource: Ints  # the code of an executor or a stream
    start_ns: Ints
    end_ns: Ints
    cause: Ints  # the row whose label is blamed
    part: Floats  # how much of its hold this entry stands for
    exec_of: Ints  # for every row of the table: a number shared by the rows of one exec, nested or not


class HoldSource(NamedTuple):
    """One kind of resource that tasks wait for."""

    phase: str  # in which they wait
    holds: Callable[[Table], Holds]
    places: Callable[[Table], Sequence[tuple[str, Sequence[int]]]]  # where they wait: a name, and its resources
    place_of: Callable[[Table, Ints], Ints]  # for some rows, an index into the places


def _sorted_execs(table: Table, phase: str, lanes: Ints) -> tuple[Ints, Ints]:
    """The rows that have a phase, by lane and start with an outer exec first, and their `Holds.exec_of`."""
    rows = np.flatnonzero((table.phase_ns[phase] >= 0) & (table.kind < GROUP)).astype(np.int32)
    rows = rows[outer_first(lanes[rows], table.interval_ns(phase, rows)[0], table.phase_ns[phase][rows])]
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


def _thread_free_ns(table: Table, rows: Ints, exec_of: Ints) -> Ints:
    """For each row, the latest end among the execs that began earlier on its thread."""
    threads = table.executor[rows].astype(np.int64) << 32 | (table.thread[rows] + 1)
    order = np.argsort(threads, kind="stable")
    threads, end = threads[order], table.interval_ns("exec", rows[order])[1]
    firsts = run_starts(threads, exec_of[rows[order]])
    free = np.empty(len(rows), np.int64)
    free[order] = earlier_reach(threads[firsts], end[firsts])[np.cumsum(firsts) - 1]
    return free


def _inside_ancestor(table: Table, rows: Ints, exec_of: Ints) -> Ints:
    """Those of `rows` whose exec lies in that of an ancestor on their executor."""
    found = [rows[:0]]
    ancestors = table.parent[rows]
    for _ in range(MOST_ANCESTORS):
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
    """When each interval begins to hold its stream: where two overlap, the one that began first holds it."""
    firsts = run_starts(execs)
    reach: Ints = earlier_reach(lanes[firsts], end[firsts])[np.cumsum(firsts) - 1]
    return reach.clip(start, end, out=reach)


def _are_kernels(table: Table, rows: Ints) -> Mask:
    """Whether each exec is itself the work on a stream, rather than the call that submits it."""
    same: Mask = table.phase_ns["gpu"][rows] == table.phase_ns["exec"][rows]
    return same & (table.phase_ns["gpu_wait"][rows] < 0)


def _executor_holds(table: Table) -> Holds:
    """A hold for each outermost exec. It begins at the dequeue, or once the exec before it on its thread has ended."""
    rows, exec_of = _sorted_execs(table, "exec", table.executor)
    rows = rows[table.holds_executor[rows] & (table.executor[rows] != ABSENT) & (table.phase_ns["exec"][rows] > 0)]
    threaded = table.thread[rows] != ABSENT
    # With no thread ids an executor is one thread, except in an import, which may give many workers one name.
    serial = threaded | (table.result[rows] != RESULTS.index("unknown"))
    free = np.full(len(rows), NEVER)
    free[serial] = _thread_free_ns(table, rows[serial], exec_of)
    start, end = table.interval_ns("exec", rows)
    nested, prepare = np.zeros(len(table), bool), np.zeros(len(table), np.int64)  # by exec
    nested[exec_of[rows[free >= end]]] = True
    np.maximum.at(prepare, exec_of[rows], start - np.maximum(start - table.spent_ns("prepare", rows), free))
    overlapping = (table.kind[rows] == ITERATION) & (free > start)  # each holds its thread from the end of the last
    prepare[exec_of[rows[overlapping]]] = (start - free)[overlapping]
    del free, start, end, overlapping
    if not threaded.all():
        nested[exec_of[_inside_ancestor(table, rows[~nested[exec_of[rows]]], exec_of)]] = True
    rows = rows[~nested[exec_of[rows]]]
    named, part = _naming_rows(table, rows, exec_of)
    rows = rows[named]
    lanes, (began, end) = table.executor[rows], table.interval_ns("exec", rows)
    start = began - prepare[exec_of[rows]]
    # A kernel's executor is its stream, which an overlap of rounded times must not turn into two workers.
    if table.streams and (kernels := _are_kernels(table, rows)).any():
        start = np.where(kernels, _held_from(lanes, exec_of[rows], began, end), start)
    return Holds(lanes, start, end, rows, part, exec_of)


def pool_executors(table: Table) -> dict[int, list[int]]:
    """The executors that ran the tasks of each pool."""
    pooled = (table.pool != ABSENT) & (table.executor != ABSENT)
    pairs = np.unique(table.pool[pooled].astype(np.int64) << 32 | table.executor[pooled])
    return {pool: (pairs[at] & 0xFFFFFFFF).tolist() for pool, at in split_by(pairs >> 32)}


def _executors_and_pools(table: Table) -> list[tuple[str, list[int]]]:
    members = pool_executors(table)
    short = short_names([*table.pools, *(executor.name for executor in table.executors)])
    pools = [(short[name], members.get(pool, [])) for pool, name in enumerate(table.pools)]
    return [(short[executor.name], [code]) for code, executor in enumerate(table.executors)] + pools


def _stream_holds(table: Table) -> Holds:
    rows, exec_of = _sorted_execs(table, "gpu", table.stream)
    start, end = table.interval_ns("gpu", rows)
    start = _held_from(table.stream[rows], exec_of[rows], start, end)
    holding = (table.stream[rows] != ABSENT) & (end > start)
    rows, start, end = rows[holding], start[holding], end[holding]
    named, part = _naming_rows(table, rows, exec_of)
    return Holds(table.stream[rows[named]], start[named], end[named], rows[named], part, exec_of)


EXECUTORS = HoldSource(
    "queue",
    _executor_holds,
    _executors_and_pools,
    lambda table, rows: np.where(table.pool[rows] < 0, table.executor[rows], table.pool[rows] + len(table.executors)),
)
STREAMS = HoldSource(
    "gpu_wait",
    _stream_holds,
    lambda table: [(str(stream), [code]) for code, stream in enumerate(table.streams)],
    lambda table, rows: table.stream[rows],
)
SOURCES = (EXECUTORS, STREAMS)
