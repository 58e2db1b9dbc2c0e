"""The nested task that took most of an exec, which says more than the name of the loop or handler around it."""

import numpy as np

from gputrace.analysis.intervals import earlier_reach, outer_first, run_starts
from gputrace.analysis.table.table import ABSENT, ITERATION, Ints, Table


def main_parts(table: Table) -> Ints:
    """For each row, a task of the innermost label that took over half of its exec, or else the row itself."""
    main = np.arange(len(table), dtype=np.int32)
    placed = (table.thread != ABSENT) | ((table.executor != ABSENT) & (table.stream == ABSENT))
    rows = main[(table.phase_ns["exec"] > 0) & (table.kind < ITERATION) & table.holds_executor & placed]
    lanes = np.where(table.thread[rows] == ABSENT, ~table.executor[rows], table.thread[rows]).astype(np.int64)
    lanes += table.process[rows].astype(np.int64) << 32
    order = outer_first(lanes, table.interval_ns("exec", rows)[0], table.phase_ns["exec"][rows])
    rows, lanes = rows[order], lanes[order]
    del order
    start, end = table.interval_ns("exec", rows)
    outermost = end > earlier_reach(lanes, end)
    del lanes, end
    firsts, outer = np.flatnonzero(outermost), np.cumsum(outermost, dtype=np.int32) - 1
    length = table.phase_ns["exec"][rows]
    whole = length[firsts]
    # The members of a batch fill its exec, and so may a call that its parent makes.
    parents = table.parent[rows]
    called = (parents != ABSENT) & (table.phase_ns["exec"][parents] == length) & (table.batch_size[rows] == ABSENT)
    nested = (length < whole[outer]) | called
    inner = np.flatnonzero(nested)
    if not len(inner):
        return main
    inner = inner[np.lexsort((start[inner], table.label[rows[inner]], outer[inner]))]
    inner = inner[run_starts(outer[inner], table.label[rows[inner]], start[inner])]  # a nested batch counts once
    bounds = np.flatnonzero(run_starts(outer[inner], table.label[rows[inner]]))
    inner, spent = inner[bounds], np.add.reduceat(length[inner], bounds)
    most = (spent > whole[outer[inner]] // 2) & np.array([any(label) for label in table.labels])[
        table.label[rows[inner]]
    ]
    inner = inner[most][np.lexsort((spent[most], outer[inner[most]]))]
    inner = inner[run_starts(outer[inner])]
    chosen = np.full(len(firsts), ABSENT, np.int32)
    chosen[outer[inner]] = rows[inner]
    renamed = ~nested & (chosen[outer] != ABSENT)
    main[rows[renamed]] = chosen[outer[renamed]]
    return main
