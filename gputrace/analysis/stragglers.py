"""Find the rank that the others wait for.

A collective ends when the last rank has arrived, so the late rank is the one that spends least time in it. Only lengths
of time are compared, never the clocks of two ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.idle import part_numbers, steps_around
from gputrace.analysis.ranks import RankRow
from gputrace.analysis.table.table import ABSENT, TASK, Floats, Ints, Table
from gputrace.schema.causes import STEP_PARTS

_FEWEST_STEPS = 4  # after the first, which each rank begins when it is ready
_FEWEST_SAMPLED = 10
_COSTLY = 0.1  # of the time
_NOTICEABLE_NS = 500_000  # for each step
_ONE_SIDED = 0.7  # the net lateness, as a part of all the differences either way
_MANY_RANKS, _SPREADS = 16, 6  # among many, one is late by chance: it must be this many median deviations out
_IN_LOCKSTEP = 0.1
_AS_LATE = 0.8
_WAITING = ("collective", "device")

COMPUTING, UNRECORDED = "computing", "unrecorded"  # what a late rank may have done, besides the kinds of cause


@dataclass(frozen=True, slots=True)
class Straggler:
    rank: int
    also: tuple[int, ...]  # ranks that are nearly as late
    late_ns: float  # than the median of the others, in all
    share: float  # of the time
    steps: int | None  # that were compared; None for kernels
    inferred: bool  # from device times, as no collective was seen
    cause: Share | None  # on which it spent that much more than the others
    cause_ns: float  # how much more


class _Lateness(NamedTuple):
    at: int
    also: tuple[int, ...]
    late_ns: float


def _latest(waits: Floats, total_ns: float, least_ns: float, repeated: bool) -> _Lateness | None:
    """The late one, given a row of waits for each rank, with a column for each time that they met."""
    sums = waits.sum(axis=1)
    at = int(sums.argmin())
    others = np.delete(sums, at)
    usual = float(np.median(others))
    late_ns, each = usual - float(sums[at]), np.median(np.delete(waits, at, axis=0), axis=0) - waits[at]
    if late_ns < max(_COSTLY * total_ns, least_ns, 1) or each.sum() < _ONE_SIDED * np.abs(each).sum():
        return None
    if repeated and late_ns - each.max() < _COSTLY / 2 * total_ns:  # one late step does not make a straggler
        return None
    if len(sums) >= _MANY_RANKS and late_ns < _SPREADS * np.median(np.abs(others - usual)):
        return None
    also = [other for other in np.flatnonzero(usual - sums >= _AS_LATE * late_ns).tolist() if other != at]
    return _Lateness(at, tuple(also), late_ns)


def _excess(times: Sequence[dict[Share, float]], found: _Lateness) -> tuple[Share | None, float]:
    """The cause on which the late rank spent most beyond the others' median, if that explains half of its lateness."""
    by_subject: list[defaultdict[object, float]] = [defaultdict(float) for _ in times]
    for sums, own in zip(by_subject, times, strict=True):
        for cause, time_ns in own.items():
            sums[cause.subject] += time_ns
    others = [sums for at, sums in enumerate(by_subject) if at != found.at and at not in found.also]
    more = {
        cause: by_subject[found.at][cause.subject] - float(np.median([sums[cause.subject] for sums in others]))
        for cause in times[found.at]
        if cause.kind not in _WAITING
    }
    most = max(more, key=more.__getitem__, default=None)
    return (most, more[most]) if most and more[most] >= found.late_ns / 2 else (None, 0)


def _named(kind: str) -> Share:
    return Share(kind, None, None, 1.0, False)


