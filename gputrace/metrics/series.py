"""Time series as plain data, so that those of several processes can be added up, and the limit on their number."""

from collections.abc import Iterable
from operator import add
from typing import TypeAlias

from gputrace.schema.metrics import BLOCKED_TIME, DROPPED, OTHER

Key: TypeAlias = tuple[str, ...]  # an instrument's name, then the value of each of its labels
Series: TypeAlias = dict[Key, list[int]]  # one figure; or a histogram's count for each bucket, and then its sum

MOST_PAIRS = 200  # of a model and an action
MOST_BLOCKERS = 2000  # combinations of such a pair with the pair that it waited behind


def add_to(series: Series, key: Key, figures: list[int]) -> None:
    series[key] = list(map(add, series[key], figures)) if key in series else figures


class LabelLimit:
    """Keeps the labels that came first, and folds the rest. A key is always folded the same way."""

    def __init__(self, pairs: Iterable[Iterable[str]] = (), blockers: Iterable[Iterable[str]] = ()) -> None:
        self.pairs = set(map(tuple, pairs))
        self.blockers = set(map(tuple, blockers))

    def fold(self, key: Key) -> Key:
        if key[0] == DROPPED.name:
            return key
        if not _admit(key[1:4], self.pairs, MOST_PAIRS):
            key = (*key[:2], OTHER, OTHER, *key[4:])
        if key[0] == BLOCKED_TIME.name and not _admit(key[1:], self.blockers, MOST_BLOCKERS):
            key = (*key[:4], OTHER, OTHER)
        return key


def _admit(labels: Key, admitted: set[Key], most: int) -> bool:
    if len(admitted) < most:
        admitted.add(labels)
    return labels in admitted
