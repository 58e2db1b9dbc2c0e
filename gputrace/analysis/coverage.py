"""The time that a set of intervals covers, for measuring many others against it."""

import numpy as np

from gputrace.analysis.intervals import in_order
from gputrace.analysis.table.table import Ints


class Coverage:
    """The union of some intervals within a period."""

    def __init__(self, start: Ints, end: Ints, period: tuple[int, int]) -> None:
        # How many are open at an instant does not depend on which start goes with which end.
        start, end = (in_order(np.append(period[0], times.clip(*period))) for times in (start, end))
        opens = np.flatnonzero(np.append(True, start[1:] > end[:-1]))
        self._start, self._end = start[opens], end[np.append(opens[1:], len(end)) - 1]
        self._until_end = np.cumsum(self._end - self._start)
        self.period = period

    @property
    def total_ns(self) -> int:
        return int(self._until_end[-1])

    def uncovered_before(self, times: Ints) -> Ints:
        """A clock that starts with the period, and stands still during the intervals."""
        times = times.clip(*self.period)
        at = np.searchsorted(self._start, times, "right") - 1
        reading: Ints = np.maximum(times, self._end[at]) - self.period[0] - self._until_end[at]
        return reading
