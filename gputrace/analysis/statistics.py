"""Weighted means and percentiles, and how far they might be from those of another run of the same program."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.table.table import Floats, Ints

STATISTICS = {"p10": 0.1, "p50": 0.5, "p95": 0.95, "p99": 0.99, "mean": None}

_Z = 2.576  # 99%, two-sided
_FEWEST_BEYOND = 2.5  # independent values on each side of a percentile: 5 for a median, 250 for a p99
_FEWEST_SLICES, _MOST_SLICES = 4, 8
_IQR_IN_DEVIATIONS = 1.349
# Two runs differ in ways that neither shows alone: memory layout, clock speed, the timer's own cost.
_LEAST_SHARE, _LEAST_NS = 0.02, 500


@dataclass(frozen=True, slots=True)
class Figures:
    """The mean and percentiles of a time, in nanoseconds, over the `count` tasks that have it."""

    count: float
    mean: float
    p50: int
    p95: int
    p99: int
    max: int

    @property
    def sum(self) -> float:
        return self.mean * self.count


def quantiles(values: Ints, weights: Floats, shares: Sequence[float]) -> list[float]:
    """Weighted quantiles: what `numpy.quantile` would give if each value were repeated `weight` times."""
    wanted = np.asarray(shares) * max(weights.sum() - 1, 0)
    below = np.floor(wanted)
    if (weights == 1).all():  # far quicker
        at = np.array([below, below + 1], int)
        values = np.partition(values, np.minimum(at, len(values) - 1).ravel())
    else:
        order = np.argsort(values)
        values, at = values[order], np.searchsorted(np.cumsum(weights[order]), [below, below + 1], "right")
    low, high = values[np.minimum(at, len(values) - 1)]
    return list(map(float, low + (high - low) * (wanted - below)))


def figures(values: Ints, weights: Floats) -> Figures | None:
    """The figures of the values that are present and have weight, or `None` if there are none."""
    present = (values >= 0) & (weights > 0)
    if not present.any():
        return None
    values, weights = values[present], weights[present]
    count = float(weights.sum())
    p50, p95, p99 = map(round, quantiles(values, weights, (0.5, 0.95, 0.99)))
    return Figures(count, float((values * weights).sum()) / count, p50, p95, p99, int(values.max()))


@dataclass(frozen=True, slots=True)
class Estimate:
    """A statistic and its noise. `below` and `above` are margins on its logarithm, or `None` with too few values."""

    value_ns: float
    below: float | None = None
    above: float | None = None


def log_ns(value: float) -> float:
    return math.log(max(value, 1))


def _statistic(values: Ints, weights: Floats, share: float | None) -> float:
    return float(np.average(values, weights=weights)) if share is None else quantiles(values, weights, [share])[0]


def _sampling_bounds(values: Ints, weights: Floats, share: float | None, independent: float) -> list[float]:
    """The low end of the statistic's confidence interval, the statistic, and the high end."""
    if share is None:
        mean = _statistic(values, weights, None)
        margin = _Z * math.sqrt(np.average((values - mean) ** 2, weights=weights) / (independent - 1))
        return [max(mean - margin, float(values.min())), mean, mean + margin]
    margin = _Z * math.sqrt(share * (1 - share) / independent)
    return quantiles(values, weights, [max(0, share - margin), share, min(1, share + margin)])


def _drift(values: Ints, weights: Floats, share: float | None, cuts: int | list[int], sampling: float) -> float:
    """How much consecutive slices of the run differ, beyond what sampling explains, as a standard deviation."""
    if (slices := cuts if isinstance(cuts, int) else len(cuts) + 1) < _FEWEST_SLICES:
        return 0
    parts = zip(np.array_split(values, cuts), np.array_split(weights, cuts), strict=True)
    # Quartiles, so that a warm-up in the first slice does not hide a regression.
    low, high = np.quantile([log_ns(_statistic(*part, share)) for part in parts], [0.25, 0.75])
    return math.sqrt(max(0, ((high - low) / _IQR_IN_DEVIATIONS) ** 2 - slices * sampling**2))


def estimate(values: Ints, weights: Floats, batch_sizes: Ints, statistic: str) -> Estimate:
    """Estimate a statistic and its noise from `values`, which are in order of time."""
    # The members of a batch repeat one measurement.
    repeats = 1 + (np.maximum(batch_sizes, 1) - 1) / np.maximum(weights, 1)
    return estimate_among(values, weights, float(weights.sum() ** 2 / (weights**2 * repeats).sum()), statistic)


def estimate_among(
    values: Ints,
    weights: Floats,
    independent: float,
    statistic: str,
    *,
    firsts: Ints | None = None,
    least_share: float = _LEAST_SHARE,
) -> Estimate:
    """Estimate a statistic of values that are worth `independent` measurements.

    `firsts` is where each task's values begin, if a task has several. Those are in no order, so they stay together.
    """
    share, independent = STATISTICS[statistic], round(independent, 6)
    fewest = round(_FEWEST_BEYOND / (0.5 if share is None else min(share, 1 - share)))
    if independent < fewest:
        return Estimate(_statistic(values, weights, share))
    low, value, high = _sampling_bounds(values, weights, share, independent)
    below, above = log_ns(value) - log_ns(low), log_ns(high) - log_ns(value)
    slices = min(_MOST_SLICES, int(independent // (2 * fewest)))
    cuts: int | list[int] = slices
    if firsts is not None and slices:
        cuts = [int(part[0]) for part in np.array_split(firsts, min(slices, len(firsts)))[1:]]
    # The drift is not averaged over the slices: the next run may spend all its time where this one spent a slice.
    drift = 2 * _drift(values, weights, share, cuts, (below + above) / (2 * _Z))
    least = math.log1p(max(least_share, _LEAST_NS / max(value, 1)))
    return Estimate(value, math.hypot(below, drift, least), math.hypot(above, drift, least))
