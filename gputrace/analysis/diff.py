"""What changed between two recordings, and whether it is more than noise."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.refusals import admitted
from gputrace.analysis.sentences import FEWEST_FOR_A_TAIL
from gputrace.analysis.statistics import Estimate, estimate, log_ns
from gputrace.analysis.steps import after_first
from gputrace.analysis.table.selection import EVERYTHING, Selection, split_groups
from gputrace.analysis.table.table import GROUP, PHASES, RESULTS, Ints, Label, Table
from gputrace.analysis.token_noise import estimate_first_token, estimate_gap
from gputrace.analysis.units import summarise_units
from gputrace.schema.record import AttributeValue

_OF_TOKENS = {"first_token": estimate_first_token, "token_gap": estimate_gap}
TIMES = ("total", *PHASES, *_OF_TOKENS)

Verdict = Literal["slower", "faster", "same", "too_few", "unmeasured"]


class Metric(NamedTuple):
    phase: str  # one of TIMES
    statistic: str

    def __str__(self) -> str:
        return f"{self.phase}.{self.statistic}"


# Latency moves with the load and the neighbours; these two move with the model.
DEFAULT_GATES = (Metric("exec", "p50"), Metric("gpu", "p50"))
UNIT_GATES = (Metric("total", "p50"),)  # a unit has no phases, and its p99 follows the load
_OF_UNITS = (Metric("total", "p50"), Metric("total", "p99"))
_ALWAYS = (
    *_OF_UNITS,
    *(Metric(phase, "p50") for phase in PHASES),
    *(Metric(time, statistic) for time in _OF_TOKENS for statistic in ("p50", "p99")),
)


@dataclass(frozen=True, slots=True)
class Profile:
    """The counts and estimates of one sort of task or unit in one recording."""

    label: Label
    by_value: AttributeValue | None
    count: int
    failed: int
    estimates: Mapping[Metric, Estimate]
    kind: str = "task"
    causes_ns: Mapping[str, Mapping[Share, float]] = field(default_factory=dict)  # a unit's means, in `all` and `tail`


class Growth(NamedTuple):
    """The cause that grew most, with its mean time in `all` of a unit's runs or in their `tail`."""

    cause: Share
    within: str
    before_ns: float
    after_ns: float


@dataclass(frozen=True, slots=True)
class Change:
    """How one metric differs between two recordings. `change`, `low` and `high` are shares: 0.3 is 30% slower."""

    metric: Metric
    before_ns: float | None
    after_ns: float | None
    verdict: Verdict
    gated: bool
    change: float | None = None
    low: float | None = None
    high: float | None = None
    regression: bool = False


@dataclass(frozen=True, slots=True)
class Comparison:
    before: Profile
    after: Profile
    changes: tuple[Change, ...]
    grew: Growth | None = None

    @property
    def regression(self) -> bool:
        return any(change.regression for change in self.changes)


@dataclass(frozen=True, slots=True)
class Diff:
    fail_over: float
    gates: tuple[Metric, ...]
    unit_gates: tuple[Metric, ...]
    groups: tuple[Comparison, ...]  # of units and of tasks
    added: tuple[Profile, ...]
    removed: tuple[Profile, ...]

    @property
    def regression(self) -> bool:
        return any(group.regression for group in self.groups)


def _unit_profiles(table: Table, gates: Collection[Metric], selection: Selection) -> list[Profile]:
    causes, profiles = Causes(Blame(table)), []
    for unit in summarise_units(causes, selection):
        if unit.total is None:
            continue
        rows = unit.rows[causes.members.weight[unit.rows] > 0]
        rows = rows[np.argsort(table.start_ns[rows], kind="stable")]
        sample = table.total_ns[rows], causes.members.weight[rows], table.batch_size[rows]
        tail_ns = float(table.total_ns[unit.tail.rows].mean())
        shares, mean_ns = unit.causes, unit.total.mean
        if unit.loop is not None:  # neither its start nor its end moves a step's median
            later = after_first(table, rows)
            weights = table.weight[later]
            shares = causes.shares(later, weights, not table.estimated)
            mean_ns = float(np.average(table.total_ns[later], weights=weights))
        causes_ns = {
            "all": {cause: cause.share * mean_ns for cause in shares},
            "tail": {cause: cause.share * tail_ns for cause in unit.tail.causes},
        }
        estimates = {metric: estimate(*sample, metric.statistic) for metric in {*_OF_UNITS, *gates}}
        profiles.append(Profile(unit.label, unit.by_value, unit.count, unit.failed, estimates, unit.kind, causes_ns))
    return profiles


