"""What stopped an engine's thread, and what that was seen to do outside its iterations."""

from __future__ import annotations

import time
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import TYPE_CHECKING

from gputrace.core import pauses
from gputrace.core.worker import Worker
from gputrace.pipeline.claims import Claim, Rank, settle
from gputrace.pipeline.evidence import recent_gil_holds

if TYPE_CHECKING:
    from gputrace.probes.watchdog import Watchdog

Observed = tuple[list[Claim], list[Claim]]  # the stops and the doings; each list is in order and has no overlap

_LONG_HOLD = 3.5  # times `stall_after`, which is more than one look stands for
_START, _END = attrgetter("start_ns"), attrgetter("end_ns")


class EngineObservations:
    """All the tasks of an engine ask about much the same time, so its claims are settled once for them all."""

    def __init__(self) -> None:
        self.watchdog: Watchdog | None = None
        self._settled: dict[Worker | None, tuple[int, int, list[Claim], list[Claim]]] = {}  # with their period

    def refresh(self) -> None:
        """Take in what the probes have found since."""
        self._settled.clear()

    def overlapping(self, start_ns: int, end_ns: int, worker: Worker | None) -> Observed:
        """The claims that overlap a period. The first and the last of a list may reach beyond it."""
        known = self._settled.get(worker)
        if known is None or start_ns < known[0] or end_ns > known[1]:
            # Each miss doubles the period, so there are few.
            since_ns = start_ns if known is None else min(start_ns, 2 * known[0] - known[1])
            until_ns = max(end_ns, time.monotonic_ns())
            known = self._settled[worker] = since_ns, until_ns, *self._settle(since_ns, until_ns, worker)
        _, _, stops, doings = known
        return stops and _overlapping(stops, start_ns, end_ns), doings and _overlapping(doings, start_ns, end_ns)

    def _settle(self, start_ns: int, end_ns: int, worker: Worker | None) -> Observed:
        stops = [
            Claim(pause.start_ns, pause.end_ns, Rank.PAUSE, pause.cause)
            for pause in pauses.since(start_ns)
            if pause.worker in (None, worker)
        ]
        if worker is None or (dog := self.watchdog) is None:
            return _settled(stops, start_ns, end_ns), []
        stops += [
            Claim(hold.wait.start_ns, hold.wait.end_ns, Rank.GIL, hold.cause)
            for hold in recent_gil_holds(dog, start_ns, end_ns)
            if hold.wait.is_one_call and hold.ident not in (None, worker.ident)
        ]
        seen = list(dog.engines.get(worker, ()))
        # A sighting stands for the time up to the next look; the iterations around it take their own time first.
        doings = [
            Claim(each.first_ns, each.last_ns + dog.stall_ns, Rank.CODE, each.cause)
            for each in seen[bisect_left(seen, start_ns - dog.stall_ns, key=lambda each: each.last_ns) :]
            if each.cause is not None
        ]
        # Another coroutine that holds the loop for long also delays the end of an iteration that awaits.
        stops += [
            claim
            for claim in doings
            if claim.cause.kind == "event_loop" and claim.end_ns - claim.start_ns > _LONG_HOLD * dog.stall_ns
        ]
        return _settled(stops, start_ns, end_ns), _settled(doings, start_ns, end_ns)


def _settled(claims: list[Claim], start_ns: int, end_ns: int) -> list[Claim]:
    return [claim for claim in settle(claims, start_ns, end_ns) if claim.rank != Rank.SERVER] if claims else []


def _overlapping(claims: list[Claim], start_ns: int, end_ns: int) -> list[Claim]:
    return claims[bisect_right(claims, start_ns, key=_END) : bisect_left(claims, end_ns, key=_START)]
