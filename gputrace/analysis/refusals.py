"""Tasks that were turned away. Counted as quick ones, they would make an overloaded model look fast."""

import numpy as np

from gputrace.analysis.intervals import split_by
from gputrace.analysis.table.table import ABSENT, RESULTS, TASK, Ints, Mask, Table

_LONGEST_REFUSAL_NS = 1_000_000  # one that failed later had waited in its queue, which is a latency


def has_run(table: Table, rows: Ints) -> Mask:
    ran: Mask = (table.phase_ns["exec"][rows] != ABSENT) | (table.phase_ns["async"][rows] != ABSENT)
    return ran


def is_refused(table: Table, rows: Ints) -> Mask:
    """Which of these rows are tasks that failed at once, without running."""
    refused: Mask = table.result[rows] == RESULTS.index("failed")
    failed = rows[refused]
    is_quick = (table.kind[failed] == TASK) & (table.total_ns[failed] < _LONGEST_REFUSAL_NS)
    refused[refused.copy()] = is_quick & ~has_run(table, failed)
    for _, at in split_by(table.label[rows]) if refused.any() else ():
        # Where tasks take microseconds, one that timed out within the limit is still among the slowest.
        totals = table.total_ns[rows[at]]
        if refused[at].any() and len(served := totals[has_run(table, rows[at])]):
            refused[at] &= totals < np.median(served)
    return refused


def admitted(table: Table, rows: Ints) -> Ints:
    """These rows without the refused tasks."""
    refused = is_refused(table, rows)
    return rows[~refused] if refused.any() else rows