def _estimate(table: Table, rows: Ints, metric: Metric) -> Estimate | None:
    """Estimate a metric of tasks that are in order of time, or return `None` if none has it."""
    if metric.phase in _OF_TOKENS:
        return _OF_TOKENS[metric.phase](table, rows, metric.statistic) if len(table.generations.figures) else None
    column = table.total_ns if metric.phase == "total" else table.phase_ns[metric.phase]
    if not len(rows := rows[column[rows] >= 0]):
        return None
    return estimate(column[rows], table.weight[rows], table.batch_size[rows], metric.statistic)


def profile(
    table: Table,
    gates: Collection[Metric] = DEFAULT_GATES,
    selection: Selection = EVERYTHING,
    unit_gates: Collection[Metric] = (),
) -> list[Profile]:
    """Reduce a recording to what a comparison needs, so that only one table is in memory at a time."""
    metrics = sorted({*_ALWAYS, *gates}, key=lambda metric: (TIMES.index(metric.phase), metric.statistic))
    rows = selection.rows(table)
    rows = rows[table.weight[rows] > 0]
    profiles = _unit_profiles(table, unit_gates, selection) if (table.kind >= GROUP).any() else []
    for label, value, own in split_groups(table, rows[np.argsort(table.start_ns[rows], kind="stable")]):
        timed = admitted(table, own)
        estimates = {metric: found for metric in metrics if (found := _estimate(table, timed, metric))}
        failed = own[table.result[own] == RESULTS.index("failed")]
        counts = round(float(table.weight[own].sum())), round(float(table.weight[failed].sum()))
        profiles.append(Profile(label, value, *counts, estimates))
    return sorted(profiles, key=lambda each: (each.label.order, str(each.by_value)))


def _change(metric: Metric, before: Estimate | None, after: Estimate | None, gated: bool, fail_over: float) -> Change:
    if before is None or after is None:
        values = before.value_ns if before else None, after.value_ns if after else None
        return Change(metric, *values, "unmeasured", gated)
    shift = log_ns(after.value_ns) - log_ns(before.value_ns)
    change = round(math.expm1(shift), 12)  # so that exactly the threshold is not beyond it
    if before.below is None or before.above is None or after.below is None or after.above is None:
        return Change(metric, before.value_ns, after.value_ns, "too_few", gated, change)
    low = math.expm1(shift - math.hypot(after.below, before.above))
    high = math.expm1(shift + math.hypot(after.above, before.below))
    verdict: Verdict = "slower" if low > 0 else "faster" if high < 0 else "same"
    regression = gated and verdict == "slower" and change > fail_over
    return Change(metric, before.value_ns, after.value_ns, verdict, gated, change, low, high, regression)


def _growth(before: Profile, after: Profile, changes: Collection[Change]) -> Growth | None:
    """The cause that grew most, if the unit became slower. A p99 that doubled counts even if it cannot be judged."""
    slower = {c.metric.statistic for c in changes if c.verdict == "slower"}
    if min(before.count, after.count) >= FEWEST_FOR_A_TAIL:
        slower |= {c.metric.statistic for c in changes if c.verdict == "too_few" and (c.change or 0) >= 1}
    if not slower or not after.causes_ns:
        return None
    within = "tail" if slower <= {"p95", "p99"} else "all"
    was = {cause.subject: time for cause, time in before.causes_ns[within].items()}
    growths = (
        Growth(cause, within, was.get(cause.subject, 0), time) for cause, time in after.causes_ns[within].items()
    )
    most = max(growths, key=lambda growth: growth.after_ns - growth.before_ns)
    return most if most.after_ns > most.before_ns else None


def compare(
    before: Collection[Profile],
    after: Collection[Profile],
    gates: Collection[Metric],
    fail_over: float,
    unit_gates: Collection[Metric] = (),
) -> Diff:
    """Compare two recordings. A regression is a gated metric that grew by more than both `fail_over` and the noise."""
    old, new = ({(each.kind, each.label, repr(each.by_value)): each for each in side} for side in (before, after))
    groups = []
    for key in filter(new.__contains__, old):
        was, now = old[key].estimates, new[key].estimates
        metrics = sorted({*was, *now}, key=lambda metric: (TIMES.index(metric.phase), metric.statistic))
        gated = gates if old[key].kind == "task" else unit_gates
        changes = tuple(_change(each, was.get(each), now.get(each), each in gated, fail_over) for each in metrics)
        groups.append(Comparison(old[key], new[key], changes, _growth(old[key], new[key], changes)))
    added, removed = (tuple(a[key] for key in a if key not in b) for a, b in ((new, old), (old, new)))
    unit_gates = unit_gates if not gates or any(group.after.kind != "task" for group in groups) else ()
    return Diff(fail_over, tuple(gates), tuple(unit_gates), tuple(groups), added, removed)
