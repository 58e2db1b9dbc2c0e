"""What the host did while no stream of a device had traced work."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gputrace.analysis.causes import Causes, Share, shares_of
from gputrace.analysis.coverage import Coverage
from gputrace.analysis.intervals import ranges, uppermost
from gputrace.analysis.table.table import ABSENT, GROUP, PART, STEP, Floats, Ints, Mask, Table
from gputrace.schema.causes import CAUSE_KINDS, STEP_PARTS, UNKNOWN, Cause, task_name

_UNTRACED_WORK = Cause("device", "untraced work on the stream")
_PAUSES = ("gc", "compile")
_SHOWN_ELSEWHERE = ("device", "work", "queue", "prefill")  # by a busy stream, or by the exec that was running
_FORWARD, _BACKWARD, _EVALUATION = map(STEP_PARTS.index, ("forward", "backward", "evaluation"))

# The layers of the host's time. The highest counts, and within a layer the span that began last. A step is above other
# tasks, as the loop's thread is the one that feeds the device.
_UNIT, _PREPARE, _EXEC, _STEP, _IN_STEP, _IN_EVALUATION = range(6)


class Idleness(NamedTuple):
    idle_ns: int
    causes: tuple[Share, ...]
    warm_up_ns: int  # the part of it that lay in a loop's first step


class _HostSpans(NamedTuple):
    row: Ints
    layer: Ints
    step: Ints  # the row of the step that it is, or that it is in
    part: Ints  # in STEP_PARTS
    idle_ns: Ints  # while it was uppermost


def part_numbers(table: Table, rows: Ints) -> Ints:
    """For each row that is a part of a step, the position of its action in STEP_PARTS."""
    actions = {label: table.labels[label].action for label in np.unique(table.label[rows]).tolist()}
    numbers = np.full(len(table.labels), ABSENT, np.int8)
    for label, action in actions.items():
        numbers[label] = STEP_PARTS.index(action) if action in STEP_PARTS else ABSENT
    return np.where(table.kind[rows] == PART, numbers[table.label[rows]], ABSENT)


def steps_around(causes: Causes, rows: Ints) -> Ints:
    """The step, or what follows a loop's last step, that each row is in."""
    units = causes.members.unit_of(rows)
    return np.where((units != ABSENT) & (causes.table.kind[units] >= STEP), units, ABSENT)


def _host_spans(causes: Causes, rows: Ints, active: Coverage) -> _HostSpans:
    """The spans among `rows` that were open while the device was idle, with the idle time that each accounts for."""
    table = causes.table
    units = rows[causes.members.is_unit[rows]]
    execs = rows[(table.kind[rows] < GROUP) & (table.kernel[rows] == ABSENT)]
    execs = execs[table.holds_executor[execs] | (table.kind[execs] == PART)]  # a coroutine may only be waiting
    found = []
    for level, own, phase in ((_UNIT, units, None), (_PREPARE, execs, "prepare"), (_EXEC, execs, "exec")):
        own = own[table.phase_ns[phase][own] > 0] if phase else own
        start, end = table.interval_ns(phase, own) if phase else (table.start_ns[own], table.end_ns(own))
        since, until = active.uncovered_before(start), active.uncovered_before(end)
        found.append([column[until > since] for column in (own, np.full(len(own), level), start, end, since, until)])
    row, layer, start, end, since, until = map(np.concatenate, zip(*found, strict=True))

    step = np.where(table.kind[row] >= STEP, row, np.where(layer == _UNIT, ABSENT, steps_around(causes, row)))
    part = part_numbers(table, row)
    inside = (step != ABSENT) & (step != row)
    layer = np.where(inside, np.where(part == _EVALUATION, _IN_EVALUATION, _IN_STEP), layer)
    layer[step == row] = _STEP
    part[inside & (table.kind[row] != PART)] = _FORWARD
    order = np.lexsort((table.span_ids[row], table.kind[row] != PART, -end, start, layer))
    at, _, since, until = uppermost(np.zeros(len(row), np.int8), since[order], until[order])
    idle_ns = np.bincount(order[at], until - since, len(row)).astype(np.int64)
    return _HostSpans(row, layer, step, part, idle_ns)


def _add_named(times: defaultdict[Cause, float], table: Table, spans: _HostSpans) -> None:
    """Add the time in execs outside any step, and in the host ranges of a profiler's trace."""
    for layer in (_PREPARE, _EXEC):
        for is_part in (False, True):
            own = (spans.layer == layer) & ((table.kind[spans.row] == PART) == is_part)
            sums = np.bincount(table.label[spans.row[own]], spans.idle_ns[own])
            for code in np.flatnonzero(sums).tolist():
                model, action = table.labels[code]
                if is_part:
                    kind = action if action in CAUSE_KINDS else "work"
                    cause = Cause(str(kind), None if kind in STEP_PARTS else model)
                elif layer == _PREPARE:
                    cause = Cause("code", f"preparing {task_name(model, action) or 'a task'}")
                else:
                    cause = Cause("work", task_name(model, action))
                times[cause] += float(sums[code])


