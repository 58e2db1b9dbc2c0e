"""Map a context's events to the host's monotonic clock.

The driver gives only the time between two events, so one event that has run is kept as an anchor, and the others are
measured from it. That gives each a position on the device's clock. No event runs before the host time read just ahead
of its record, or ahead of a query that found it not ready. The greatest of those bounds ties the two clocks together,
and is short of the truth only by the latency of a launch.
"""

from time import monotonic_ns

from gputrace.cuda.driver import NOT_READY, Driver, DriverError
from gputrace.cuda.event_calls import EventCalls
from gputrace.cuda.events import EventPool
from gputrace.native.twins import bind

_DRIFT = 10_000  # the clocks are trusted to one part in this, so a bound counts for less as it ages
_RENEW_NS = 250_000_000
_PATIENCE_NS = 500_000  # for a probe; longer would delay the tasks that are being polled
_RETRY_NS = 50_000_000
_CLOSE_NS = 3_000_000  # an event that is known to within this fixes the clock
_FIXED_FOR_NS = 5_000_000_000


class Clock:
    """The relation of one context's clock to the host's. One thread at a time uses it."""

    __slots__ = (
        *("_driver", "_calls", "_pool", "_context", "anchor", "anchor_position", "_known_position", "_known_ns"),
        *("_fixed_until_ns", "_stream", "_probe", "_probe_recorded_ns", "_due_ns"),
    )

    def __init__(self, driver: Driver, calls: EventCalls, pool: EventPool, context: int, context_id: int) -> None:
        self._driver, self._calls, self._pool, self._context = driver, calls, pool, (context, context_id)
        self.anchor = 0
        self.anchor_position = 0
        self._known_position, self._known_ns = 0, 0  # the best bound: a position, and its host time
        self._fixed_until_ns = 0
        self._stream = 0  # our own, and idle: on a backlogged stream no event gives a close bound
        self._probe = 0
        self._probe_recorded_ns: int | None = None  # while the probe has yet to run
        self._due_ns = 0

    @property
    def is_fixed(self) -> bool:
        """Whether some recent event was timed closely. If not, only frequent queries can tell when events run."""
        return monotonic_ns() < self._fixed_until_ns

    def host_time_ns(self, position: int, earliest_ns: int, latest_ns: int) -> int:
        """When an event ran, given the bounds that are known for it. They also improve the clock.

        native/timeline.c has a copy.
        """
        distance = position - self._known_position
        time_ns = expected_ns = self._known_ns + distance
        is_close = latest_ns - earliest_ns < _CLOSE_NS
        drift_ns = abs(distance) // _DRIFT
        if earliest_ns > expected_ns - drift_ns or not self._known_ns:
            time_ns = earliest_ns
        elif expected_ns > latest_ns:  # the device's clock has gained
            time_ns = earliest_ns if is_close else latest_ns
        if not self._known_ns or (time_ns != expected_ns if distance >= 0 else time_ns > expected_ns + drift_ns):
            self._known_position, self._known_ns = position, time_ns
        if is_close:
            self._fixed_until_ns = latest_ns + _FIXED_FOR_NS
        return time_ns

    def renew(self) -> None:
        """Make a probe the anchor, if one is due.

        Streams share a few hardware queues, so the program's work can hold a probe up. It is then left for later.
        """
        if (now_ns := monotonic_ns()) < self._due_ns:
            return
        self._due_ns = now_ns + _RETRY_NS
        try:
            if self._probe_recorded_ns is not None:
                self._read_late_probe(self._probe_recorded_ns)
            if self._probe_recorded_ns is None:
                self._send_probe()
        except DriverError as error:
            self._probe_recorded_ns = None
            if error.ends_context:
                raise

    def adopt(self, event: int) -> None:
        """Make an exec's event that has run the first anchor, as no probe has run."""
        self.anchor = self._pool.withheld = event

    def _send_probe(self) -> None:
        if not self._stream:
            with self._driver.querying(*self._context):
                self._stream = self._driver.create_stream()
        self._probe = self._probe or self._pool.take()
        if not self._probe:
            return
        code, recorded_ns, seen_ns, elapsed_ns = self._calls.probe(
            *self._context, self._probe, self._stream, self.anchor or self._probe, _PATIENCE_NS
        )
        if code == NOT_READY:
            self._probe_recorded_ns = recorded_ns
        else:
            self._driver.check(code)
            self._move_anchor(elapsed_ns, recorded_ns, seen_ns)
            self._due_ns = seen_ns + _RENEW_NS

    def _read_late_probe(self, recorded_ns: int) -> None:
        [[(code, seen_ns, elapsed)]] = self._calls.read([(*self._context, [[self._probe, self.anchor or self._probe]])])
        if code != NOT_READY:
            self._driver.check(code)
            self._probe_recorded_ns = None
            self._move_anchor(elapsed[0], recorded_ns, seen_ns)

    def _move_anchor(self, elapsed_ns: int, recorded_ns: int, seen_ns: int) -> None:
        # The old anchor is the next probe, so that the pool's cap cannot stop the clock.
        self.anchor, self._probe = self._probe, 0 if self.anchor == self._pool.withheld else self.anchor
        self.anchor_position += elapsed_ns
        self.host_time_ns(self.anchor_position, recorded_ns, seen_ns)


bind(Clock=Clock, DRIFT=_DRIFT, CLOSE_NS=_CLOSE_NS, FIXED_FOR_NS=_FIXED_FOR_NS)
