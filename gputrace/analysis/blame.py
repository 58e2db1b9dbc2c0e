"""Divide a task's wait among the holds on what it waited for, by the rule that `gputrace.core.holds` states."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gputrace.analysis import intervals
from gputrace.analysis.holds import EXECUTORS, SOURCES, STREAMS, Holds, HoldSource, pool_executors
from gputrace.analysis.intervals import NEVER, open_at, open_weight, run_starts, split_by
from gputrace.analysis.table.table import ABSENT, KEPT, Floats, Ints, Table

_ROUNDING_NS = 0.01


class Charges(NamedTuple):
    """The holds that some tasks waited behind in one phase, on one executor, pool or stream."""

    phase: str
    place: str
    rows: Ints
    blocked_ns: Floats
    held_ns: tuple[Ints, Ints]


class Place(NamedTuple):
    """An executor, a pool or a stream, with its holds by start."""

    name: str
    workers: int  # all that it ever had
    entries: Ints  # positions in the `Holds`
    existed_ns: Ints  # each hold shows that a worker existed from then until the hold's end
    start_ns: Ints
    end_ns: Ints
    reach_ns: Ints  # the latest end so far, which ascends even where holds overlap


class Blame:
    """Answers what any task of a table waited behind."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._holds = {source: source.holds(table) for source in SOURCES}
        self.on_executors, self.on_streams = self._holds[EXECUTORS], self._holds[STREAMS]
        self.pool_executors = pool_executors(table)
        # A sample hides the holds that show when a worker existed, unless `keep_slow` has kept them.
        self._thinned = table.estimated and not (table.kept > KEPT.index("error")).any()
        self._places = cache(lambda source: source.places(table))
        self.place = cache(self._place)

    def queues(self, rows: Ints) -> Ints:
        """A number for what each task queued for: its executor's, or, beyond the executors', its pool's."""
        return EXECUTORS.place_of(self.table, rows)

    def charges(self, rows: Ints, weights: Floats) -> Iterator[Charges]:
        """What many tasks waited behind, summed by hold."""
        for source in SOURCES:
            yield from self.charges_during(source, rows, *self.table.interval_ns(source.phase, rows), weights)

    def charges_during(
        self, source: HoldSource, rows: Ints, since: Ints, until: Ints, weights: Floats
    ) -> Iterator[Charges]:
        """What tasks waited behind during a part of each one's wait."""
        codes = source.place_of(self.table, rows)
        waited = np.flatnonzero((until > since) & (codes != ABSENT))
        for code, at in split_by(codes[waited]):
            own = waited[at]
            yield self._charge(source, self.place(source, code), since[own], until[own], weights[own])

    def _place(self, source: HoldSource, code: int) -> Place:
        holds, (name, resources) = self._holds[source], self._places(source)[code]
        codes = np.array(resources, holds.resource.dtype)
        entries = intervals.ranges(np.searchsorted(holds.resource, codes), np.searchsorted(holds.resource, codes + 1))
        existed, workers = _existed_since(holds, entries)
        order = np.argsort(holds.start_ns[entries], kind="stable")
        entries = entries[order].astype(np.int32)
        start, end = holds.start_ns[entries], holds.end_ns[entries]
        return Place(name, workers, entries, existed[order], start, end, np.maximum.accumulate(end))

    def _charge(self, source: HoldSource, place: Place, since: Ints, until: Ints, weights: Floats) -> Charges:
        first, stop = np.searchsorted(place.reach_ns, since, "right"), np.searchsorted(place.start_ns, until, "right")
        near = intervals.covered_positions(first, stop)
        start, end = place.start_ns[near], place.end_ns[near]
        if place.workers <= 1 or self._thinned:  # counting every worker throughout keeps a sample's shares lower bounds
            times = intervals.distinct(np.concatenate((since, until)))
            waiting = open_weight(times, since, until, weights) / max(1, place.workers)
        else:
            times, waiting = _waiting_per_worker(since, until, weights, place.existed_ns[near], start, end)
        blocked = intervals.integral(times, waiting, start, end)
        real = blocked > _ROUNDING_NS
        holds, entries = self._holds[source], place.entries[near[real]]
        blocked = blocked[real] * holds.part[entries]
        return Charges(source.phase, place.name, holds.cause[entries], blocked, (start[real], end[real]))


def _existed_since(holds: Holds, entries: Ints) -> tuple[Ints, int]:
    """The `Place.existed_ns` of these holds, and the number of their workers."""
    start, existed = holds.start_ns[entries], holds.end_ns[entries]
    counted = run_starts(holds.exec_of[holds.cause[entries]]) & (existed > start)  # a batch's parts are one worker
    idle = intervals.idle_since(holds.resource[entries[counted]], start[counted], existed[counted])
    existed[counted] = np.where(idle == NEVER, start[counted], idle)
    return existed, int((idle == NEVER).sum())


def _waiting_per_worker(
    since: Ints, until: Ints, weights: Floats, existed: Ints, start: Ints, end: Ints
) -> tuple[Ints, Floats]:
    """A step function of time: the sum, over the open waits, of each one's weight divided by its number of workers.

    A wait does not count a worker whose next hold begins after the wait's end. So each wait is cut into pieces where
    such a worker falls idle, and the pieces that leave out equally many workers are summed together.
    """
    by_end = np.argsort(until)
    first, stop = np.searchsorted(until[by_end], existed, "right"), np.searchsorted(until[by_end], start)
    wait = np.concatenate((np.arange(len(since)), by_end[intervals.ranges(first, stop)]))
    begin = np.maximum(np.concatenate((since, np.repeat(existed, np.maximum(stop - first, 0)))), since[wait])
    order = np.lexsort((begin, wait))
    wait, begin = wait[order], begin[order]
    finish = np.where(np.roll(run_starts(wait), -1), until[wait], np.roll(begin, -1))
    left_out = np.arange(len(wait)) - np.searchsorted(wait, wait)

    changes = intervals.in_order(np.concatenate((existed, end)))
    times = intervals.distinct(np.concatenate((changes[run_starts(open_at(changes, existed, end))], begin, until)))
    workers, waiting = open_at(times, existed, end), np.zeros(len(times))
    pieces = np.flatnonzero(finish > begin)
    for count, at in split_by(left_out[pieces]):
        own = pieces[at]
        waiting += open_weight(times, begin[own], finish[own], weights[wait[own]]) / np.maximum(workers - count, 1)
    return times, waiting
