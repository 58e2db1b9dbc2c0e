"""The gaps between a generation's tokens as a histogram with causes, and the text in which its span carries that."""

import json
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter, sub
from typing import NamedTuple, TypeAlias

from gputrace.native.twins import bind, twin
from gputrace.schema.causes import Cause, add_times, compact_json

# Those of the metric. Each is also an edge here, so that the metric counts every gap in its true bucket.
GAP_BOUNDS_NS = (
    *(10**3 * micros for micros in (500, 1000, 2500, 5000, 7500)),
    *(10**6 * millis for millis in (10, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 400, 500, 750)),
    *(10**6 * millis for millis in (1000, 1500, 2500, 5000, 10_000, 30_000, 60_000)),
)
# 48 to a decade. A bucket is read as its mean, so a percentile is within 5%, and as a rule within 2%.
_EDGES_NS = (*sorted({round(1000 * 10 ** (step / 48)) for step in range(480)} | {*GAP_BOUNDS_NS}), 1 << 63)
_BUCKETS_IN_A_CLASS = 8  # of long gaps, which share their causes
_CLASS_ENDS_NS = (*_EDGES_NS[_BUCKETS_IN_A_CLASS - 1 :: _BUCKETS_IN_A_CLASS], _EDGES_NS[-1])
_LONG, _LONG_NS = 1.5, 1_000_000  # times the lower quartile of the gaps around it, and beyond that
_STALL_NS, _MOST_STALLS = 50_000_000, 16  # beyond that quartile, each gap is explained, up to so many at a time
_MOST_CAUSES = 16

# Not a list, whose ints would lie far apart in memory, between those of the other tasks in their iterations.
TokenTimes: TypeAlias = "array[int]"
Buckets = dict[int, list[int]]  # by number: the count and the sum


class Bucket(NamedTuple):
    """Gaps of about one length."""

    gaps: int
    sum_ns: int
    shares: Mapping[Cause, float]  # of their time; what is left is unknown


class LongGap(NamedTuple):
    """A gap to explain. Its causes stand for those of `sum_ns` of gaps of about its length."""

    start_ns: int
    end_ns: int
    sum_ns: int


