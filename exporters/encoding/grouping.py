"""Gather encoded spans into requests and lines, with no step of Python for each span."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from typing import AnyStr


def by_resource(items: Sequence[tuple[AnyStr, AnyStr]]) -> Iterator[tuple[AnyStr, list[AnyStr]]]:
    """From pairs of a resource and spans, each stretch that has one resource."""
    for resource, stretch in groupby(items, itemgetter(0)):
        yield resource, list(map(itemgetter(1), stretch))


def runs(texts: Sequence[str], room: int) -> Iterator[list[str]]:
    """Stretches that fit the room with a character after each text. One text that is too long stands alone."""
    ends = list(accumulate(map(len, texts), initial=0))
    start = 0
    while start < len(texts):
        stop = bisect_right(ends, ends[start] + room) - 1
        while stop > start and ends[stop] - ends[start] + stop - start > room:
            stop -= 1
        stop = max(stop, start + 1)
        yield list(texts[start:stop])
        start = stop
