"""Divide each step of a training loop among its causes."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from gputrace.core import pauses
from gputrace.core.loops import Loop
from gputrace.core.span import STEP_KINDS
from gputrace.pipeline.claims import Claim, Rank, settle
from gputrace.process.logs import guarded
from gputrace.schema.causes import UNKNOWN, Cause

if TYPE_CHECKING:
    from gputrace.capture.steps import StepSpan

_DEVICE, _CODE = Cause("device"), Cause("code")
_MOST_PLACES = 256
_RECENT_LOOKS = 16


class _LoopHistory:
    def __init__(self) -> None:
        self.busy: list[Claim] = []  # when its streams ran the last step's work, which may go on in the next
        # What was seen in earlier gaps between parts, by the part before each and by its length.
        self.seen: dict[Hashable, deque[Cause]] = {}


class Steps:
    """Only the writer uses it."""

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Loop, _LoopHistory] = WeakKeyDictionary()

    def add(self, spans: Sequence[Any]) -> None:
        for span in spans:
            if span.kind in STEP_KINDS and span.loop is not None:
                span.times_ns = guarded(self._divide, span, span.loop)
                span.loop, span.timeline = None, ([], {}, 0)

    def _divide(self, step: StepSpan, loop: Loop) -> dict[Cause, int]:
        history = self._histories.get(loop) or self._histories.setdefault(loop, _LoopHistory())
        segments, times, until_ns = step.timeline
        start_ns, end_ns = step.enqueued_ns or 0, step.ended_ns or 0
        if times:
            times[_CODE] = until_ns - start_ns - sum(times.values())
            start_ns = until_ns
        # Loading data holds nothing up while the device is still busy, so that time is the device's.
        claims = [Claim(a, b, Rank.AWAITING if cause.kind == "data" else Rank.WORK, cause) for a, b, cause in segments]
        busy = [
            Claim(each.device.start_ns, each.device.end_ns, Rank.CODE, _DEVICE) for each in step.children if each.device
        ]
        claims += [*history.busy, *busy, Claim(step.host_end_ns, end_ns, Rank.CODE, _DEVICE)]
        history.busy = [claim for claim in (*history.busy, *busy) if claim.end_ns > step.host_end_ns]
        for pause in pauses.since(start_ns):
            if pause.worker in (None, loop.worker):
                claims.append(Claim(pause.start_ns, pause.end_ns, Rank.PAUSE, pause.cause))
        sightings, before = loop.sightings, None
        for since_ns, until_ns, rank, cause, _ in settle(claims, start_ns, end_ns):
            seen = []
            while sightings and sightings[0][0] < until_ns:
                at_ns, doing = sightings.popleft()
                seen += [doing] * (at_ns >= since_ns)
            causes: Sequence[Cause] = (cause,)
            if cause is UNKNOWN:
                causes = _untraced(history, (before, (until_ns - since_ns).bit_length() // 2), seen)
            elif cause is _DEVICE:
                causes = (cause._replace(where=next((each.where for each in seen if each.kind == "device"), None)),)
            for at, each in enumerate(causes):
                times[each] = times.get(each, 0) + (until_ns - since_ns + at) // len(causes)
            before = before if rank == Rank.PAUSE else cause.kind
        return times


def _untraced(history: _LoopHistory, place: Hashable, seen: list[Cause]) -> Sequence[Cause]:
    """What a gap between parts went to. One that no look fell in is like the earlier ones of its place and length."""
    if not seen:
        return history.seen.get(place) or (_CODE,)
    if place in history.seen or len(history.seen) < _MOST_PLACES:
        history.seen.setdefault(place, deque(maxlen=_RECENT_LOOKS)).extend(seen)
    return seen
