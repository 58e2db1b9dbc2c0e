"""Where the slowest 1% of a group spent their time, and what they waited behind."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.intervals import overlap_ns
from gputrace.analysis.table.table import KEPT, Floats, Ints, Label, Table

TAIL_PHASES = ("queue", "prepare", "exec", "gpu_wait", "gpu", "async")  # the first wins a tie


@dataclass(frozen=True, slots=True)
class Cause:
    """Work of one label, and the share of a wait that was spent behind it."""

    label: Label
    share: float
    place: str | None = None  # the executor, pool or stream, if it was only one


@dataclass(frozen=True, slots=True)
class Tail:
    phase: str
    share: float
    blocked_by: tuple[Cause, ...]  # shares of queue plus gpu_wait, largest first
    phase_blocked_by: tuple[Cause, ...]  # shares of `phase` alone
    noted_blocker: Cause | None  # from the `blocker_*` attributes, which sampling does not thin out
    shares: Mapping[str, float]  # by the names in TAIL_PHASES; they add up to 1
    complete: bool  # sampling left out none of these tasks, nor what they waited behind
    rows: Ints = field(repr=False, compare=False)  # slowest first


def exclusive_ns(table: Table, rows: Ints) -> dict[str, Ints]:
    """Each task's total, divided among TAIL_PHASES: the stream's phases take the part of async that they cover."""
    spent = {phase: table.spent_ns(phase, rows) for phase in TAIL_PHASES}
    waiting = table.interval_ns("async", rows)
    for phase in ("gpu_wait", "gpu"):
        spent[phase] = overlap_ns(*table.interval_ns(phase, rows), *waiting)
        spent["async"] = spent["async"] - spent[phase]
    return spent


def slowest_first(table: Table, rows: Ints, count: int) -> Ints:
    """The `count` slowest rows. Ties go to the earlier task, so that the order of the files does not matter."""
    totals = table.total_ns[rows]
    if count < len(rows):
        rows = rows[totals >= np.partition(totals, -count)[-count]]
    return rows[np.lexsort((table.span_ids[rows], table.start_ns[rows], -table.total_ns[rows]))[:count]]


def _slowest_percent(table: Table, rows: Ints) -> tuple[Ints, Floats, bool]:
    """The tasks of the tail, how many each stands for, and whether `keep_slow` kept any."""
    weights, totals = table.weight[rows], table.total_ns[rows]
    wanted = max(1, math.ceil(round(float(weights.sum())) / 100))
    kept_slow = totals[table.kept[rows] == KEPT.index("slow")]
    # Every task beyond the threshold of `keep_slow` was exported, so there each stands for itself alone.
    threshold = int(kept_slow.min()) if len(kept_slow) else int(totals.max()) + 1
    rows = slowest_first(table, rows[(weights > 0) | (totals >= threshold)], wanted)
    weights = np.where(table.total_ns[rows] >= threshold, 1.0, table.weight[rows])
    weights = np.minimum(weights, wanted - (np.cumsum(weights) - weights))
    return rows[weights > 0], weights[weights > 0], bool(len(kept_slow))


class _Causes:
    def __init__(self, table: Table) -> None:
        self._labels = table.labels
        self._blocked_ns: dict[int, float] = defaultdict(float)
        self._places: dict[int, set[str]] = defaultdict(set)

    def add(self, labels: Ints, blocked_ns: Floats, place: str = "") -> None:
        sums = np.bincount(labels, blocked_ns)
        for label in np.flatnonzero(sums).tolist():
            self._blocked_ns[label] += float(sums[label])
            self._places[label].add(place)

    def shares_of(self, waited_ns: float) -> tuple[Cause, ...]:
        causes = [
            Cause(self._labels[label], min(1.0, blocked / waited_ns), min(places) or None if len(places) == 1 else None)
            for label, blocked in self._blocked_ns.items()
            if waited_ns > 0 and (places := self._places[label])
        ]
        return tuple(sorted(causes, key=lambda cause: (-round(cause.share, 12), cause.label.order)))


def explain_tail(blame: Blame, group_rows: Ints) -> Tail | None:
    """Explain a group's slowest 1%. Returns `None` if the group was recorded only as the blocker of others."""
    table = blame.table
    rows, weights, kept_slow = _slowest_percent(table, group_rows)
    if not len(rows):
        return None
    spent = {phase: float((each * weights).sum()) for phase, each in exclusive_ns(table, rows).items()}
    phase = max(TAIL_PHASES, key=spent.__getitem__)
    total = float((table.total_ns[rows] * weights).sum())
    shares = {name: min(1.0, time / total) if total > 0 else 0.0 for name, time in spent.items()}

    waited = {wait: float((table.spent_ns(wait, rows) * weights).sum()) for wait in ("queue", "gpu_wait")}
    overall, in_phase, noted = _Causes(table), _Causes(table), _Causes(table)
    for charges in blame.charges(rows, weights):
        for causes in (overall, in_phase) if charges.phase == phase else (overall,):
            causes.add(table.label[charges.rows], charges.blocked_ns, charges.place)
    noting = table.blocker[rows] >= 0
    noted.add(table.blocker[rows[noting]], table.blocker_ns[rows[noting]] * weights[noting])
    return Tail(
        phase=phase,
        share=shares[phase],
        blocked_by=overall.shares_of(sum(waited.values())),
        phase_blocked_by=in_phase.shares_of(waited.get(phase, 0)),
        noted_blocker=next(iter(noted.shares_of(sum(waited.values()))), None),
        shares=shares,
        complete=not table.estimated or (kept_slow and bool((weights <= 1).all())),
        rows=rows,
    )
