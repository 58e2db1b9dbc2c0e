"""The course of one generation: what its engine's recorded iterations did for it, and for others, during its life."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gputrace.analysis.generations import own_entries
from gputrace.analysis.intervals import ranges, run_starts, split_by
from gputrace.analysis.iterations import iteration_intervals, iterations_around, prefill_of
from gputrace.analysis.table.table import ABSENT, Ints, Label, Mask, Table

Role = Literal["prefill", "shared_prefill", "decode", "stall", "other_prefill", "sat_out"]
WAITING: tuple[Role, ...] = ("stall", "other_prefill", "sat_out")

_MOST_LABELS = 3  # in one role
_STALL = 3  # times its usual iteration, at which one request's prefill is told apart from the others'
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True, slots=True)
class Stretch:
    """The iterations of one label, or their parts, that had one role in a generation's life."""

    role: Role
    label: Label
    time_ns: int
    rows: Ints = field(repr=False, compare=False)
    intervals_ns: tuple[Ints, Ints] = field(repr=False, compare=False)


class Prompt(NamedTuple):
    """The generation whose prefill another one waited for longest."""

    label: Label
    size: int | None
    trace_id: str


@dataclass(frozen=True, slots=True)
class Course:
    stretches: tuple[Stretch, ...]
    stalled_by: Prompt | None  # whose the stretches with the role `stall` are
    # From the first to the last start of each run of its iterations. Its own span has these, so sampling spares them.
    periods_ns: tuple[Ints, Ints] = field(repr=False, compare=False)
    own: Ints = field(repr=False, compare=False)  # the rows of its iterations that were recorded


class _Iterations(NamedTuple):
    """Iterations in order, each from the end of the one before it if they overlap."""

    rows: Ints
    start: Ints
    end: Ints
    prefill_tasks: Ints
    only_prefill: Mask
    token_after_ns: Ints  # a task whose first token came after this was still prefilling


