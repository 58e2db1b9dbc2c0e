"""The figures and the causes of each sort of unit: a request, a step, or an outermost group."""

from dataclasses import dataclass, field, replace

import numpy as np

from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.groups import group_name, value_order
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.steps import LoopFigures, after_first, summarise_loop
from gputrace.analysis.table.selection import Selection, split_groups
from gputrace.analysis.table.table import GROUP, KINDS, REQUEST, RESULTS, STEP, Ints, Label, Table
from gputrace.analysis.tail import slowest_percent
from gputrace.schema.causes import START_UP
from gputrace.schema.record import AttributeValue


@dataclass(frozen=True, slots=True)
class UnitTail:
    causes: tuple[Share, ...]
    complete: bool  # sampling left out none of these units, nor what they waited behind
    rows: Ints = field(repr=False, compare=False)  # slowest first
    early: Ints = field(repr=False, compare=False)  # left out of it, as they came before the server was up


@dataclass(frozen=True, slots=True)
class UnitRow:
    """A row of the report: the units of one kind and label."""

    kind: str
    label: Label
    by_value: AttributeValue | None
    name: str  # for sentences
    count: int
    failed: int
    total: Figures | None  # None if every one has weight 0
    causes: tuple[Share, ...]
    tail: UnitTail
    rows: Ints = field(repr=False, compare=False)
    loop: LoopFigures | None = None  # of steps


def _early(table: Table, rows: Ints) -> Ints:
    """The requests that mostly waited for the server to start, if they are too few to move the p99."""
    stored = table.stored
    if START_UP not in stored.causes:
        return rows[:0]
    at = np.flatnonzero(stored.cause == stored.causes.index(START_UP))
    at = at[2 * stored.time_ns[at] > table.total_ns[stored.rows[at]]]
    early = rows[np.isin(rows, stored.rows[at])]
    return early if 100 * len(early) <= len(rows) else rows[:0]


def summarise_units(causes: Causes, selection: Selection) -> tuple[UnitRow, ...]:
    """The selected requests, steps and groups, each in the order of their names."""
    table, members, units = causes.table, causes.members, []
    for kind in (REQUEST, STEP, GROUP):
        selected = selection.rows(table, kind)
        parts = split_groups(table, selected[members.is_unit[selected]], members.by_value)
        for label, value, rows in sorted(parts, key=lambda part: (part[0].order, value_order(part[1]))):
            early = _early(table, rows)
            served = rows[~np.isin(rows, early)] if len(early) else after_first(table, rows)
            slowest, tail_weights, complete = slowest_percent(table, served, members.weight)
            if not len(slowest):  # it was recorded only for a task that blocked others
                continue
            weights, tail = members.weight[rows], causes.shares(slowest, tail_weights, complete)
            unit = UnitRow(
                kind=KINDS[kind],
                label=label,
                by_value=value,
                name=group_name(label, table.by, value),
                count=round(float(weights.sum())),
                failed=round(float(weights[table.result[rows] == RESULTS.index("failed")].sum())),
                total=figures(table.total_ns[rows], weights),
                causes=causes.shares(rows, weights, not table.estimated) if np.any(weights) else tail,
                tail=UnitTail(tail, complete, slowest, early),
                rows=rows,
            )
            if kind == STEP and np.any(weights):
                loop = summarise_loop(causes, rows, selection)
                unit = replace(unit, loop=loop, causes=loop.causes)
            units.append(unit)
    return tuple(units)