def _add_units(times: defaultdict[Cause, float], table: Table, spans: _HostSpans) -> None:
    """Add the time in units. Their stored causes have lengths but no places, so they fill the idle time by rank."""
    in_unit = (spans.step != ABSENT) | (spans.layer == _UNIT)
    units, owner = np.unique(np.where(spans.step == ABSENT, spans.row, spans.step)[in_unit], return_inverse=True)
    shape = len(units), len(STEP_PARTS) + 1  # the last column, which ABSENT picks, is for the rest of the unit
    idle, has_span, claimed = np.zeros(shape), np.zeros(shape, bool), np.zeros(shape)
    np.add.at(idle, (owner, spans.part[in_unit]), spans.idle_ns[in_unit])
    has_span[owner, spans.part[in_unit]] = True

    stored = table.stored
    first, stop = (np.searchsorted(stored.rows, units.astype(np.int32) + step) for step in (0, 1))
    entries, owner = ranges(first, stop), np.repeat(np.arange(len(units)), stop - first)
    codes, at = np.unique(stored.cause[entries], return_inverse=True)
    time_ns, kinds = stored.time_ns[entries], np.array([stored.causes[code].kind for code in codes.tolist()], str)
    part = np.array([STEP_PARTS.index(kind) if kind in STEP_PARTS else ABSENT for kind in kinds], int)[at]
    np.add.at(claimed, (owner, part), time_ns)

    def fill(chosen: Mask, room_ns: Floats) -> Floats:
        """Give the chosen entries as much of each unit's room as they have time for, and return what they took."""
        length = np.bincount(owner[chosen], time_ns[chosen], len(units))
        taken: Floats = np.minimum(room_ns, length)
        sums = np.bincount(at[chosen], time_ns[chosen] * (taken / np.maximum(length, 1))[owner[chosen]])
        for code in np.flatnonzero(sums).tolist():
            times[stored.causes[codes[code]]] += float(sums[code])
        return taken

    is_pause = np.isin(kinds, _PAUSES)[at]
    rest = idle[:, -1] - fill((part == ABSENT) & ~is_pause & ~np.isin(kinds, _SHOWN_ELSEWHERE)[at], idle[:, -1])
    # A part that was idle for longer than the step charges to it had a pause inside.
    excess = (idle - claimed)[:, :-1].clip(min=0)
    room = rest + excess.sum(axis=1)
    paused = fill(is_pause, room) / np.maximum(room, 1)
    fill((part != ABSENT) & ~has_span[owner, part], rest * (1 - paused))
    in_parts = idle[:, :-1] - excess * paused[:, None]
    # The step charges the forward passes that activation checkpointing repeats to backward.
    again = np.minimum((in_parts - claimed[:, :-1])[:, _FORWARD], (claimed[:, :-1] - in_parts)[:, _BACKWARD])
    in_parts[:, [_FORWARD, _BACKWARD]] += again.clip(min=0)[:, None] * (-1, 1)
    for number, kind in enumerate(STEP_PARTS):
        if spent := float(in_parts[:, number].sum()):
            own = np.bincount(at[part == number], time_ns[part == number])
            times[stored.causes[codes[own.argmax()]] if len(own) else Cause(kind)] += spent


def explain_idleness(causes: Causes, timed: Ints, host_rows: Ints, period: tuple[int, int]) -> Idleness:
    """Explain a device's idle time, from the rows that it `timed` and all those of the processes that used it."""
    table = causes.table
    start, end = table.interval_ns("gpu", timed)
    idle_ns = period[1] - period[0] - Coverage(start, end, period).total_ns
    if idle_ns <= 0:
        return Idleness(0, (), 0)
    # While a task is in gpu_wait its stream is at work, even if nobody traced that work.
    active = Coverage(start - table.spent_ns("gpu_wait", timed), end, period)
    del start, end
    times: defaultdict[Cause, float] = defaultdict(float)
    times[_UNTRACED_WORK] = active.total_ns - (period[1] - period[0] - idle_ns)
    times[UNKNOWN] = idle_ns  # `shares_of` works out the real length; this keeps one unit's line off all of it
    spans = _host_spans(causes, host_rows, active)
    _add_named(times, table, spans)
    _add_units(times, table, spans)
    warming = (spans.step != ABSENT) & (table.step_number[spans.step] == 1)
    return Idleness(idle_ns, causes.told_apart(shares_of(times, idle_ns)), int(spans.idle_ns[warming].sum()))
