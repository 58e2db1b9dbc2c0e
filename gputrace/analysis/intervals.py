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


def in_order(times: Ints) -> Ints:
    """A sorted copy. Times are nearly in order already, and then the stable sort is several times as quick."""
    return np.sort(times, kind="stable")


def distinct(times: Ints) -> Ints:
    """What `numpy.unique` gives, which is slower for times that are nearly in order."""
    times = in_order(times)
    return times[run_starts(times)]


def outer_first(lane: Ints, start: Ints, length: Ints) -> Ints:
    """The order of intervals by lane and start, with the longest first. Lengths are sorted only where they decide."""
    order = np.lexsort((start, lane))
    firsts, length = run_starts(lane[order], start[order]), length[order]
    if (wrong := ~firsts[1:] & (length[1:] > length[:-1])).any():
        run = np.cumsum(firsts)
        at = np.flatnonzero(np.isin(run, run[1:][wrong], kind="table"))
        order[at] = order[at[np.lexsort((-length[at], run[at]))]]
    return order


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
        times.sort(kind="stable")  # how many are open does not depend on which start goes with which end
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
    return np.searchsorted(in_order(start), times, "right") - np.searchsorted(in_order(end), times, "right")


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


def _cover(first: Ints, stop: Ints, length: int) -> Ints:
    """For each position, the last of the ranges `first:stop` that has it, or -1."""
    # Two blocks of 2**level positions cover a range, and each level hands its blocks down as halves. Painting every
    # position of every range would take quadratic time on a thousand tasks that queue together.
    top, levels = np.full(length, -1), np.frexp(np.maximum(stop - first, 0))[1] - 1
    for level in range(int(levels.max(initial=-1)), -1, -1):
        size, own = 1 << level, np.flatnonzero(levels == level)
        top[size:] = np.maximum(top[size:], top[:-size])
        np.maximum.at(top, first[own], own)
        np.maximum.at(top, stop[own] - size, own)
    return top


def uppermost(lane: Ints, start: Ints, end: Ints, ground: int = 0) -> tuple[Ints, Ints, Ints, Ints]:
    """Lay the intervals over each other in order, on the first `ground` of them.

    Returns the pieces of the others that stay in view: the interval, the ground under it or -1, the start and the end.
    """
    lanes, times = np.tile(lane, 2), np.concatenate((start, end))
    order = np.lexsort((times, lanes))
    is_new = run_starts(lanes[order], times[order])
    position = np.empty(len(times), np.int64)
    position[order] = np.cumsum(is_new) - 1
    times, (first, stop) = times[order[is_new]], np.split(position, 2)
    top, under = _cover(first[ground:], stop[ground:], len(times)), _cover(first[:ground], stop[:ground], len(times))
    changes = np.flatnonzero(run_starts(top, under))
    shown = np.flatnonzero(top[changes] >= 0)
    return top[changes[shown]] + ground, under[changes[shown]], times[changes[shown]], times[changes[shown + 1]]
