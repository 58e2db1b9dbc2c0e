"""Bin a recording for the HTML report's charts. Every figure is weighted, and times count from the report's start."""

from typing import Any, NamedTuple

import numpy as np

from gputrace.analysis.groups import Group
from gputrace.analysis.intervals import split_by
from gputrace.analysis.report import Report, heaviest
from gputrace.analysis.statistics import quantiles
from gputrace.analysis.table.table import Floats, Ints, Table
from gputrace.analysis.tail import exclusive_ns

from .names import COLOURS, Names

_LATENCY_BINS = (24, 160)
_TASKS_PER_BIN = 40
_HISTOGRAM_BINS = 48
_MOST_CHOICES = 30
_DEPTH_BINS = 240
_MOST_QUEUES = 6
_MOST_BATCH_CHARTS = 4
_MOST_BATCH_BARS = 16


class BatchSizes(NamedTuple):
    group: Group
    mean: float
    bars: list[tuple[str, float]]  # a size or a range of sizes, and how many batches had it


def phase_shares(table: Table, group: Group) -> list[tuple[str, float]]:
    """Each phase's share of all of a group's time, divided as its tail's is, so that the two can be compared."""
    weights = table.weight[group.rows]
    total = max(1.0, float(table.total_ns[group.rows] @ weights))
    return [(phase, float(spent @ weights) / total) for phase, spent in exclusive_ns(table, group.rows).items()]


def _course(table: Table, rows: Ints, bin_of: Ints, bins: int) -> dict[str, list[int | None]]:
    course: dict[str, list[int | None]] = {name: [None] * bins for name in ("p50", "p99", "max")}
    for number, at in split_by(bin_of):
        totals, weights = np.maximum(table.total_ns[rows[at]], 1), table.weight[rows[at]]  # the axis is logarithmic
        course["max"][number] = int(totals.max())
        if (counts := weights > 0).any():
            p50, p99 = quantiles(totals[counts], weights[counts], (0.5, 0.99))
            course["p50"][number], course["p99"][number] = round(p50), round(p99)
    return course


def latency(report: Report, table: Table) -> dict[str, Any] | None:
    """The latency over time and as a histogram: of all the tasks, then of each of the heaviest groups."""
    if not len(report.rows):
        return None
    bins = int(np.clip(len(report.rows) // _TASKS_PER_BIN, *_LATENCY_BINS))
    bin_ns = max(1, report.end_ns - report.start_ns) / bins
    totals = np.maximum(table.total_ns[report.rows], 1)
    edges = np.geomspace(totals.min() / 1.1, totals.max() * 1.1, _HISTOGRAM_BINS + 1)

    def choice(name: str, rows: Ints) -> dict[str, Any]:
        bin_of = ((table.start_ns[rows] - report.start_ns) / bin_ns).clip(0, bins - 1).astype(np.int16)
        counts, _ = np.histogram(np.maximum(table.total_ns[rows], 1), edges, weights=table.weight[rows])
        return {"name": name, "counts": counts.round(1).tolist(), **_course(table, rows, bin_of, bins)}

    groups = heaviest(report.groups, _MOST_CHOICES) if len(report.groups) > 1 else []
    return {
        "bin_ns": bin_ns,
        "middles": np.sqrt(edges[:-1] * edges[1:]).tolist(),
        "choices": [choice("All tasks", report.rows), *(choice(group.name, group.rows) for group in groups)],
    }


def _peaks(enqueued: Ints, dequeued: Ints, weights: Floats, bin_ns: float) -> Floats:
    """The greatest depth in each bin."""
    # Dequeues come first, so that one task leaving as another arrives never counts as two.
    times = np.concatenate((dequeued, enqueued))
    order = np.argsort(times, kind="stable")
    times, depths = times[order], np.cumsum(np.concatenate((-weights, weights))[order])
    firsts = np.searchsorted(times, np.arange(_DEPTH_BINS) * bin_ns, "right")
    peaks: Floats = np.concatenate(([0], depths))[firsts]
    np.maximum.at(peaks, (times / bin_ns).clip(0, _DEPTH_BINS - 1).astype(np.int32), depths)
    return np.abs(peaks.round(1))


def queue_depth(report: Report, table: Table, names: Names) -> dict[str, Any] | None:
    """The depth over time of the queues in which tasks spent most time."""
    rows = report.rows[(table.phase_ns["queue"][report.rows] > 0) & (table.weight[report.rows] > 0)]
    if not len(rows):
        return None
    codes = report.blame.queues(rows)
    waited = np.bincount(codes + 1, table.phase_ns["queue"][rows] * table.weight[rows])
    chosen = (np.argsort(-waited, kind="stable")[: min(_MOST_QUEUES, np.count_nonzero(waited))] - 1).tolist()
    bin_ns = max(1, report.end_ns - report.start_ns) / _DEPTH_BINS
    queues: list[dict[str, Any]] = []
    for code, name in zip(chosen, names.queues(chosen), strict=True):
        own = rows[codes == code]
        enqueued, dequeued = (time - report.start_ns for time in table.interval_ns("queue", own))
        peaks = _peaks(enqueued, dequeued, table.weight[own], bin_ns)
        # A queue has the colour of the work that fills it, unless a busier queue took that.
        usual = names.colour(table.labels[int(np.bincount(table.label[own]).argmax())])
        colour = next(each for each in (usual, *COLOURS[::-1]) if all(each != queue["colour"] for queue in queues))
        queues.append({"name": name, "colour": colour, "peaks": peaks.tolist()})
    return {"bin_ns": bin_ns, "queues": queues, "left_out": int(np.count_nonzero(waited)) - len(chosen)}


def _size_bars(sizes: Ints, batches: Floats) -> list[tuple[str, float]]:
    width = -(-int(sizes.max()) // _MOST_BATCH_BARS)
    counts = np.bincount((sizes - 1) // width, batches).tolist()
    return [(f"{at * width + 1}–{(at + 1) * width}" if width > 1 else str(at + 1), n) for at, n in enumerate(counts)]


def batch_sizes(report: Report, table: Table) -> list[BatchSizes]:
    batched = [group for group in report.groups if group.batches and (table.batch_size[group.rows] > 0).any()]
    # Models that never join tasks are of interest only if none does.
    joining = [group for group in batched if (table.batch_size[group.rows] > 1).any()]
    found = []
    for group in heaviest(joining or batched, _MOST_BATCH_CHARTS):
        rows = group.rows[table.phase_ns["exec"][group.rows] >= 0]
        sizes = np.maximum(table.batch_size[rows], 1)
        batches = table.weight[rows] / sizes
        found.append(BatchSizes(group, float(np.average(sizes, weights=batches)), _size_bars(sizes, batches)))
    return found
