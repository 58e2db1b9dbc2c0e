"""Tasks that were turned away. Counted as quick ones, they would make an overloaded model look fast."""

from gputrace.analysis.table.table import ABSENT, RESULTS, TASK, Ints, Mask, Table

_LONGEST_REFUSAL_NS = 1_000_000  # one that failed later had waited in its queue, which is a latency


def is_refused(table: Table, rows: Ints) -> Mask:
    """Which of these rows are tasks that failed at once, without running."""
    refused: Mask = table.result[rows] == RESULTS.index("failed")
    failed = rows[refused]
    ran = (table.phase_ns["exec"][failed] != ABSENT) | (table.phase_ns["async"][failed] != ABSENT)
    refused[refused.copy()] = (table.kind[failed] == TASK) & ~ran & (table.total_ns[failed] < _LONGEST_REFUSAL_NS)
    return refused


def admitted(table: Table, rows: Ints) -> Ints:
    """These rows without the refused tasks."""
    refused = is_refused(table, rows)
    return rows[~refused] if refused.any() else rows
