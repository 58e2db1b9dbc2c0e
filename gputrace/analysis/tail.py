"""Where the slowest 1% of a group spent their time, and what they waited behind."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.intervals import overlap_ns
from gputrace.analysis.table.table import KEPT, Floats, Ints, Label, Table

TAIL_PHASES = ("queue", "prepare", "exec", "gpu_wait", "gpu", "async")  # the first wins a tie


@dataclass(frozen=True, slots=True)
class Blocker:
    """Work of one label, and the share of a wait that was spent behind it."""

    label: Label
    share: float
    place: str | None = None  # the executor, pool or stream, if it was only one


@dataclass(frozen=True, slots=True)
class Tail:
    phase: str
    share: float
    blocked_by: tuple[Blocker, ...]  # shares of queue plus gpu_wait, largest first
    phase_blocked_by: tuple[Blocker, ...]  # shares of `phase` alone
    noted_blocker: Blocker | None  # from the `blocker_*` attributes, which sampling does not thin out
    shares: Mapping[str, float]  # by the names in TAIL_PHASES; they add up to 1
    causes: tuple[Share, ...]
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


def slowest_percent(table: Table, rows: Ints, weight: Floats) -> tuple[Ints, Floats, bool]:
    """The rows of the tail, how many each stands for, and whether sampling left it whole. `weight` is a column."""
    weights, totals = weight[rows], table.total_ns[rows]
    wanted = max(1, math.ceil(round(float(weights.sum())) / 100))
    kept_slow = totals[table.kept[rows] == KEPT.index("slow")]
    # Every task beyond the threshold of `keep_slow` was exported, so there each stands for itself alone.
    threshold = int(kept_slow.min()) if len(kept_slow) else int(totals.max()) + 1
    rows = slowest_first(table, rows[(weights > 0) | (totals >= threshold)], wanted)
    weights = np.where(table.total_ns[rows] >= threshold, 1.0, weight[rows])
    weights = np.minimum(weights, wanted - (np.cumsum(weights) - weights))
    complete = not table.estimated or bool(len(kept_slow) and (weights <= 1).all())
    return rows[weights > 0], weights[weights > 0], complete


def _blockers(table: Table, blocks: Iterable[tuple[Ints, Floats, str | None]], waited_ns: float) -> tuple[Blocker, ...]:
    """Each label's share of a wait, largest first. A block gives labels, the time behind each, and their place."""
    blocked: dict[int, float] = defaultdict(float)
    places: dict[int, str | None] = {}
    for labels, blocked_ns, place in blocks if waited_ns > 0 else ():
        sums = np.bincount(labels, blocked_ns)
        for label in np.flatnonzero(sums).tolist():
            blocked[label] += float(sums[label])
            places[label] = place if place and places.get(label, place) == place else None
    blockers = [
        Blocker(table.labels[label], min(1.0, time / waited_ns), places[label]) for label, time in blocked.items()
    ]
    return tuple(sorted(blockers, key=lambda blocker: (-round(blocker.share, 12), blocker.label.order)))


def explain_tail(causes: Causes, group_rows: Ints) -> Tail | None:
    """Explain a group's slowest 1%. Returns `None` if the group was recorded only as the blocker of others."""
    blame, table = causes.blame, causes.table
    rows, weights, complete = slowest_percent(table, group_rows, table.weight)
    if not len(rows):
        return None
    spent = {phase: float((each * weights).sum()) for phase, each in exclusive_ns(table, rows).items()}
    phase = max(TAIL_PHASES, key=spent.__getitem__)
    total = float((table.total_ns[rows] * weights).sum())
    shares = {name: min(1.0, time / total) if total > 0 else 0.0 for name, time in spent.items()}

    waited = {wait: float((table.spent_ns(wait, rows) * weights).sum()) for wait in ("queue", "gpu_wait")}
    charges = list(blame.charges(rows, weights))
    blocks = [(table.label[each.rows], each.blocked_ns, each.place) for each in charges]
    in_phase = [block for block, each in zip(blocks, charges, strict=True) if each.phase == phase]
    noting = table.blocker[rows] >= 0
    noted = table.blocker[rows[noting]], table.blocker_ns[rows[noting]] * weights[noting], None
    return Tail(
        phase=phase,
        share=shares[phase],
        blocked_by=_blockers(table, blocks, sum(waited.values())),
        phase_blocked_by=_blockers(table, in_phase, waited.get(phase, 0)),
        noted_blocker=next(iter(_blockers(table, [noted], sum(waited.values()))), None),
        shares=shares,
        causes=causes.shares(rows, weights, complete),
        complete=complete,
        rows=rows,
    )