class GapHistogram:
    """Long gaps have causes by their length. The usual ones share theirs, as they are too many to explain."""

    __slots__ = ("long", "long_causes", "longest_ns", "usual", "usual_causes")

    def __init__(self) -> None:
        self.usual: Buckets = {}
        self.long: Buckets = {}
        self.usual_causes: dict[Cause, int] = {}
        self.long_causes: dict[int, dict[Cause, int]] = {}  # by class
        self.longest_ns = 0

    def add(self, times_ns: TokenTimes) -> list[LongGap]:
        """Count the gaps between these times, and return those to give to `explain`."""
        if len(times_ns) < 2:
            return []
        quartile_ns, longest_ns = _quartile_and_longest(times_ns)
        limit_ns = max(int(_LONG * quartile_ns), quartile_ns + _LONG_NS)
        if longest_ns > _LONG * self.longest_ns:  # so that the longest of a slow patch has causes of its own
            limit_ns = min(limit_ns, longest_ns - 1)
        if longest_ns > self.longest_ns:
            self.longest_ns = longest_ns
        positions = _count_gaps(times_ns, limit_ns, self.usual, self.long)
        return _to_explain(times_ns, positions, quartile_ns + _STALL_NS) if positions else []

    def explain(self, gap: LongGap, times_ns: Mapping[Cause, int]) -> float:
        """Note the causes of a long gap. Returns how many gaps of its length it stands for."""
        length_ns = gap.end_ns - gap.start_ns
        gaps, number = gap.sum_ns / max(length_ns, 1), _class_of(length_ns)
        self.long_causes[number] = add_times(self.long_causes.get(number, {}), times_ns, gaps)
        return gaps

    def merge(self, other: "GapHistogram") -> None:
        """Add the counts of a histogram that has no causes."""
        self.longest_ns = max(self.longest_ns, other.longest_ns)
        for ours, theirs in ((self.usual, other.usual), (self.long, other.long)):
            for bucket, (count, sum_ns) in theirs.items():
                before = ours.get(bucket, (0, 0))
                ours[bucket] = [before[0] + count, before[1] + sum_ns]

    def to_text(self) -> str | None:
        """Return JSON: the causes, and then for each class of gaps their time by cause and their buckets."""
        classes = [(self.usual_causes, [self.usual[number] for number in sorted(self.usual)])] if self.usual else []
        for number, buckets in groupby(sorted(self.long.items()), lambda item: item[0] // _BUCKETS_IN_A_CLASS):
            classes.append((self.long_causes.get(number, {}), [totals for _, totals in buckets]))
        numbers: dict[Cause, int] = {}
        rows = []
        for times_ns, totals in reversed(classes):  # the longest gaps have the first claim on a name
            mix: dict[int, int] = {}
            for cause, time_ns in sorted(times_ns.items(), key=itemgetter(1), reverse=True):
                named = cause if cause in numbers or len(numbers) < _MOST_CAUSES else Cause(cause.kind)
                if time_ns > 0:
                    number = numbers.setdefault(named, len(numbers))
                    mix[number] = mix.get(number, 0) + time_ns
            rows.append([list(mix.items()), totals])
        return compact_json([list(numbers), rows]) if rows else None


def _class_of(gap_ns: int) -> int:
    return bisect_left(_EDGES_NS, gap_ns) // _BUCKETS_IN_A_CLASS


def _to_explain(times_ns: TokenTimes, positions: list[int], stall_ns: int) -> list[LongGap]:
    """Of the long gaps at these positions: each stall, and for every class of the rest the one in its middle."""
    if len(positions) == 1:
        start_ns, end_ns = times_ns[positions[0]], times_ns[positions[0] + 1]
        return [LongGap(start_ns, end_ns, end_ns - start_ns)]
    gaps, by_length = zip(*sorted([(times_ns[at + 1] - times_ns[at], at) for at in positions]), strict=True)
    first, stalls, found = 0, max(bisect_right(gaps, stall_ns), len(gaps) - _MOST_STALLS), []
    while first < len(gaps):
        stop = (
            first + 1 if first >= stalls else bisect_right(gaps, _CLASS_ENDS_NS[_class_of(gaps[first])], first, stalls)
        )
        at = by_length[(first + stop) // 2]
        found.append(LongGap(times_ns[at], times_ns[at + 1], sum(gaps[first:stop])))
        first = stop
    return found


@twin
def _quartile_and_longest(times_ns: TokenTimes, /) -> tuple[int, int]:
    """The lower quartile of the gaps between these times, and the longest."""
    gaps = sorted(map(sub, times_ns[1:], times_ns))
    return gaps[len(gaps) // 4], gaps[-1]


@twin
def _count_gaps(times_ns: TokenTimes, limit_ns: int, usual: Buckets, long: Buckets, /) -> list[int]:
    """Count the gaps up to the limit as usual and the others as long, and return the positions of those."""
    in_order = list(map(sub, times_ns[1:], times_ns))
    gaps = sorted(in_order)
    _count(usual, gaps, 0, first := bisect_right(gaps, limit_ns))
    _count(long, gaps, first, len(gaps))
    return [at for at, gap_ns in enumerate(in_order) if gap_ns > limit_ns] if first < len(gaps) else []


def _count(buckets: Buckets, gaps: list[int], first: int, end: int) -> None:
    while first < end:
        bucket = bisect_left(_EDGES_NS, gaps[first])
        stop = bisect_right(gaps, _EDGES_NS[bucket], first, end)
        if (totals := buckets.get(bucket)) is None:
            totals = buckets[bucket] = [0, 0]
        totals[0] += stop - first
        totals[1] += sum(gaps[first:stop]) if bucket else 0  # two threads may have noted their times out of order
        first = stop


def buckets_of(text: str) -> list[Bucket]:
    """Parse the result of `to_text`. The buckets of a class have one `shares` between them. Any other text has none."""
    buckets = []
    try:
        names, classes = json.loads(text)
        causes = [Cause(str(kind), name and str(name), at and str(at), bool(guess)) for kind, name, at, guess in names]
        for mix, totals in classes:
            whole_ns = max(sum(sum_ns for _, sum_ns in totals), sum(max(time_ns, 0) for _, time_ns in mix), 1)
            shares = {causes[at]: time_ns / whole_ns for at, time_ns in mix if 0 < time_ns <= whole_ns < 1 << 62}
            buckets += [Bucket(int(count), int(sum_ns), shares) for count, sum_ns in totals]
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError):
        return []
    return [bucket for bucket in buckets if 0 < bucket.gaps < 1 << 40 and 0 <= bucket.sum_ns < 1 << 62]


def totals_of(text: str) -> list[tuple[int, int]]:
    """The count and the sum of each bucket in the result of `to_text`, without the cost of dividing its causes."""
    return [(count, sum_ns) for _, totals in json.loads(text)[1] for count, sum_ns in totals]


bind(GAP_EDGES=array("q", _EDGES_NS[:-1]).tobytes())
