"""Weighted means and percentiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.table.table import Floats, Ints


@dataclass(frozen=True, slots=True)
class Figures:
    """Nanoseconds, over the `count` tasks that have the value."""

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
    """As `numpy.quantile` would give if each value were repeated `weight` times."""
    wanted = np.asarray(shares) * max(weights.sum() - 1, 0)
    below = np.floor(wanted)
    if (weights == 1).all():  # far quicker
        values, at = np.sort(values), np.array([below, below + 1], int)
    else:
        order = np.argsort(values)
        values, at = values[order], np.searchsorted(np.cumsum(weights[order]), [below, below + 1], "right")
    low, high = values[np.minimum(at, len(values) - 1)]
    return list(map(float, low + (high - low) * (wanted - below)))


def figures(values: Ints, weights: Floats) -> Figures | None:
    """`None` if no task that counts has the value."""
    present = (values >= 0) & (weights > 0)
    if not present.any():
        return None
    values, weights = values[present], weights[present]
    count = float(weights.sum())
    p50, p95, p99 = map(round, quantiles(values, weights, (0.5, 0.95, 0.99)))
    return Figures(count, float((values * weights).sum()) / count, p50, p95, p99, int(values.max()))