def _iterations(table: Table, rows: Ints) -> _Iterations:
    (start, end), tasks = iteration_intervals(table, rows), prefill_of(table, rows)[0]
    # One that began before the last had ended must not take that one's token for its own.
    token_after_ns = np.where(start > table.start_ns[rows], start + (end - start) // 2, start)
    return _Iterations(rows, start, end, tasks, tasks == table.batch_size[rows], token_after_ns)


def _first_token_at(table: Table, rows: Ints) -> Ints:
    figures = table.generations.figures
    first_ns = figures[np.searchsorted(figures[:, 0], rows), 3]
    return np.where(first_ns < 0, _NEVER, table.start_ns[rows] + first_ns)


def _other_prompts(table: Table, row: int, around: _Iterations) -> tuple[Ints, Ints]:
    """For each iteration, how many other generations are seen to prefill in it, and the largest of them or ABSENT."""
    at = np.flatnonzero(around.prefill_tasks > 0)
    began = table.start_ns[around.rows[at]]
    periods = table.generations.periods
    owners, first_ns, last_ns, alone = periods[table.process[periods[:, 0]] == table.process[row]].T
    first_ns, last_ns, token_at = (
        first_ns + table.start_ns[owners],
        last_ns + table.start_ns[owners],
        _first_token_at(table, owners),
    )
    last_ns = np.where(alone, last_ns, np.minimum(last_ns, token_at))
    first, stop = np.searchsorted(began, first_ns), np.searchsorted(began, last_ns, "right")
    at, period = at[ranges(first, stop)], np.repeat(np.arange(len(owners)), np.maximum(stop - first, 0))
    is_start = table.start_ns[around.rows[at]] == first_ns[period]
    is_early = is_start | (~around.only_prefill[at] & (token_at[period] > around.token_after_ns[at]))
    # Another engine of the process has prompts at the same times.
    ours, theirs = around.rows[at], owners[period]
    is_near = (table.executor[ours] == table.executor[theirs]) | (
        (table.pool[ours] == table.pool[theirs]) & (table.pool[ours] != ABSENT)
    )
    found = (theirs != row) & (is_start | (is_near & (is_early | (alone[period] > 0))))
    at, theirs = at[found], theirs[found]
    order = np.lexsort((-table.size[theirs], at))
    order = order[run_starts(at[order])]
    largest = np.full(len(around.rows), ABSENT)
    largest[at[order]] = theirs[order]
    return np.bincount(at, minlength=len(largest)), largest


def _recomputing(is_own: Mask, around: _Iterations, unexplained: Mask) -> Mask:
    """Its iterations from a return after sitting out, for as long as each has a prefill of no other known task."""
    at = np.flatnonzero(is_own | ~around.only_prefill)
    is_candidate = (is_own & unexplained)[at]
    before = np.maximum.accumulate(np.where(is_candidate, -1, np.arange(len(at))))
    found = np.zeros(len(is_own), bool)
    found[at] = is_candidate & (before >= 0) & ~is_own[at[before]]
    return found


def _stretches(table: Table, role: Role, rows: Ints, start: Ints, end: Ints, chosen: Mask) -> list[Stretch]:
    taken = np.flatnonzero(chosen & (end > start))
    found = []
    for code, at in split_by(table.label[rows[taken]]):
        own = taken[at]
        time_ns = int((end[own] - start[own]).sum())
        found.append(Stretch(role, table.labels[code], time_ns, rows[own], (start[own], end[own])))
    return sorted(found, key=lambda stretch: -stretch.time_ns)[:_MOST_LABELS]


def course_of(table: Table, row: int) -> Course:
    """Divide the iterations around a generation by what they were to it. A prefill takes an iteration's first part."""
    one, (rows, is_own) = np.array([row]), iterations_around(table, row)
    around = _iterations(table, rows)
    since, until = int(table.start_ns[row]), int(table.end_ns(one)[0])
    start, end = around.start.clip(since, until), around.end.clip(since, until)
    middle = (around.start + prefill_of(table, rows)[1].clip(0)).clip(start, end)
    others, largest = _other_prompts(table, row, around)
    periods = own_entries(table.generations.periods, one)

    is_first = table.start_ns[rows] == since + (periods[0, 1] if len(periods) else 0)
    is_early = _first_token_at(table, one) > np.where(is_first, table.start_ns[rows], around.token_after_ns)
    has_tokens = own_entries(table.generations.figures, one)[0, 2] >= 0
    is_sure = is_own & has_tokens & (is_early | around.only_prefill)
    is_prefill = is_sure | _recomputing(is_own, around, around.prefill_tasks > others)
    # In a sample, the prompt that seems to be its own may be that of a task that was left out.
    is_alone = (around.prefill_tasks <= 1) & (is_sure | (not table.estimated))

    is_named = ~is_prefill & (others >= around.prefill_tasks) & (largest != ABSENT)
    prompts, prompt_of = np.unique(largest[is_named], return_inverse=True)
    waited_ns = np.bincount(prompt_of, (middle - start)[is_named])
    decodes_ns = (end - middle)[is_own & ~is_prefill]
    stalled_by, is_stall = None, np.zeros(len(rows), bool)
    if len(prompts) and waited_ns.max() > _STALL * (np.median(decodes_ns) if len(decodes_ns) else 0):
        other = int(prompts[waited_ns.argmax()])
        size = None if table.size[other] == ABSENT else int(table.size[other])
        stalled_by = Prompt(table.labels[table.label[other]], size, table.trace_id(other))
        is_stall = is_named & (largest == other)

    began = table.interval_ns("exec", one)[0]  # before which it was in its queue
    stretches = (
        *_stretches(table, "prefill", rows, start, end, is_prefill & is_alone),
        *_stretches(table, "shared_prefill", rows, start, end, is_prefill & ~is_alone),
        *_stretches(table, "decode", rows, middle, end, is_own & ~is_prefill),
        *_stretches(table, "stall", rows, start, middle, is_stall),
        *_stretches(table, "other_prefill", rows, start, middle, ~is_prefill & ~is_stall),
        *_stretches(table, "sat_out", rows, middle, end, ~is_own & (table.start_ns[rows] >= began)),
    )
    return Course(stretches, stalled_by, (since + periods[:, 1], since + periods[:, 2]), rows[is_own])
