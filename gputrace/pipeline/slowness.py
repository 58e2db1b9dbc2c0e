"""Which tasks `keep_slow` calls slow."""

from array import array

from gputrace.core.buffer import OTHER
from gputrace.core.sites import Label

_HISTORY = 4096
_MOST_LABELS = 256


class _Percentile:
    """A percentile of the latest tasks of one model and action, worked out again now and then."""

    __slots__ = ("due", "limit_ns", "seen", "totals")

    def __init__(self) -> None:
        self.totals = array("q")
        self.seen = self.due = self.limit_ns = 0

    def update(self, share: float) -> None:
        del self.totals[:-_HISTORY]
        # Rounded down, to keep a task too many and not one too few.
        self.limit_ns = sorted(self.totals)[int(share * (len(self.totals) - 1))]
        self.due = self.seen + min(self.seen // 4, _HISTORY // 4)


class Slowness:
    def __init__(self, keep_slow: float | str) -> None:
        self.setting = keep_slow
        self._share = float(keep_slow[1:]) / 100 if isinstance(keep_slow, str) else None
        self._limit_ns = 0 if isinstance(keep_slow, str) else round(keep_slow * 1e9)
        self._percentiles: dict[Label, _Percentile] = {}

    def is_slow(self, label: Label, total_ns: int) -> bool:
        """Whether a task is slow. Ask for every task, as each one also moves the percentile."""
        if self._share is None:
            return total_ns >= self._limit_ns
        percentile = self._percentiles.get(label)
        if percentile is None:
            key = label if len(self._percentiles) < _MOST_LABELS else (OTHER, OTHER)
            percentile = self._percentiles.setdefault(key, _Percentile())
        slow = total_ns > percentile.limit_ns
        percentile.totals.append(total_ns)
        percentile.seen += 1
        if percentile.seen > percentile.due:
            percentile.update(self._share)
        return slow
