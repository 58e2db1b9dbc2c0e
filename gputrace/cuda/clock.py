"""Map a context's events to the host's monotonic clock.

The driver gives only the time between two events, so one event is kept as an anchor. No event runs before the host
time read just ahead of its record. Each one thus gives a lower bound on the anchor's host time, and the greatest
bound is short of the truth only by the latency of a launch.
"""

from time import monotonic_ns

from gputrace.cuda.driver import Driver, DriverError
from gputrace.cuda.events import EventPool

_PROBES = 3
_RENEW_NS = 250_000_000  # clocks that differ by 50 ppm part by 12 µs in this time
_FRESH_NS = 2 * _RENEW_NS
_PROMPT_NS = 1_000_000
_PATIENCE_NS = 500_000_000


class Clock:
    """Used by one thread at a time, with the context current and in relaxed capture mode."""

    def __init__(self, driver: Driver, pool: EventPool) -> None:
        self._driver, self._pool = driver, pool
        self._stream = 0  # our own, and idle: on a backlogged stream no event gives a close bound
        self._spare: list[int] = []  # kept out of the pool, so that its cap cannot stop the clock
        self._probes: list[tuple[int, int]] = []  # each event, and the host time before its record
        self._probes_were_late = False
        self._wanted_ns: int | None = None
        self._anchor: int | None = None
        self._anchor_ns = 0

    def renew(self) -> bool:
        """Move the anchor on if it is due. False means that a new one is on its way, and worth waiting for."""
        now = monotonic_ns()
        if self._anchor is not None and now - self._anchor_ns < _RENEW_NS:
            return True
        wanted_ns = self._wanted_ns = self._wanted_ns or now
        try:
            if not self._probes:
                self._send_probes()
            if self._probes and self._read_probes():
                self._wanted_ns = None
                return True
        except DriverError as error:
            self._spare += [event for event, _ in self._probes]
            self._probes.clear()
            if error.ends_context:
                raise
        is_fresh = self._anchor is not None and now - self._anchor_ns < _FRESH_NS
        return is_fresh or now - wanted_ns > _PATIENCE_NS

    def host_time_ns(self, event: int, recorded_ns: int) -> int | None:
        """When an event ran, given the host time before its record. None if there is no anchor."""
        if self._anchor is None:
            return None
        offset_ns = self._driver.elapsed_ns(self._anchor, event)
        if abs(offset_ns) < _FRESH_NS and recorded_ns - offset_ns > self._anchor_ns:  # drift spoils a distant bound
            self._anchor_ns = recorded_ns - offset_ns
        return self._anchor_ns + offset_ns

    def _send_probes(self) -> None:
        self._stream = self._stream or self._driver.create_stream()
        while len(self._spare) < _PROBES and (event := self._pool.take()):
            self._spare.append(event)
        self._probes_were_late = False
        while self._spare and len(self._probes) < _PROBES:
            event = self._spare.pop()
            self._probes.append((event, monotonic_ns()))
            self._driver.record(event, self._stream)

    def _read_probes(self) -> bool:
        (anchor, recorded_ns), earlier = self._probes[-1], self._probes[:-1]
        asked_ns = monotonic_ns()
        if not self._driver.has_run(anchor):
            self._probes_were_late = asked_ns - recorded_ns > _PROMPT_NS
            return False
        bounds = [recorded_ns, *(at_ns + self._driver.elapsed_ns(event, anchor) for event, at_ns in earlier)]
        if self._anchor is not None:
            if self._probes_were_late:  # the device held them up, so the old anchor knows better despite its drift
                bounds.append(self._anchor_ns + self._driver.elapsed_ns(self._anchor, anchor))
            self._spare.append(self._anchor)
        self._spare += [event for event, _ in earlier]
        self._probes.clear()
        self._anchor, self._anchor_ns = anchor, max(bounds)
        return True
