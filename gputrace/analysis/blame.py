"""Divide a task's wait among the execs that held its executor or its stream meanwhile."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gputrace.analysis.holds import Holders, count_workers, executor_holders, stream_holders
from gputrace.analysis.intervals import covered_positions, split_by, weighted_overlap_ns
from gputrace.analysis.table.table import ABSENT, Floats, Ints, Table, shorten

Wait = Literal["queue", "gpu_wait"]

_ROUNDING_NS = 0.01


class Blocker(NamedTuple):
    """The exec of `row` (a task or a batch) accounts for `blocked_ns` of a task's wait in `phase`."""

    row: int
    blocked_ns: float
    phase: Wait


class Charges(NamedTuple):
    """What some tasks waited behind in one phase, on one executor, pool or stream."""

    phase: Wait
    place: str
    rows: Ints
    blocked_ns: Floats


@dataclass(frozen=True, eq=False, repr=False)
class _Place:
    """Where tasks wait. Its holders are `entries` of `holders`, by start."""

    name: str
    workers: int
    holders: Holders
    entries: Ints
    start_ns: Ints
    reach_ns: Ints  # the latest end so far, which ascends even where execs overlap


class Blame:
    """Answers what any task of a table waited behind."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.on_executors = executor_holders(table)
        self.on_streams = stream_holders(table)
        self.workers = count_workers(self.on_executors, len(table.executors))
        pooled = (table.pool != ABSENT) & (table.executor != ABSENT)
        pairs = np.unique(table.pool[pooled].astype(np.int64) << 32 | table.executor[pooled])
        self.pool_executors = {pool: pairs[at] & 0xFFFFFFFF for pool, at in split_by(pairs >> 32)}
        self._places: dict[tuple[Wait, int], _Place] = {}

    def queues(self, rows: Ints) -> Ints:
        """A number for what each task queued for: its executor's, or, beyond the executors', its pool's."""
        pools = self.table.pool[rows]
        return np.where(pools == ABSENT, self.table.executor[rows], pools + len(self.table.executors))

    def blockers(self, row: int) -> list[Blocker]:
        """What one task waited behind, longest first."""
        found = [
            Blocker(blocker, blocked_ns, charges.phase)
            for charges in self.charges(np.array([row]), np.ones(1))
            for blocker, blocked_ns in zip(charges.rows.tolist(), charges.blocked_ns.tolist(), strict=True)
        ]
        return sorted(found, key=lambda blocker: -blocker.blocked_ns)

    def charges(self, rows: Ints, weights: Floats) -> Iterator[Charges]:
        """What many tasks waited behind, summed by blocker."""
        waits: dict[Wait, Ints] = {"queue": self.queues(rows), "gpu_wait": self.table.stream[rows]}
        for phase, codes in waits.items():
            waited = np.flatnonzero((self.table.phase_ns[phase][rows] > 0) & (codes != ABSENT))
            for code, at in split_by(codes[waited]):
                if (phase, code) not in self._places:
                    self._places[phase, code] = self._place(phase, code)
                yield self._charge(phase, self._places[phase, code], rows[waited[at]], weights[waited[at]])

    def _place(self, phase: Wait, code: int) -> _Place:
        table, holders, lanes = self.table, self.on_executors, [code]
        if phase == "gpu_wait":
            name, workers, holders = str(table.streams[code]), 1, self.on_streams
        elif code < len(table.executors):
            name, workers = shorten(table.executors[code].name), int(self.workers[code])
        else:
            pool = code - len(table.executors)
            lanes = self.pool_executors.get(pool, np.empty(0, int)).tolist()
            name, workers = shorten(table.pools[pool]), max(1, int(self.workers[lanes].sum()))
        spans = [holders.in_lane(lane) for lane in lanes] or [slice(0, 0)]
        entries = np.concatenate([np.arange(span.start, span.stop, dtype=np.int32) for span in spans])
        entries = entries[np.argsort(holders.start_ns[entries], kind="stable")]
        reach = np.maximum.accumulate(holders.end_ns[entries])
        return _Place(name, workers, holders, entries, holders.start_ns[entries], reach)

    def _charge(self, phase: Wait, place: _Place, rows: Ints, weights: Floats) -> Charges:
        holders = place.holders
        since, until = self.table.interval_ns(phase, rows)
        first, stop = np.searchsorted(place.reach_ns, since, "right"), np.searchsorted(place.start_ns, until)
        entries = place.entries[covered_positions(first, stop)]
        start, end = holders.start_ns[entries], holders.end_ns[entries]
        blocked = weighted_overlap_ns(start, end, since, until, weights)
        real = blocked > _ROUNDING_NS
        entries = entries[real]
        return Charges(phase, place.name, holders.row[entries], blocked[real] * holders.part[entries] / place.workers)
