"""The time to each mark, such as a first token, and the user's own timings."""

from collections.abc import Mapping

import numpy as np

from gputrace.analysis.intervals import split_by
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.table.table import Ints, Sparse, Table


def figures_by_group(table: Table, columns: Mapping[str, Sparse], group_of: Ints) -> dict[int, dict[str, Figures]]:
    """For each group, the figures of each column that it has. `group_of` is negative for rows not reported."""
    found: dict[int, dict[str, Figures]] = {}
    for name, (rows, values) in sorted(columns.items()):
        for group, at in split_by(group_of[rows]):
            if group >= 0 and (result := figures(values[at].astype(np.int64), table.weight[rows[at]])):
                found.setdefault(group, {})[name] = result
    return found


def values_of(columns: Mapping[str, Sparse], row: int) -> dict[str, int]:
    """The values that one row has, smallest first."""
    found = {}
    for name, (rows, values) in columns.items():
        at = int(np.searchsorted(rows, rows.dtype.type(row)))
        if at < len(rows) and rows[at] == row:
            found[name] = int(values[at])
    return dict(sorted(found.items(), key=lambda item: item[1]))
