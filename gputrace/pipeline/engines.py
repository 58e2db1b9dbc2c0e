"""An engine's recent iterations as running totals, so that neither adding one nor asking about a period visits each."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from operator import sub
from statistics import median_low
from typing import NamedTuple

from gputrace.core.sites import Label
from gputrace.core.span import Span
from gputrace.core.worker import Worker
from gputrace.schema.causes import Cause, task_name

MOST_KEPT = 8192  # iterations of one label; half are dropped at a time

_MOST_LABELS = 16
_MOST_NAMED = 128
_MOST_SUMS = 32
_RECENT = 15
_FEWEST_RATES = 4
_SLOWEST_RATE = 4  # times the usual time for a token


class Periods:
    """Periods in order that do not overlap, with the running total of their lengths."""

    def __init__(self) -> None:
        self.starts, self.ends, self._totals = array("q"), array("q"), array("q", [0])

    def add(self, start_ns: int, end_ns: int) -> None:
        self.starts.append(start_ns)
        self.ends.append(end_ns)
        self._totals.append(self._totals[-1] + end_ns - start_ns)

    def overlapping(self, start_ns: int, end_ns: int) -> tuple[int, int]:
        return bisect_right(self.ends, start_ns), bisect_left(self.starts, end_ns)

    def within_ns(self, start_ns: int, end_ns: int) -> int:
        starts, ends = self.starts, self.ends
        if start_ns >= end_ns or not ends or ends[-1] <= start_ns:
            return 0
        first, stop = bisect_right(ends, start_ns), bisect_left(starts, end_ns)
        if first >= stop:
            return 0
        before_ns, after_ns = start_ns - starts[first], ends[stop - 1] - end_ns
        outside_ns = (before_ns if before_ns > 0 else 0) + (after_ns if after_ns > 0 else 0)
        return self._totals[stop] - self._totals[first] - outside_ns

    def drop(self, count: int) -> None:
        del self.starts[:count], self.ends[:count], self._totals[:count]


class Prefill(NamedTuple):
    """The part of an iteration that one task's prompt took."""

    cause: Cause
    task_id: int
    spans: tuple[Span, ...]  # the task's and the iteration's, if `keep_slow` may want them


class PrefillSums(NamedTuple):
    by_cause: dict[Cause, int]
    by_task: dict[int, list[tuple[Cause, int]]]


class Series:
    """An engine's iterations of one label. A task is a member from one that it joins until one that lacks it."""

    def __init__(self, label: Label) -> None:
        self.label = label
        self.as_cause = Cause("queue", task_name(*label))  # of the time of a task that sat these out
        self.periods = Periods()  # less their prefills
        self.spans: deque[Span] = deque(maxlen=MOST_KEPT // 4)  # the latest, which `keep_slow` may want
        self.members: set[Span] = set()
        self.listed: Sequence[Span] = ()  # the same, as an iteration gave them; empty once one has left
        self.prefilling: set[Span] = set()  # of the members
        self.sampled_members = 0
        self.latest: Span | None = None
        self.held_until_ns = 0  # the end of the latest on the host, of prompts alone too
        # Running totals for a member of the usual size.
        self.count, self.busy_ns, self.device_ns = 0, 0.0, 0.0
        self._decodes_ns: deque[int] = deque(maxlen=_RECENT)
        self._token_rates_ns: deque[float] = deque(maxlen=_RECENT)

    def note_decode(self, length_ns: int) -> None:
        self._decodes_ns.append(length_ns)

    def added_by_prefill_ns(self, length_ns: int, share: float, tokens: int | None) -> int:
        """Estimate what prompts added to an iteration in which others decoded. They had `share` of its `tokens`."""
        added_ns = length_ns - median_low(self._decodes_ns) if self._decodes_ns else length_ns * share
        if tokens:  # a short prompt is not to blame for an iteration that was slow for another reason
            added_ns = min(added_ns, length_ns * share)
            if len(self._token_rates_ns) >= _FEWEST_RATES:
                added_ns = min(added_ns, _SLOWEST_RATE * median_low(self._token_rates_ns) * tokens * share)
            elif self._decodes_ns:  # a prompt's token costs no more than a whole iteration of decoding
                added_ns = min(added_ns, median_low(self._decodes_ns) * tokens * share)
            self._token_rates_ns.append(length_ns / tokens)
        return max(round(added_ns), 0)


class Engine:
    """What runs iterations one after another. Where they overlap on the host, each counts from the end of the last."""

    def __init__(self) -> None:
        self.series: dict[Label, Series] = {}
        self.prefill_periods, self.prefills = Periods(), list[Prefill]()
        self._prefill_sums: dict[tuple[int, int], PrefillSums] = {}  # by the period that their prefills cover
        self.end_ns = 0  # of the iterations that are entered
        self.worker: Worker | None = None  # these six are of the latest that was added
        self.runner: int | None = None
        self.latest_members: set[Span] = set()
        self.model: str | None = None
        self.latest_ns = self.host_end_ns = 0
        self.has_tokens = False  # without any, its tasks are steps of something else, and none is prefilling
        self.undecided: Span | None = None  # an iteration that waits to see which of its tasks produce a token

    def series_of(self, label: Label) -> Series:
        if label not in self.series and len(self.series) >= _MOST_LABELS:
            label = None, None
        return self.series.get(label) or self.series.setdefault(label, Series(label))

    def add_prefill(self, start_ns: int, end_ns: int, prefill: Prefill) -> None:
        if len(self.prefills) >= MOST_KEPT // 2:
            self.prefill_periods.drop(MOST_KEPT // 4)
            del self.prefills[: MOST_KEPT // 4]
        self.prefill_periods.add(start_ns, end_ns)
        self.prefills.append(prefill)

    def prefills_in(self, start_ns: int, end_ns: int) -> Iterator[tuple[Prefill, int]]:
        """The prefills in a period, each with its time there. Of very many, it gives the latest."""
        periods = self.prefill_periods
        first, stop = periods.overlapping(start_ns, end_ns)
        first = max(first, stop - _MOST_NAMED)
        starts, ends = periods.starts[first:stop], periods.ends[first:stop]
        if starts:
            starts[0], ends[-1] = max(starts[0], start_ns), min(ends[-1], end_ns)
        return zip(self.prefills[first:stop], map(sub, ends, starts), strict=True)

    def prefill_sums(self, start_ns: int, end_ns: int) -> PrefillSums:
        """The times of `prefills_in` a period that has some. The tasks of a batch all ask about the same ones."""
        periods = self.prefill_periods
        first, stop = periods.overlapping(start_ns, end_ns)
        covered = max(periods.starts[max(first, stop - _MOST_NAMED)], start_ns), min(periods.ends[stop - 1], end_ns)
        if (sums := self._prefill_sums.get(covered)) is None:
            if len(self._prefill_sums) >= _MOST_SUMS:
                self._prefill_sums.clear()
            by_cause, by_task = sums = self._prefill_sums[covered] = PrefillSums({}, {})
            for (cause, task_id, _), time_ns in self.prefills_in(start_ns, end_ns):
                by_cause[cause] = by_cause.get(cause, 0) + time_ns
                by_task.setdefault(task_id, []).append((cause, time_ns))
        return sums
