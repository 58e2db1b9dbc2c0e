"""Arithmetic on many half-open intervals at once, each in a numbered lane."""

from collections.abc import Iterator

import numpy as np

from gputrace.analysis.table.table import Floats, Ints, Mask

_NEVER = np.iinfo(np.int64).min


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
    reach[firsts] = _NEVER
    return reach


def union_ns(start: Ints, end: Ints, period: tuple[int, int]) -> int:
    """The time in `period` that at least one interval covers. To save memory, it overwrites both arrays."""
    for times in (start, end):
        times.clip(*period, out=times)
        times.sort()  # how many are open at an instant does not depend on which start goes with which end
    np.maximum(start[1:], end[:-1], out=start[1:])
    return int((end - start).sum())


def peak_overlap(start: Ints, end: Ints) -> int:
    """The most intervals that are open at once."""
    closed = np.searchsorted(np.sort(end), np.sort(start), "right")
    return int((np.arange(1, len(start) + 1) - closed).max(initial=0))


def overlap_ns(start: Ints, end: Ints, other_start: Ints, other_end: Ints) -> Ints:
    """Row by row."""
    return (np.minimum(end, other_end) - np.maximum(start, other_start)).clip(min=0)


def weighted_overlap_ns(start: Ints, end: Ints, other_start: Ints, other_end: Ints, weight: Floats) -> Floats:
    """For each interval, its overlap with all the weighted others, without forming the pairs."""
    times = np.concatenate((other_start, other_end))
    order = np.argsort(times, kind="stable")
    times = times[order]
    level = np.cumsum(np.concatenate((weight, -weight))[order])
    level[np.cumsum(np.where(order < len(weight), 1, -1)) == 0] = 0  # rounding must not fill a gap
    area = np.concatenate(([0], np.cumsum(level[:-1] * np.diff(times))))

    def area_until(time: Ints) -> Floats:
        time = time.clip(times[0], times[-1])
        step = np.searchsorted(times, time, "right") - 1
        return np.asarray(area[step] + level[step] * (time - times[step]))

    return area_until(end) - area_until(start)


def covered_positions(first: Ints, stop: Ints) -> Ints:
    """Every position in any of the ranges `first:stop`, once, ascending."""
    order = np.argsort(first)
    first, stop = first[order], stop[order]
    first[1:] = np.maximum(first[1:], np.maximum.accumulate(stop)[:-1])
    lengths = np.maximum(stop - first, 0)
    positions: Ints = np.repeat(first - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
    return positions
