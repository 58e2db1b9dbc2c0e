"""Which spans are units, and which tasks belong to each."""

import numpy as np

from gputrace.analysis.intervals import ranges, run_starts
from gputrace.analysis.table.table import ABSENT, GROUP, MOST_ANCESTORS, REQUEST, TASK, Ints, Mask, Table

_MOST_OVERLAPPING = 16  # requests of one trace, among which a span with no parent looks for its own
_MOST_NESTED_UNITS = 4


def _with_adoptions(table: Table) -> Ints:
    """The parent of each row. One whose parent is another tracer's gets the request of its trace that it began in."""
    is_request = table.kind == REQUEST
    is_orphan = (table.parent == ABSENT) & ~is_request
    if not is_request.any() or not is_orphan.any():
        return table.parent
    rows = np.flatnonzero(is_request | is_orphan).astype(np.int32)
    traces = table.trace_ids[rows, 0] * np.uint64(0x9E3779B97F4A7C15) + table.trace_ids[rows, 1]
    rows = rows[np.lexsort((is_orphan[rows], table.start_ns[rows], traces))]
    requests, orphans = rows[is_request[rows]], rows[is_orphan[rows]]
    latest = np.cumsum(is_request[rows], dtype=np.int32)[is_orphan[rows]] - 1
    parent = table.parent.copy()
    for _ in range(_MOST_OVERLAPPING):
        same = (latest >= 0) & (table.trace_ids[orphans] == table.trace_ids[requests[latest]]).all(axis=1)
        orphans, latest = orphans[same], latest[same]
        inside = table.start_ns[orphans] <= table.end_ns(requests[latest])
        parent[orphans[inside]] = requests[latest[inside]]
        orphans, latest = orphans[~inside], latest[~inside] - 1
    return parent


def _nearest(parent: Ints, rows: Ints, wanted: Mask) -> Ints:
    """The nearest ancestor of each row that is `wanted`, or ABSENT."""
    found, at, above = np.full(len(rows), ABSENT, np.int32), np.arange(len(rows), dtype=np.int32), parent[rows]
    for _ in range(MOST_ANCESTORS):
        at, above = at[above >= 0], above[above >= 0]
        hit = wanted[above]
        found[at[hit]] = above[hit]
        at, above = at[~hit], parent[above[~hit]]
    return found


class Membership:
    """The units of a table, which are its requests and its outermost groups, with their tasks."""

    def __init__(self, table: Table) -> None:
        self.parent = _with_adoptions(table)
        self.is_unit: Mask = table.kind >= GROUP
        groups = np.flatnonzero(table.kind == GROUP)
        self.is_unit[groups[_nearest(self.parent, groups, self.is_unit) != ABSENT]] = False
        tasks: Ints = table.tasks.astype(np.int32) if self.is_unit.any() else np.empty(0, np.int32)
        above, pairs = tasks, []
        for _ in range(_MOST_NESTED_UNITS):  # a request to another traced service is a unit inside a unit
            above = self.unit_of(above)
            above, tasks = above[above != ABSENT], tasks[above != ABSENT]
            pairs.append((above, tasks))
        units, tasks = map(np.concatenate, zip(*pairs, strict=True))
        order = np.lexsort((table.start_ns[tasks], units))
        self._units, self._tasks = units[order], tasks[order]

        self.weight, self.by_value = table.weight, table.by_value
        # A trace is sampled whole, so a group with no weight of its own stands for as many as its tasks do.
        if table.weighted and (unweighed := ~table.has_weight[self._units]).any():
            self.weight = table.weight.copy()
            self.weight[self._units[unweighed]] = 0
            np.maximum.at(self.weight, self._units[unweighed], table.weight[self._tasks[unweighed]])
        if table.by is not None:  # a unit that lacks the attribute takes it from the first of its tasks to have it
            lent = np.flatnonzero((table.by_value[self._units] == ABSENT) & (table.by_value[self._tasks] != ABSENT))
            lent = lent[run_starts(self._units[lent])]
            self.by_value = table.by_value.copy()
            self.by_value[self._units[lent]] = table.by_value[self._tasks[lent]]
        self._kind = table.kind

    def unit_of(self, rows: Ints) -> Ints:
        """The innermost unit around each row, or ABSENT."""
        return _nearest(self.parent, rows, self.is_unit)

    def tasks_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """Pairs of a position in `rows` and a task of that unit. A task is its own only task."""
        rows = rows.astype(np.int32)
        first, stop = np.searchsorted(self._units, rows), np.searchsorted(self._units, rows, "right")
        alone = np.flatnonzero(self._kind[rows] == TASK)
        owners = np.repeat(np.arange(len(rows)), stop - first)
        return np.concatenate((owners, alone)), np.concatenate((self._tasks[ranges(first, stop)], rows[alone]))
