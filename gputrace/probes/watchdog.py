"""The watchdog, which samples stacks while a unit has been open for long, or a loop or an engine is busy."""

import math
import time
from collections import deque
from typing import NamedTuple

from gputrace.core import pauses
from gputrace.core.units import Unit, event_loops, on_first_unit, open_units, recent_thread_calls
from gputrace.core.worker import Worker
from gputrace.probes import engines, frames, loops, stacks
from gputrace.probes.gil import LONG_WAIT_NS, GilGauge, GilWait
from gputrace.probes.snapshot import WAITING, Snapshot, threads_of
from gputrace.process.service import Service, on_any_wake_up
from gputrace.schema.causes import Cause

_SAMPLE_NS, _IDLE_NS = 5_000_000, 50_000_000
_QUIET_NS = 1_000_000_000  # with no unit for this long, it looks less often
_CPU_SHARE = 0.02
_MOST_CREDIT_NS = 40_000_000  # for a burst of looks, and for the first sight of each source file
_RESOLUTION = 40  # a unit is looked at again after this share of its age
_MOST_SIGHTINGS = 2048
_MOST_PLACES = 1000
_MOST_ENGINES = 64
_FIRST_STEPS = 100
_FRESH_NS = 25_000_000  # a few turns at the GIL


class Sighted(NamedTuple):
    """The looks in a row that found a thread doing one thing."""

    first_ns: int
    last_ns: int
    cause: Cause | None  # None for an idle loop, and for a thread that is in a task or waits for an item
    owner: object = None  # a weak reference to the asyncio task that ran


class GilHold(NamedTuple):
    wait: GilWait
    cause: Cause
    ident: int | None  # of the holder, if only one thread can have been
    owner: object


