"""Arithmetic on many half-open intervals at once, each in a numbered lane."""

from collections.abc import Iterator

import numpy as np

from gputrace.analysis.table.table import Floats, Ints, Mask

NEVER = np.iinfo(np.int64).min


def run_starts(*columns: Ints) -> Mask:
    """Where a sorted row differs from the one before it."""
    starts = np.zeros(len(columns[0]), bool)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def split_by(codes: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct code, with its positions in ascending order."""
    order = np.argsort(codes, kind="stable")
    bounds = np.flatnonzero(run_starts(codes[order]))
    for positions in np.split(order, bounds[1:]) if len(order) else ():
        yield int(codes[positions[0]]), positions


def earlier_reach(lane: Ints, end: Ints) -> Ints:
    """The latest end among the rows before each row in its lane. `lane` is sorted."""
    reach = np.empty(len(end), np.int64)
    firsts = np.flatnonzero(run_starts(lane))
    for first, stop in zip(firsts.tolist(), [*firsts[1:].tolist(), len(end)], strict=False):
        if stop - first > 1:
            np.maximum.accumulate(end[first : stop - 1], out=reach[first + 1 : stop])
    reach[firsts] = NEVER
    return reach


def union_ns(start: Ints, end: Ints, period: tuple[int, int]) -> int:
    """The time in `period` that at least one interval covers. To save memory, it overwrites both arrays."""
    for times in (start, end):
        times.clip(*period, out=times)
        times.sort()  # how many are open at an instant does not depend on which start goes with which end
    np.maximum(start[1:], end[:-1], out=start[1:])
    return int((end - start).sum())


def idle_since(lane: Ints, start: Ints, end: Ints) -> Ints:
    """For each interval, when the worker that it takes fell idle, or NEVER if that worker is new. `lane` is sorted.

    The Nth worker of a lane is busy while at least N of the lane's intervals are open.
    """
    idle = earlier_reach(lane, end)
    for parallel in np.unique(lane[idle > start]):
        own = slice(np.searchsorted(lane, parallel), np.searchsorted(lane, parallel, "right"))
        times, count = np.concatenate((end[own], start[own])), own.stop - own.start
        order = np.argsort(times, kind="stable")
        worker = np.cumsum(np.where(order < count, -1, 1)) + (order < count)
        order, worker = order[np.argsort(worker, kind="stable")], np.sort(worker)  # now starts and ends alternate
        idle[own][order[::2] - count] = np.where(run_starts(worker), NEVER, np.roll(times[order], 1))[::2]
    return idle


def open_at(times: Ints, start: Ints, end: Ints) -> Ints:
    """How many intervals are open at each of `times`."""
    return np.searchsorted(np.sort(start), times, "right") - np.searchsorted(np.sort(end), times, "right")


def overlap_ns(start: Ints, end: Ints, other_start: Ints, other_end: Ints) -> Ints:
    """The overlap of two sets of intervals, row by row."""
    return (np.minimum(end, other_end) - np.maximum(start, other_start)).clip(min=0)


def open_weight(times: Ints, start: Ints, end: Ints, weight: Floats) -> Floats:
    """The weight of the intervals that are open at each of `times`, which ascend and include every start and end."""
    at = np.searchsorted(times, np.concatenate((start, end)))
    level = np.cumsum(np.bincount(at, np.concatenate((weight, -weight)), len(times)))
    return np.where(open_at(times, start, end) > 0, level, 0.0)  # rounding must not fill a gap


def integral(times: Ints, level: Floats, start: Ints, end: Ints) -> Floats:
    """For each interval, the area under the function that steps to `level` at each of `times`."""
    area = np.concatenate(([0], np.cumsum(level[:-1] * np.diff(times))))

    def area_until(time: Ints) -> Floats:
        time = time.clip(times[0], times[-1])
        step = np.searchsorted(times, time, "right") - 1
        return np.asarray(area[step] + level[step] * (time - times[step]))

    return area_until(end) - area_until(start)


def ranges(first: Ints, stop: Ints) -> Ints:
    """The ranges `first:stop`, one after another."""
    lengths = np.maximum(stop - first, 0)
    positions: Ints = np.repeat(first - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
    return positions


def covered_positions(first: Ints, stop: Ints) -> Ints:
    """Every position in any of the ranges `first:stop`, once, ascending."""
    order = np.argsort(first)
    first, stop = first[order], stop[order]
    first[1:] = np.maximum(first[1:], np.maximum.accumulate(stop)[:-1])
    return ranges(first, stop)
