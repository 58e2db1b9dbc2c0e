"""The figures of a training loop as a whole: its first step, what followed its last, and its time on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.groups import Group
from gputrace.analysis.intervals import overlap_ns
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.table.selection import Selection
from gputrace.analysis.table.table import ABSENT, PART, REMAINDER, STEP, TASK, Ints, Table


@dataclass(frozen=True, slots=True)
class LoopFigures:
    """Where there are several loops, as one for each rank, `first_ns` and `after_last_ns` are their longest."""

    first_ns: int | None  # None if it was not recorded
    after_last_ns: int
    causes: tuple[Share, ...]  # of the whole run
    later_causes: tuple[Share, ...]  # of the run without its first step, in which caches fill and workers start
    repeated_causes: tuple[Share, ...]  # of the later steps alone, without what followed the last
    device_ns: Mapping[str, Figures]  # a step's stream time in forward, backward and optimizer


def after_first(table: Table, rows: Ints) -> Ints:
    """These rows without any loop's first step, unless that leaves none."""
    later = rows[table.step_number[rows] != 1]
    return later if len(later) else rows


def summarise_loop(causes: Causes, steps: Ints, selection: Selection) -> LoopFigures:
    table = causes.table
    rest = selection.rows(table, REMAINDER)
    rest = rest[(table.label[rest] == table.label[steps[0]]) & np.isin(table.process[rest], table.process[steps])]

    def shares(rows: Ints) -> tuple[Share, ...]:
        weights = np.where(table.kind[rows] == STEP, table.weight[rows], 1.0)
        return causes.shares(rows, weights, not table.estimated, by_line=True)

    later = after_first(table, steps)
    firsts = table.total_ns[steps[table.step_number[steps] == 1]]
    return LoopFigures(
        first_ns=int(firsts.max()) if len(firsts) else None,
        after_last_ns=int(table.total_ns[rest].max(initial=0)),
        causes=shares(np.concatenate((steps, rest))),
        later_causes=shares(np.concatenate((later, rest))),
        repeated_causes=shares(later),
        device_ns=_device_times(table, steps),
    )


def _device_times(table: Table, steps: Ints) -> dict[str, Figures]:
    position = np.full(len(table) + 1, ABSENT)
    position[steps] = np.arange(len(steps))
    children = np.flatnonzero(position[table.parent] >= 0)
    if not len(timed := children[table.phase_ns["gpu"][children] >= 0]):
        return {}
    is_part = {
        name: (table.kind == PART) & np.array([label.action == name for label in table.labels])[table.label]
        for name in ("backward", "optimizer", "evaluation")
    }

    def inside(rows: Ints, name: str) -> Ints:
        """For each row, the part of that name in whose exec it began, or ABSENT."""
        parts = children[is_part[name][children]]
        if not len(parts):
            return np.full(len(rows), ABSENT)
        start_ns = table.start_ns - table.start_ns[steps[position[table.parent].clip(0)]]
        keys = position[table.parent] * float(table.total_ns[steps].max() + 1) + start_ns
        parts = parts[np.argsort(keys[parts])]
        found = parts[(np.searchsorted(keys[parts], keys[rows], "right") - 1).clip(0)]
        is_inside = overlap_ns(*table.interval_ns("exec", found), *table.interval_ns("exec", rows)) > 0
        return np.where(is_inside & (table.parent[found] == table.parent[rows]) & (found != rows), found, ABSENT)

    tasks = timed[table.kind[timed] == TASK]
    chosen = {"forward": tasks[inside(tasks, "evaluation") == ABSENT]}
    chosen |= {name: timed[is_part[name][timed]] for name in ("backward", "optimizer")}
    totals = {
        name: np.bincount(position[table.parent[rows]], table.phase_ns["gpu"][rows], len(steps))
        for name, rows in chosen.items()
        if len(rows)
    }
    if "optimizer" in totals:  # a closure runs the other two inside it
        nested = timed[inside(timed, "optimizer") != ABSENT]
        totals["optimizer"] -= np.bincount(position[table.parent[nested]], table.phase_ns["gpu"][nested], len(steps))
    found = {name: figures(ns.clip(0).astype(np.int64), table.weight[steps]) for name, ns in totals.items()}
    return {name: each for name, each in found.items() if each is not None}


def outside_loops(causes: Causes, groups: Sequence[Group], rows: Ints) -> tuple[Sequence[Group], Ints]:
    """The groups and tasks to which what is said of servers, their queues and their first calls may apply."""
    table = causes.table
    if not (table.kind == STEP).any():
        return groups, rows
    in_loop = np.append(table.kind >= STEP, False)
    outside = [group for group in groups if in_loop[causes.members.unit_of(group.rows)].mean() < 0.5]
    return outside, np.concatenate([rows[:0], *[group.rows for group in outside]])
