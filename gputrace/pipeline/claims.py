"""Claims, each of which says that a cause fits a period of a span's time, and how overlapping ones are settled."""

import heapq
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from itertools import pairwise
from typing import Any, NamedTuple

from gputrace.schema.causes import UNKNOWN, Cause


class Rank(IntEnum):
    """The first wins. It is the order of the kinds, except that a busy loop does not delay work on another thread."""

    PAUSE = auto()
    GIL = auto()
    LOCK = auto()
    QUEUE = auto()
    CONTENDED_THREAD = auto()
    WORK = auto()
    CODE = auto()
    ON_THREAD = auto()
    CONTENDED_LOOP = auto()
    LOOP_TASK = auto()
    LOOP = auto()
    AWAITED_LOCK = auto()
    AWAITED_QUEUE = auto()
    AWAITED_WORK = auto()
    AWAITING = auto()
    CONTENDED = auto()
    START_UP = auto()
    SERVER = auto()  # before the server began it


class Claim(NamedTuple):
    start_ns: int
    end_ns: int
    rank: Rank
    cause: Cause
    waiter: Any = None  # a task or a thread call, if the period is a wait that has yet to be divided among its blockers


def settle(claims: Iterable[Claim], start_ns: int, end_ns: int) -> Iterator[Claim]:
    """Divide the period among the claims. Within a rank the later start wins, as a nested task's does."""
    waiting = sorted((c for c in claims if max(c.start_ns, start_ns) < min(c.end_ns, end_ns)), key=_start, reverse=True)
    times = sorted({start_ns, end_ns, *[time for c in waiting for time in c[:2] if start_ns < time < end_ns]})
    rest = Claim(start_ns, end_ns, Rank.SERVER, UNKNOWN)
    begun: list[tuple[int, int, int, Claim]] = []
    winner, since_ns = None, start_ns
    for now_ns, _ in pairwise(times):
        while waiting and waiting[-1].start_ns <= now_ns:
            claim = waiting.pop()
            heapq.heappush(begun, (claim.rank, -claim.start_ns, len(waiting), claim))
        while begun and begun[0][3].end_ns <= now_ns:
            heapq.heappop(begun)
        if (best := begun[0][3] if begun else rest) is not winner:
            if winner is not None:
                yield winner._replace(start_ns=since_ns, end_ns=now_ns)
            winner, since_ns = best, now_ns
    if winner is not None:
        yield winner._replace(start_ns=since_ns, end_ns=end_ns)


def _start(claim: Claim) -> int:
    return claim.start_ns


def overlap_ns(start_ns: int, end_ns: int, other_start_ns: int, other_end_ns: int) -> int:
    return max(0, min(end_ns, other_end_ns) - max(start_ns, other_start_ns))
