"""What changed between two recordings, and whether it is more than noise."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gputrace.analysis.statistics import Estimate, estimate, log_ns
from gputrace.analysis.table.selection import EVERYTHING, Selection, split_groups
from gputrace.analysis.table.table import PHASES, RESULTS, Label, Table
from gputrace.schema.record import AttributeValue

TIMES = ("total", *PHASES)

Verdict = Literal["slower", "faster", "same", "too_few", "unmeasured"]


class Metric(NamedTuple):
    phase: str  # one of TIMES
    statistic: str

    def __str__(self) -> str:
        return f"{self.phase}.{self.statistic}"


# Latency moves with the load and the neighbours; these two move with the model.
DEFAULT_GATES = (Metric("exec", "p50"), Metric("gpu", "p50"))
_ALWAYS = (Metric("total", "p50"), Metric("total", "p99"), *(Metric(phase, "p50") for phase in PHASES))


@dataclass(frozen=True, slots=True)
class Profile:
    """The counts and estimates of one model and action in one recording."""

    label: Label
    by_value: AttributeValue | None
    count: int
    failed: int
    estimates: Mapping[Metric, Estimate]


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

    @property
    def regression(self) -> bool:
        return any(change.regression for change in self.changes)


@dataclass(frozen=True, slots=True)
class Diff:
    fail_over: float
    gates: tuple[Metric, ...]
    groups: tuple[Comparison, ...]
    added: tuple[Profile, ...]
    removed: tuple[Profile, ...]

    @property
    def regression(self) -> bool:
        return any(group.regression for group in self.groups)


def profile(
    table: Table, gates: Collection[Metric] = DEFAULT_GATES, selection: Selection = EVERYTHING
) -> list[Profile]:
    """Reduce a recording to what a comparison needs, so that only one table is in memory at a time."""
    metrics = sorted({*_ALWAYS, *gates}, key=lambda metric: (TIMES.index(metric.phase), metric.statistic))
    rows = selection.rows(table)
    rows = rows[table.weight[rows] > 0]
    profiles = []
    for label, value, own in split_groups(table, rows[np.argsort(table.start_ns[rows], kind="stable")]):
        estimates = {}
        for metric in metrics:
            column = table.total_ns if metric.phase == "total" else table.phase_ns[metric.phase]
            if len(having := own[column[own] >= 0]):
                sample = column[having], table.weight[having], table.batch_size[having]
                estimates[metric] = estimate(*sample, metric.statistic)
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


def compare(
    before: Collection[Profile], after: Collection[Profile], gates: Collection[Metric], fail_over: float
) -> Diff:
    """Compare two recordings. A regression is a gated metric that grew by more than both `fail_over` and the noise."""
    old, new = ({(each.label, repr(each.by_value)): each for each in side} for side in (before, after))
    groups = []
    for key in filter(new.__contains__, old):
        was, now = old[key].estimates, new[key].estimates
        metrics = sorted({*was, *now}, key=lambda metric: (TIMES.index(metric.phase), metric.statistic))
        changes = (_change(metric, was.get(metric), now.get(metric), metric in gates, fail_over) for metric in metrics)
        groups.append(Comparison(old[key], new[key], tuple(changes)))
    added, removed = (tuple(a[key] for key in a if key not in b) for a, b in ((new, old), (old, new)))
    return Diff(fail_over, tuple(gates), tuple(groups), added, removed)
