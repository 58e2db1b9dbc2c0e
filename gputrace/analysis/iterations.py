"""The figures of each engine's iterations, and the iterations in which one generation took part."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from gputrace.analysis.generations import own_entries
from gputrace.analysis.holds import EXECUTORS
from gputrace.analysis.intervals import earlier_reach, split_by
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.table.table import ITERATION, RESULTS, Floats, Ints, Label, Mask, Table

STEPS_IN_TIME = 40


@dataclass(frozen=True, slots=True)
class IterationRow:
    """The iterations of one label."""

    label: Label
    count: int
    failed: int
    duration: Figures | None  # each from its start, or from the end of the one before it if they overlap
    batch_size: Figures | None  # in tasks
    prefill_share: float | None  # of their time
    # The mean in each of equal parts of the period, by the time that each iteration took; None where none ran.
    batch_size_over_time: tuple[float | None, ...]
    rows: Ints = field(repr=False, compare=False)


def iteration_intervals(table: Table, rows: Ints) -> tuple[Ints, Ints]:
    """When each of these iterations had its executor to itself. The rows are in order of their starts."""
    order = np.argsort(table.executor[rows], kind="stable")
    start, end = table.start_ns[rows], table.end_ns(rows)
    start[order] = earlier_reach(table.executor[rows][order], end[order]).clip(start[order], end[order])
    return start, end


def prefill_of(table: Table, rows: Ints) -> tuple[Ints, Ints]:
    """How many tasks of each iteration were prefilling, and their time. It is -1 where that is not known."""
    prefills = table.generations.prefills
    found = prefills[np.searchsorted(prefills[:, 0], rows)]
    return found[:, 1], found[:, 2]


def _in_order(table: Table, chosen: Mask) -> Ints:
    rows = np.flatnonzero(chosen)
    return rows[np.lexsort((table.span_ids[rows], table.start_ns[rows]))]


def summarise_iterations(table: Table, tasks: Ints, period: tuple[int, int]) -> tuple[IterationRow, ...]:
    """The iterations in the period of the processes in which these tasks iterated, in the order of their labels."""
    if not len(table.generations.prefills):
        return ()
    processes = table.process[own_entries(table.generations.figures, tasks)[:, 0]]
    chosen = (table.kind == ITERATION) & np.isin(table.process, processes)
    rows = _in_order(table, chosen & (table.start_ns <= period[1]) & (table.start_ns + table.total_ns >= period[0]))
    start, end = iteration_intervals(table, rows)
    found = []
    for code, at in split_by(table.label[rows]):
        own, weights, length_ns = rows[at], table.weight[rows[at]], end[at] - start[at]
        prefill_ns = prefill_of(table, own)[1]
        known_ns = float(length_ns @ (weights * (prefill_ns >= 0)))
        row = IterationRow(
            label=table.labels[code],
            count=round(float(weights.sum())),
            failed=round(float(weights[table.result[own] == RESULTS.index("failed")].sum())),
            duration=figures(length_ns, weights),
            batch_size=figures(table.batch_size[own], weights),
            prefill_share=min(1.0, float(prefill_ns.clip(0) @ weights) / known_ns) if known_ns else None,
            batch_size_over_time=_over_time(start[at], end[at], table.batch_size[own].clip(0), weights, period),
            rows=own,
        )
        found.append(row)
    return tuple(sorted(found, key=lambda row: row.label.order))


def _over_time(
    start: Ints, end: Ints, sizes: Ints, weights: Floats, period: tuple[int, int]
) -> tuple[float | None, ...]:
    edges = np.linspace(0, period[1] - period[0], STEPS_IN_TIME + 1)
    start, end, means = start - period[0], end - period[0], []
    for since, until in itertools.pairwise(edges):
        inside = np.flatnonzero((start < until) & (end > since))
        time_ns = (np.minimum(end[inside], until) - np.maximum(start[inside], since)) * weights[inside]
        means.append(round(float(time_ns @ sizes[inside] / time_ns.sum()), 2) if time_ns.any() else None)
    return tuple(means)


def iterations_around(table: Table, row: int) -> tuple[Ints, Mask]:
    """The recorded iterations of a generation's engine during its life, in order, and which of them it was in."""
    since, until = int(table.start_ns[row]), int(table.start_ns[row] + table.total_ns[row])
    chosen = (table.kind == ITERATION) & (table.process == table.process[row])
    rows = _in_order(table, chosen & (table.start_ns < until) & (table.start_ns + table.total_ns > since))
    if (children := table.parent[rows] == row).any():
        return rows[children], children[children]
    periods = own_entries(table.generations.periods, np.array([row]))
    offset_ns = table.start_ns[rows] - since
    engine_of = EXECUTORS.place_of  # as far as their spans show, one engine is one pool, or else one executor
    # Each period begins with one of its own, whose label and engine the rest of that period have too.
    is_own, engines = np.zeros(len(rows), bool), {int(engine_of(table, np.array([row]))[0])}
    only_prefill = prefill_of(table, rows)[0] == table.batch_size[rows]
    for _, first_ns, last_ns, is_prefill in periods.tolist():
        inside = (first_ns <= offset_ns) & (offset_ns <= last_ns)
        if len(first := rows[offset_ns == first_ns]):
            engines.add(engine := int(engine_of(table, first[:1])[0]))
            inside &= (engine_of(table, rows) == engine) & (table.label[rows] == table.label[first[0]])
        is_own |= inside & (is_prefill | ~only_prefill | (offset_ns == first_ns)).astype(bool)
    near = np.isin(engine_of(table, rows), list(engines))
    return rows[near], is_own[near]
