"""Bin a recording for the HTML report's charts. Every figure is weighted, and times count from the report's start."""

from typing import Any, NamedTuple

import numpy as np

from gputrace.analysis.groups import Group
from gputrace.analysis.intervals import split_by
from gputrace.analysis.iterations import STEPS_IN_TIME
from gputrace.analysis.refusals import admitted
from gputrace.analysis.report import Report, heaviest
from gputrace.analysis.statistics import quantiles
from gputrace.analysis.table.table import Floats, Ints, Table
from gputrace.analysis.tail import exclusive_ns

from ..generations import busiest_iterations
from .names import COLOURS, Names
from .subjects import Subject

_LATENCY_BINS = (24, 160)
_TASKS_PER_BIN = 40
_HISTOGRAM_BINS = 48
_MOST_ENGINES = 6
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
    rows = admitted(table, group.rows)
    total = max(1.0, float(table.total_ns[rows] @ table.weight[rows]))
    return [(phase, float(spent @ table.weight[rows]) / total) for phase, spent in exclusive_ns(table, rows).items()]


def device_time_ns(table: Table, group: Group) -> int | None:
    """A group's share of its streams' time, or `None` if none was measured."""
    if not len(rows := group.rows[(table.gpu_share_ns[group.rows] >= 0) | (table.phase_ns["gpu"][group.rows] >= 0)]):
        return None
    shares = np.where(table.gpu_share_ns[rows] >= 0, table.gpu_share_ns[rows], table.phase_ns["gpu"][rows])
    return round(float(shares @ table.weight[rows]))


def latency_bins(report: Report, rows: Ints) -> tuple[int, Ints]:
    """The number of steps in the latency chart of these rows, and the step of each."""
    bins = int(np.clip(len(rows) // _TASKS_PER_BIN, *_LATENCY_BINS))
    shares = (report.blame.table.start_ns[rows] - report.start_ns) / max(1, report.end_ns - report.start_ns)
    return bins, (shares * bins).clip(0, bins - 1).astype(np.int16)


def latency(report: Report, subject: Subject) -> dict[str, Any]:
    """A subject's latency over time, and as a histogram."""
    totals = np.maximum(report.blame.table.total_ns[subject.rows], 1)  # the axes are logarithmic
    weights, (bins, bin_of) = report.causes.members.weight[subject.rows], latency_bins(report, subject.rows)
    course: dict[str, list[int | None]] = {name: [None] * bins for name in ("p50", "p99", "max")}
    for number, at in split_by(bin_of):
        course["max"][number] = int(totals[at].max())
        if len(at := at[weights[at] > 0]):
            course["p50"][number], course["p99"][number] = map(round, quantiles(totals[at], weights[at], (0.5, 0.99)))
    low, high = (totals.min(), totals.max()) if len(totals) else (1, 1)
    edges = np.geomspace(low / 1.2, high * 1.2, _HISTOGRAM_BINS + 1)
    counts = np.histogram(totals, edges, weights=weights)[0].round(1)
    return {
        "name": subject.name,
        "noun": subject.noun,
        "edges": edges.round(2).tolist(),
        "counts": counts.tolist(),
        **course,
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
    if max(max(queue["peaks"]) for queue in queues) <= 1:  # no task ever waited beside another
        return None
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


def batch_size_over_time(report: Report, names: Names) -> dict[str, Any] | None:
    if not (rows := busiest_iterations(report, _MOST_ENGINES)):
        return None
    empty = None if report.estimated else 0  # a sample cannot show that an engine was idle
    engines = [
        {
            "name": str(row.label),
            "colour": names.colour(row.label),
            "sizes": [empty if size is None else size for size in row.batch_size_over_time],
        }
        for row in rows
    ]
    return {"bin_ns": max(1, report.end_ns - report.start_ns) / STEPS_IN_TIME, "engines": engines}
