"""The failures of a recording, by what failed and the type of its error."""

from dataclasses import dataclass, field

import numpy as np

from gputrace.analysis.causes import Causes
from gputrace.analysis.groups import group_name, value_order
from gputrace.analysis.intervals import split_by
from gputrace.analysis.refusals import has_run
from gputrace.analysis.table.memory_columns import OutOfMemory
from gputrace.analysis.table.selection import Selection, split_groups
from gputrace.analysis.table.table import ABSENT, GROUP, KINDS, REQUEST, RESULTS, STEP, TASK, Floats, Ints, Label, Table
from gputrace.schema.record import AttributeValue

_FAILED = RESULTS.index("failed")
_LISTED = (TASK, REQUEST, STEP, GROUP)
_MOST_TRACE_IDS = 5
_LOST_WITH_WORKER = "distributed.scheduler.KilledWorker"  # such a task may have run, but its exec was never written


@dataclass(frozen=True, slots=True)
class FailureRow:
    """A row of the report: the spans of one kind and label that failed with one type of error."""

    kind: str
    label: Label
    by_value: AttributeValue | None
    name: str  # for sentences
    error_type: str | None
    count: int
    estimated: bool  # sampling may have left some out
    never_ran: int | None  # how many failed before an exec; None where that cannot be known
    trace_ids: tuple[str, ...]  # of the earliest
    out_of_memory: OutOfMemory | None  # of the earliest that ran out of device memory
    rows: Ints = field(repr=False, compare=False)  # earliest first


def _failed_rows(causes: Causes, selection: Selection, kind: int) -> Ints:
    table, members = causes.table, causes.members
    rows = selection.rows(table, kind)
    rows = rows[table.result[rows] == _FAILED]
    if kind == GROUP:  # it takes on the failure of any of its tasks, which has a row already
        rows = rows[members.is_unit[rows]]
        owners, tasks = members.tasks_of(rows)
        shared = (table.result[tasks] == _FAILED) & (table.error_type[tasks] == table.error_type[rows[owners]])
        rows = np.delete(rows, owners[shared])
    return rows[np.lexsort((table.span_ids[rows], table.start_ns[rows]))]


def _trace_ids(table: Table, rows: Ints) -> tuple[str, ...]:
    firsts = np.sort(np.unique(table.trace_ids[rows], axis=0, return_index=True)[1])
    return tuple(map(table.trace_id, rows[firsts[:_MOST_TRACE_IDS]].tolist()))


def _row(causes: Causes, label: Label, value: AttributeValue | None, rows: Ints) -> FailureRow:
    table = causes.table
    kind, code = table.kind[rows[0]], table.error_type[rows[0]]
    error_type = None if code == ABSENT else table.error_types[code]
    weights = causes.members.weight[rows]

    def count(weights: Floats) -> int:
        return max(round(float(weights.sum())), len(weights))  # one that only `keep_slow` kept weighs nothing

    return FailureRow(
        kind=KINDS[kind],
        label=label,
        by_value=value,
        name=group_name(label, table.by, value),
        error_type=error_type,
        count=count(weights),
        estimated=bool((weights != 1).any()),
        never_ran=count(weights[~has_run(table, rows)]) if kind == TASK and error_type != _LOST_WITH_WORKER else None,
        trace_ids=_trace_ids(table, rows),
        out_of_memory=next(filter(None, map(table.out_of_memory.get, rows.tolist())), None),
        rows=rows,
    )


def summarise_failures(causes: Causes, selection: Selection) -> tuple[FailureRow, ...]:
    """The selected failures, the most frequent first. On a tie a task comes before the unit that it may have failed."""
    table = causes.table
    if not (table.result == _FAILED).any():
        return ()
    found = [
        _row(causes, label, value, rows[at])
        for kind in _LISTED
        for label, value, rows in split_groups(table, _failed_rows(causes, selection, kind), causes.members.by_value)
        for _, at in split_by(table.error_type[rows])
    ]
    found.sort(key=lambda row: (row.label.order, value_order(row.by_value), row.error_type or ""))
    return tuple(sorted(found, key=lambda row: (-row.count, _LISTED.index(KINDS.index(row.kind)))))
