"""The chain of tasks that decided when a `group` span ended."""

from dataclasses import dataclass

import numpy as np

from gputrace.analysis.intervals import split_by
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.table.table import BATCH, TASK, Ints, Label, Table
from gputrace.analysis.tail import slowest_first

_CLOCK_ERROR_NS = 50_000  # between two streams' events


@dataclass(frozen=True, slots=True)
class PathStep:
    row: int
    label: Label
    critical_ns: int  # the part of it that came after the step before had ended


@dataclass(frozen=True, slots=True)
class CriticalPath:
    """The group spans of one label, and the path through the slowest."""

    label: Label
    count: int
    total: Figures | None
    row: int
    trace_id: str
    total_ns: int
    steps: tuple[PathStep, ...]
    linked: bool  # the order comes from `after=`; otherwise from the times alone

    @property
    def outside_ns(self) -> int:
        """The time before, between and after the steps."""
        return max(0, self.total_ns - sum(step.critical_ns for step in self.steps))


def steps_of(table: Table, group: int) -> tuple[tuple[PathStep, ...], bool]:
    """A group's critical path: from the child that ended last, back each time to the predecessor that ended last."""
    children = np.flatnonzero((table.parent == group) & (table.kind != BATCH))
    children = children[np.lexsort((table.span_ids[children], -table.start_ns[children], table.end_ns(children)))]
    ends, began = table.end_ns(children), table.interval_ns("exec", children)[0]
    position = {row: at for at, row in enumerate(children.tolist())}
    latest_link: dict[int, int] = {}
    own = np.isin(table.after.rows, children)
    for row, earlier in zip(table.after.rows[own].tolist(), table.after.values[own].tolist(), strict=True):
        if earlier in position:
            latest_link[position[row]] = max(position[earlier], latest_link.get(position[row], -1))
    # Work that is submitted early still waits on its stream for what it follows, so it begins when the stream does.
    on_stream = table.interval_ns("gpu", children)[0] + _CLOCK_ERROR_NS
    free = np.where(table.phase_ns["gpu_wait"][children] >= 0, on_stream, began)
    latest_before = np.minimum(np.searchsorted(ends, free, "right"), np.arange(len(ends))) - 1

    path: dict[int, None] = {}
    at = len(children) - 1
    while at >= 0 and at not in path:
        path[at] = None
        submitted, at = began[at], latest_link.get(at, -1) if latest_link else int(latest_before[at])
        while not latest_link and at >= 0 and began[at] > submitted:  # it cannot follow what was submitted later
            at -= 1
    steps, reached = [], int(table.start_ns[group])
    for at in reversed(path):
        row, end = int(children[at]), int(ends[at])
        critical_ns = max(0, end - max(reached, int(table.start_ns[row])))
        steps.append(PathStep(row, table.labels[table.label[row]], critical_ns))
        reached = max(reached, end)
    return tuple(steps), bool(latest_link)


def critical_paths(table: Table, group_rows: Ints) -> tuple[CriticalPath, ...]:
    """The critical path of each label's group spans, slowest first."""
    if not len(group_rows):
        return ()
    # A trace is sampled whole, so a group stands for as many as its tasks do.
    weights = np.zeros(len(table))
    children = np.flatnonzero((table.parent >= 0) & (table.kind == TASK))
    np.maximum.at(weights, table.parent[children], table.weight[children])
    weights[np.setdiff1d(group_rows, table.parent[children])] = 1
    paths = []
    for label, at in split_by(table.label[group_rows]):
        rows = group_rows[at]
        row = int(slowest_first(table, rows, 1)[0])
        count, total = round(float(weights[rows].sum())), figures(table.total_ns[rows], weights[rows])
        slowest = (row, table.trace_id(row), int(table.total_ns[row]), *steps_of(table, row))
        paths.append(CriticalPath(table.labels[label], count, total, *slowest))
    return tuple(sorted(paths, key=lambda path: (-path.total_ns, path.label.order)))