class Watchdog(Service):
    """The service that notes what units, event loops and workers were seen doing. The writer reads its notes."""

    def __init__(self, stall_after_s: float) -> None:
        super().__init__()
        self.loops: dict[Worker, deque[Sighted]] = {}
        self.threads: dict[int, deque[Sighted]] = {}  # by Python's id, while a unit waits for an answer
        self.engines: dict[Worker, deque[Sighted]] = {}  # while an engine is late for its next iteration
        self.gil_holds: deque[GilHold] = deque(maxlen=_MOST_SIGHTINGS)
        self.places: dict[str | None, str] = {}  # where each task was last seen, by its name
        self.stall_ns = round(stall_after_s * 1e9)
        self._gauge = GilGauge()
        self._positions: dict[Unit, tuple[int, object]] = {}
        self._credit_ns, self._credited_ns, self._cpu_ns = float(_MOST_CREDIT_NS), 0, 0
        self._due_ns = self._active_ns = self._disturbed_ns = 0
        self._first_look: tuple[int, int, Snapshot] | None = None  # for which due time, and when it was taken
        if stacks.why_unavailable() is None:
            on_any_wake_up.append(self._look_if_late)
            on_first_unit.append(self._begin)
            if open_units or event_loops:
                self._begin()

    def _begin(self) -> None:
        self.start()
        self.wake()

    def on_stop(self) -> None:
        self._positions.clear()
        self._first_look = None
        while self._look_if_late in on_any_wake_up:
            on_any_wake_up.remove(self._look_if_late)
        while self._begin in on_first_unit:
            on_first_unit.remove(self._begin)

    def _look_if_late(self) -> None:
        """After one call has held the GIL, only the thread that gets it next finds the holder on the calling line.

        That may be any of ours, so each looks on the watchdog's behalf.
        """
        due_ns, now_ns = self._due_ns, time.monotonic_ns()
        if due_ns and now_ns - due_ns >= LONG_WAIT_NS and (self._first_look or (0,))[0] != due_ns:
            snapshot = Snapshot()
            self._first_look = due_ns, now_ns, snapshot
            snapshot.take_all_with_tasks()

    def tick(self) -> float:
        now_ns, first_look = time.monotonic_ns(), self._first_look
        is_fresh = first_look is not None and first_look[0] == self._due_ns and now_ns - first_look[1] < _FRESH_NS
        snapshot = first_look[2] if first_look and is_fresh else Snapshot()
        units = list(open_units)
        due = [unit for unit in units if self._is_due(unit, now_ns)]
        # In one call, before anything else lets go of the GIL: a thread that held it is still on the calling line.
        is_late = self._due_ns and now_ns - self._due_ns > _SAMPLE_NS // 2
        snapshot.take({worker.ident for worker in list(event_loops)}.union(*map(threads_of, due)))
        if is_late:
            snapshot.take_all()
        blockers = {worker: self._look_at_loop(worker, snapshot, now_ns) for worker in list(event_loops)}
        if wait := self._gauge.measure(self._due_ns or now_ns, now_ns):
            self._note_gil(wait, snapshot, blockers)
        for unit in due:
            self._look_at_unit(unit, snapshot, blockers.get(unit.worker), now_ns)
        if due:
            self._note_places(snapshot)
        if any(unit.sightings and unit.sightings[-1][2].kind == WAITING for unit in due):
            self._look_at_threads(snapshot, now_ns)
        active = engines.active_engines()
        for worker, since_ns in active.items():
            if now_ns - since_ns >= self.stall_ns // 2:
                self._look_at_engine(worker, since_ns, snapshot, now_ns)
        for loop in (training := loops.watched_loops(now_ns)):
            loops.look_at_loop(loop, snapshot, now_ns)
        self._positions = {unit: seen for unit, seen in self._positions.items() if unit.ended_ns is None}
        wait_ns = self._next_look_ns(units, now_ns, is_blocked=any(blockers.values()))
        if active:
            self._active_ns, wait_ns = now_ns, min(wait_ns, max(self.stall_ns, _SAMPLE_NS))
        elif training:  # its steps repeat, so after the first few a look now and then tells as much
            period_ns = _IDLE_NS if min(loop.steps for loop in training) > _FIRST_STEPS else 0
            self._active_ns = now_ns
            wait_ns = min(wait_ns if units else math.inf, max(self.stall_ns, _SAMPLE_NS, period_ns))
        wait_ns = max(wait_ns, self._rest_ns(now_ns))
        self._due_ns = 0 if wait_ns == math.inf else time.monotonic_ns() + int(wait_ns)
        self._first_look = None
        return wait_ns / 1e9

    def _rest_ns(self, now_ns: int) -> float:
        """Return how long to sleep so as to keep within the share of a core. Waking up counts too."""
        before_ns, self._cpu_ns = self._cpu_ns, time.thread_time_ns()
        self._credit_ns = min(self._credit_ns + _CPU_SHARE * (now_ns - self._credited_ns), _MOST_CREDIT_NS)
        # A collection that falls on this thread is the program's, and would otherwise blind it for many seconds.
        collecting_ns = sum(each.end_ns - each.start_ns for each in pauses.since(now_ns) if each.cause.kind == "gc")
        self._credit_ns -= max(self._cpu_ns - before_ns - collecting_ns, 0)
        self._credited_ns = now_ns
        return min(-self._credit_ns / _CPU_SHARE, _QUIET_NS)

    def _is_due(self, unit: Unit, now_ns: int) -> bool:
        age_ns = now_ns - unit.arrived_ns
        if age_ns < self.stall_ns or len(unit.sightings) >= _MOST_SIGHTINGS:
            return False
        seen_ns = self._positions.get(unit, (0,))[0]
        return now_ns - seen_ns >= age_ns // _RESOLUTION or seen_ns <= self._disturbed_ns + 2 * _SAMPLE_NS

    def _next_look_ns(self, units: list[Unit], now_ns: int, *, is_blocked: bool) -> float:
        if units:
            self._active_ns = now_ns
            return max(min(unit.arrived_ns for unit in units) + self.stall_ns - now_ns, _SAMPLE_NS)
        if is_blocked:
            return max(self.stall_ns / 2, _SAMPLE_NS)
        if now_ns - self._active_ns < _QUIET_NS:
            return max(self.stall_ns, _SAMPLE_NS)
        if self._begin not in on_first_unit:
            on_first_unit.append(self._begin)
            self._active_ns = now_ns if not self._due_ns or open_units else self._active_ns
        return max(self.stall_ns, _IDLE_NS) if event_loops or self._active_ns == now_ns else math.inf

    def _look_at_loop(self, worker: Worker, snapshot: Snapshot, now_ns: int) -> tuple[Cause, object] | None:
        blocker = snapshot.blocker_of(worker)
        cause, owner = blocker or (None, None)
        if worker not in self.loops:
            self.loops = {each: seen for each, seen in self.loops.items() if each in event_loops}
            self.loops[worker] = deque(maxlen=_MOST_SIGHTINGS)
        if _extend(self.loops[worker], Sighted(now_ns, now_ns, cause, owner)) and blocker:
            self._disturbed_ns = now_ns
        return blocker

    def _look_at_engine(self, worker: Worker, since_ns: int, snapshot: Snapshot, now_ns: int) -> None:
        if (cause := engines.between_iterations(worker, snapshot)) is None:
            return
        if worker not in self.engines:
            self.engines = dict([*self.engines.items()][-_MOST_ENGINES:]) | {worker: deque(maxlen=_MOST_SIGHTINGS // 8)}
        seen = self.engines[worker]
        if not seen or seen[-1].last_ns < since_ns:  # the first look since the iteration stands for the time before it
            seen.append(Sighted(max(since_ns, now_ns - 2 * self.stall_ns), now_ns, cause))
        else:
            _extend(seen, Sighted(now_ns, now_ns, cause))

    def _look_at_threads(self, snapshot: Snapshot, now_ns: int) -> None:
        """Note what the program's own threads do outside tasks. Any of them may be the worker that a unit waits for."""
        doings = snapshot.between_tasks()
        self.threads = {ident: self.threads.get(ident) or deque(maxlen=_MOST_SIGHTINGS) for ident in doings}
        for ident, cause in doings.items():
            _extend(self.threads[ident], Sighted(now_ns, now_ns, cause))

    def _note_gil(self, wait: GilWait, snapshot: Snapshot, blockers: dict[Worker, tuple[Cause, object] | None]) -> None:
        self._disturbed_ns = wait.end_ns
        collecting_ns = sum(
            min(pause.end_ns, wait.end_ns) - max(pause.start_ns, wait.start_ns)
            for pause in pauses.since(wait.start_ns)
            if pause.cause.kind == "gc"
        )
        if wait.is_one_call and collecting_ns > (wait.end_ns - wait.start_ns) / 2:
            return
        # A thread in a traced task is more likely computing without the GIL.
        suspects = [ident for ident in wait.busy if snapshot.task_on(ident) is None] or list(wait.busy)
        if len(suspects) > 1 and wait.is_one_call:
            self.gil_holds.append(GilHold(wait, Cause("gil", inferred=True), None, None))
            return
        ident = suspects[0]
        owner = next((blocker[1] for worker, blocker in blockers.items() if blocker and worker.ident == ident), None)
        cause = snapshot.doing("gil", ident)._replace(inferred=not wait.is_one_call)
        if wait.is_one_call and cause.where is None and snapshot.task_on(ident) is None:
            # A thread of the program's may have had the GIL first, and then the holder, which has left the line.
            cause = Cause("gil", _call_throughout(wait, ident) or cause.name, inferred=True)
        self.gil_holds.append(GilHold(wait, cause, ident, owner))

    def _look_at_unit(self, unit: Unit, snapshot: Snapshot, blocker: tuple[Cause, object] | None, now_ns: int) -> None:
        sighting = snapshot.sight(unit, blocker)
        if sighting is None or unit.ended_ns is not None:
            return
        (cause, position), seen = sighting, unit.sightings
        if cause.kind == "code" and cause.where and (calls := unit.thread_calls) and calls[-1].ended_ns is None:
            self.places[calls[-1].function] = cause.where
        before_ns, before = self._positions.get(unit, (0, position))
        self._positions[unit] = now_ns, position
        if position != before and len(unit.moves) < _MOST_SIGHTINGS:
            unit.moves.append((before_ns, now_ns))
        if seen and seen[-1][2] == cause:
            seen[-1] = seen[-1][0], now_ns, cause
        else:
            seen.append((now_ns, now_ns, cause))

    def _note_places(self, snapshot: Snapshot) -> None:
        """Note where each running task is, for the units that turn out to have waited behind it."""
        if len(self.places) > _MOST_PLACES:
            self.places.clear()
        snapshot.take(busy := snapshot.busy_threads())
        for ident in busy:
            if frames.place(snapshot.stack(ident)) is not None:
                _, name, where, _ = snapshot.doing("work", ident)
                self.places[name] = where or ""


def _call_throughout(wait: GilWait, ident: int) -> str | None:
    """The function that a server had this thread run, if it did for most of the wait."""
    middle_ns = (wait.start_ns + wait.end_ns) // 2
    for call in reversed(list(recent_thread_calls)):
        if call.worker is not None and call.worker.ident == ident and (call.started_ns or math.inf) < middle_ns:
            return call.function if (call.ended_ns or math.inf) > middle_ns else None
    return None


def _extend(seen: deque[Sighted], new: Sighted) -> bool:
    """Add a look to a thread's history, and return whether it found the same as the last."""
    if is_same := bool(seen) and seen[-1].cause == new.cause and seen[-1].owner is new.owner:
        seen[-1] = seen[-1]._replace(last_ns=new.last_ns)
    else:
        seen.append(new)
    return is_same
