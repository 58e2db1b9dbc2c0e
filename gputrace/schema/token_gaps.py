"""The gaps between a generation's tokens as a histogram with causes, and the text in which its span carries that."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping
from operator import sub
from typing import NamedTuple

from gputrace.schema.causes import Cause

# Those of the metric. Each is also an edge here, so that the metric counts every gap in its true bucket.
GAP_BOUNDS_NS = (
    *(10**3 * micros for micros in (500, 1000, 2500, 5000, 7500)),
    *(10**6 * millis for millis in (10, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 400, 500, 750)),
    *(10**6 * millis for millis in (1000, 1500, 2500, 5000, 10_000, 30_000, 60_000)),
)
# 48 to a decade. A bucket is read as its mean, so a percentile is within 5%, and as a rule within 2%.
_EDGES_NS = (*sorted({round(1000 * 10 ** (step / 48)) for step in range(480)} | {*GAP_BOUNDS_NS}), 1 << 63)
_LONG = 1.5  # times the lower quartile of the gaps around it
_MOST_LONG = 16  # in one call
_MOST_CAUSES = 16


class Bucket(NamedTuple):
    """Gaps of about one length."""

    gaps: int
    sum_ns: int
    shares: Mapping[Cause, float]  # of their time; what is left is unknown


class GapHistogram:
    """Each long gap has causes of its own. The usual ones share theirs, as they are too many to explain one by one."""

    __slots__ = ("long", "longest_ns", "usual", "usual_causes")

    def __init__(self) -> None:
        self.usual: dict[int, list[int]] = {}  # by bucket: the count and the sum
        self.usual_causes: Counter[Cause] = Counter()
        self.long: dict[int, tuple[int, int, Counter[Cause]]] = {}
        self.longest_ns = 0

    def add_usual(self, times_ns: list[int]) -> list[tuple[int, int]]:
        """Add the usual gaps between these times. Returns the start and end of the others, for `add_long`."""
        in_order = list(map(sub, times_ns[1:], times_ns))
        if not (gaps := sorted(in_order)):
            return []
        limit_ns = max(_LONG * gaps[len(gaps) // 4], gaps[-_MOST_LONG - 1] if len(gaps) > _MOST_LONG else 0)
        if gaps[-1] > self.longest_ns:  # the longest so far is explained too, even if it is usual
            self.longest_ns, limit_ns = gaps[-1], min(limit_ns, gaps[-1] - 1)
        first, usual = 0, bisect_right(gaps, limit_ns)
        while first < usual:
            bucket = bisect_left(_EDGES_NS, gaps[first])
            stop = bisect_right(gaps, _EDGES_NS[bucket], first, usual)
            totals = self.usual.setdefault(bucket, [0, 0])
            totals[0] += stop - first
            totals[1] += max(sum(gaps[first:stop]), 0)  # two threads may have noted their times out of order
            first = stop
        places: list[int] = []
        for at in range(usual, len(gaps)):
            places.append(in_order.index(gaps[at], places[-1] + 1 if places and gaps[at] == gaps[at - 1] else 0))
        return [(times_ns[at], times_ns[at + 1]) for at in places]

    def add_long(self, gap_ns: int, causes: Mapping[Cause, int], gaps: int = 1) -> None:
        """Add a long gap, or the sum of several of one length."""
        bucket = bisect_left(_EDGES_NS, gap_ns // gaps)
        count, sum_ns, times = self.long.get(bucket) or (0, 0, Counter())
        times.update(causes)
        if len(times) > 2 * _MOST_CAUSES:
            times = with_fewer_names(times, _MOST_CAUSES)
        self.long[bucket] = count + gaps, sum_ns + max(gap_ns, 0), times

    def merge(self, other: "GapHistogram") -> None:
        self.longest_ns = max(self.longest_ns, other.longest_ns)
        for bucket, (count, sum_ns) in other.usual.items():
            before = self.usual.get(bucket, (0, 0))
            self.usual[bucket] = [before[0] + count, before[1] + sum_ns]
        for count, sum_ns, times in other.long.values():
            self.add_long(sum_ns, times, count)

    def to_text(self) -> str | None:
        """Return JSON: the causes, the usual gaps' time by cause, their buckets, and the buckets of the long gaps."""
        if not self.usual and not self.long:
            return None
        every: Counter[Cause] = Counter()
        for count, _, times in self.long.values():  # by the time in one gap, as the longest gaps matter most
            every |= Counter({cause: time_ns // count for cause, time_ns in times.items()})
        named = {cause for cause, _ in every.most_common(_MOST_CAUSES)}
        named |= {cause for cause, _ in self.usual_causes.most_common(_MOST_CAUSES // 4)}
        numbers: dict[Cause, int] = {}

        def pairs(times: Mapping[Cause, int]) -> list[list[int]]:
            merged: Counter[int] = Counter()
            for cause, time_ns in times.items():
                if time_ns > 0:
                    merged[numbers.setdefault(cause if cause in named else Cause(cause.kind), len(numbers))] += time_ns
            return [[number, time_ns] for number, time_ns in merged.items()]

        shared, usual = pairs(self.usual_causes), [totals for _, totals in sorted(self.usual.items())]
        long = [[count, sum_ns, pairs(times)] for _, (count, sum_ns, times) in sorted(self.long.items())]
        return json.dumps([list(numbers), shared, usual, long], separators=(",", ":"))


def with_fewer_names(times: Counter[Cause], most: int) -> Counter[Cause]:
    """Keep the names of the largest causes, and only the kinds of the rest."""
    kept: Counter[Cause] = Counter()
    for at, (cause, time_ns) in enumerate(times.most_common()):
        kept[cause if at < most else Cause(cause.kind)] += time_ns
    return kept


def buckets_of(text: str) -> list[Bucket]:
    """Parse the result of `to_text`. Any other text has no buckets."""
    try:
        names, shared, usual, long = json.loads(text)
        causes = [Cause(str(kind), name and str(name), at and str(at), bool(guess)) for kind, name, at, guess in names]

        def shares(times: list[tuple[int, int]], whole_ns: int) -> dict[Cause, float]:
            whole_ns = max(whole_ns, sum(max(time_ns, 0) for _, time_ns in times), 1)
            return {causes[at]: time_ns / whole_ns for at, time_ns in times if 0 < time_ns <= whole_ns < 1 << 62}

        mix = shares(shared, sum(sum_ns for _, sum_ns in usual))
        buckets = [Bucket(int(count), int(sum_ns), mix) for count, sum_ns in usual]
        buckets += [Bucket(int(count), int(sum_ns), shares(times, sum_ns)) for count, sum_ns, times in long]
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError):
        return []
    return [bucket for bucket in buckets if 0 < bucket.gaps < 1 << 40 and 0 <= bucket.sum_ns < 1 << 62]


def totals_of(text: str) -> list[tuple[int, int]]:
    """The count and the sum of each bucket in the result of `to_text`, without the cost of dividing its causes."""
    _, _, usual, long = json.loads(text)
    return [(bucket[0], bucket[1]) for bucket in usual + long]