def _common_steps(table: Table, ranks: Sequence[RankRow]) -> Ints:
    """The rows of the steps that every rank recorded, in a line for each rank."""
    keys, rows = [], []
    for rank in ranks:
        own = rank.step_rows[(table.step_number[rank.step_rows] > 1) & (table.weight[rank.step_rows] > 0)]
        own = own[np.lexsort((table.start_ns[own], table.step_number[own], table.label[own]))]
        rows.append(own)
        keys.append(table.label[own].astype(np.int64) << 40 | table.step_number[own])
    if table.weighted:  # each rank has sampled other steps, so as many of each one's are compared, from all of its run
        fewest = min(map(len, rows))
        return np.array([own[np.arange(fewest) * len(own) // max(1, fewest)] for own in rows])
    wanted, counts = np.unique(keys[0], return_counts=True)
    for each in keys[1:]:  # a number repeats where a job was restarted
        same = np.searchsorted(each, wanted, "right") - np.searchsorted(each, wanted) == counts
        wanted, counts = wanted[same], counts[same]
    return np.array([own[np.isin(each, wanted)] for own, each in zip(rows, keys, strict=True)])


def _device_times(causes: Causes, steps: Ints) -> tuple[Floats, Floats]:
    """The device time of each step's forward passes, and of its backward passes."""
    table = causes.table
    timed = np.flatnonzero((table.phase_ns["gpu"] >= 0) & (table.rank != ABSENT) & (table.parent != ABSENT))
    around = steps_around(causes, timed)
    timed, around = timed[around != ABSENT], around[around != ABSENT]
    forward = (table.kind[timed] == TASK) & (table.kind[table.parent[timed]] != TASK)
    backward = part_numbers(table, timed) == STEP_PARTS.index("backward")
    forward_ns, backward_ns = (
        np.bincount(around[own], table.phase_ns["gpu"][timed[own]], len(table))[steps].astype(float)
        for own in (forward, backward)
    )
    return forward_ns, backward_ns


def _among_steps(causes: Causes, ranks: Sequence[RankRow]) -> Straggler | None:
    table, stored = causes.table, causes.table.stored
    steps = _common_steps(table, ranks)
    if (count := steps.shape[1]) < (_FEWEST_SAMPLED if table.weighted else _FEWEST_STEPS):
        return None
    lengths = table.total_ns[steps].sum(axis=1)
    total_ns = float(np.median(lengths))
    is_collective = np.array([cause.kind == "collective" for cause in stored.causes], bool)[stored.cause]
    blocked = np.bincount(stored.rows, stored.time_ns * is_collective, len(table))[steps].astype(float)
    forward, backward = _device_times(causes, steps)
    measures = [blocked]
    # NCCL does not block the host: the wait lengthens backward on the stream, or forward where buffers are broadcast.
    # Ranks that wait for each other take equally long, and all have timed their work.
    if np.ptp(lengths) <= _IN_LOCKSTEP * total_ns and (both := (backward > 0).all(axis=0)).sum() >= 0.9 * count:
        measures += [backward * both, (forward + backward) * both]
    for waits in measures:
        if found := _latest(waits, total_ns, count * _NOTICEABLE_NS, repeated=True):
            break
    else:
        return None
    times = [
        {share: share.share * float(length) for share in causes.shares(own, np.ones(count), not table.estimated)}
        for own, length in zip(steps, lengths, strict=True)
    ]
    cause, cause_ns = _excess(times, found)
    if cause is None:
        cause, cause_ns = _excess([{_named(COMPUTING): float(own.sum())} for own in forward], found)
    # A rank with less to do also has short device times, and then waits in a collective outside its passes.
    if waits is not blocked and (cause is None or cause.kind == "unknown"):
        return None
    also = tuple(ranks[at].rank for at in found.also)
    share = min(1.0, found.late_ns / total_ns)
    return Straggler(ranks[found.at].rank, also, found.late_ns, share, count, waits is not blocked, cause, cause_ns)


def _profiled_times(rank: RankRow) -> dict[Share, float]:
    times: defaultdict[Share, float] = defaultdict(float)
    # Ranks end their last collective together, so a shorter trace is one that began later.
    times[_named(UNRECORDED)] = -rank.span_ns
    for device in rank.devices:
        times[_named(COMPUTING)] += device.overlap.compute_ns if device.overlap else 0
        for cause in device.idle_causes:
            times[cause] += cause.share * (device.idle_ns or 0)
    return times


def _among_kernels(table: Table, ranks: Sequence[RankRow]) -> Straggler | None:
    """The nth collective is the same one on each rank that ran equally many."""
    count = Counter(len(rank.collective_rows) for rank in ranks).most_common(1)[0][0]
    # The edge of a trace may cut off a few, and then only the totals compare.
    ranks = [rank for rank in ranks if abs(len(rank.collective_rows) - count) <= count // 10]
    if len(ranks) < 2:
        return None
    lengths = [table.spent_ns("gpu", rank.collective_rows).astype(float) for rank in ranks]
    if any(len(own) != count for own in lengths):
        lengths = [own.mean(keepdims=True) * count for own in lengths]
    total_ns = float(np.median([rank.span_ns for rank in ranks]))
    if not (found := _latest(np.array(lengths), total_ns, _NOTICEABLE_NS, repeated=False)):
        return None
    also, share = tuple(ranks[at].rank for at in found.also), min(1.0, found.late_ns / max(1, total_ns))
    doing = _excess([_profiled_times(rank) for rank in ranks], found)
    return Straggler(ranks[found.at].rank, also, found.late_ns, share, None, False, *doing)


def find_straggler(causes: Causes, ranks: Sequence[RankRow]) -> Straggler | None:
    if len(stepping := [rank for rank in ranks if len(rank.step_rows)]) > 1:
        return _among_steps(causes, stepping)
    if len(profiled := [rank for rank in ranks if len(rank.collective_rows)]) > 1:
        return _among_kernels(causes.table, profiled)
    return None
