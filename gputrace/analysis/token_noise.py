"""Estimate the time to the first token and the gap between tokens, with their noise, for a comparison of two runs.

Generations that share an iteration repeat one measurement, so the noise follows the number of iterations.
"""

import numpy as np

from gputrace.analysis.generations import gap_values, own_entries
from gputrace.analysis.intervals import integral, open_weight, run_starts, split_by
from gputrace.analysis.statistics import Estimate, estimate, estimate_among
from gputrace.analysis.table.table import Floats, Ints, Table

_LEAST_SHARE = 0.035  # in each run, which makes 5% for two: the width of the buckets that gaps are stored in


def estimate_first_token(table: Table, rows: Ints, statistic: str) -> Estimate | None:
    """`rows` are in order of time. Those with the same first iteration count as one batch."""
    figures = own_entries(table.generations.figures, rows)
    rows, _, _, first_ns, _ = figures[figures[:, 3] >= 0].T
    if not len(rows):
        return None
    periods = own_entries(table.generations.periods, rows)
    periods = periods[run_starts(periods[:, 0])]
    began_ns = table.start_ns[rows] + first_ns
    began_ns[np.isin(rows, periods[:, 0])] = table.start_ns[periods[:, 0]] + periods[:, 1]
    batch = np.unique(np.stack((table.process[rows], began_ns)), axis=1, return_inverse=True)[1].ravel()
    weights = table.weight[rows]
    sizes = np.rint(np.bincount(batch, weights)[batch] - weights + 1).astype(int)
    return estimate(first_ns, weights, sizes, statistic)


def estimate_gap(table: Table, rows: Ints, statistic: str) -> Estimate | None:
    """`rows` are in order of time. The gaps of generations that one process decodes together count as one."""
    lengths_ns, weights, owners = gap_values(table, rows)
    if not len(owners):
        return None
    firsts = np.flatnonzero(run_starts(owners))
    rows, gaps = owners[firsts], np.add.reduceat(weights, firsts)
    start = table.start_ns[rows] + own_entries(table.generations.figures, rows)[:, 3].clip(0)
    decoding_ns = np.add.reduceat(lengths_ns * weights, firsts) / table.weight[rows]
    together = _open_together(table, rows, start, start + decoding_ns.clip(1, 2**60).astype(np.int64))
    independent = float(gaps.sum() ** 2 / (gaps @ together))
    return estimate_among(lengths_ns, weights, independent, statistic, firsts=firsts, least_share=_LEAST_SHARE)


def _open_together(table: Table, rows: Ints, start: Ints, end: Ints) -> Floats:
    """For each row, the mean weight of the intervals of its process that are open during its own, itself included."""
    together = np.empty(len(rows))
    for _, at in split_by(table.process[rows]):
        times = np.unique(np.concatenate((start[at], end[at])))
        level = open_weight(times, start[at], end[at], table.weight[rows[at]])
        together[at] = integral(times, level, start[at], end[at]) / (end[at] - start[at])
    return np.maximum(together, table.weight[rows])
