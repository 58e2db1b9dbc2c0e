"""The events on one stream, in the order of their records, and the times that they give."""

import _thread
from collections import deque
from time import monotonic_ns

from gputrace.cuda.clock import Clock
from gputrace.cuda.driver import Driver, DriverError
from gputrace.cuda.events import EventPool

MOST_PENDING = 8192
# A record blocks while the launch queue is full, and must not hold the GIL then: a host callback may need it.
_DEEP_BACKLOG = 32  # execs that the device was last seen to be behind by
_DEEP_UNREAD = 256  # execs that nobody has looked at yet
_LONG_NS = 250_000_000  # over longer times, the clocks drift apart by more than the latency of a launch

# The start and end on the host's clock, the time between the events, and the exec's share of it.
Times = tuple[int, int, int, int]


class Interval:
    """One exec's pair of events. Without a start event, it only tells when the work is done."""

    __slots__ = ("end", "offset_ns", "recorded_ns", "share_ns", "start", "start_ns", "stream", "takes_share")

    def __init__(self, stream: str, takes_share: bool) -> None:
        self.stream, self.takes_share = stream, takes_share
        self.start: int | None = None
        self.end: int | None = None
        self.recorded_ns = self.offset_ns = self.share_ns = 0
        self.start_ns: int | None = None  # on the host's clock, if the start was seen long before the end


_START, _END, _DROP = range(3)


class Timeline:
    """Any thread may record. One thread at a time reads, and takes no lock. Both need the context current."""

    def __init__(self, driver: Driver, pool: EventPool, clock: Clock, name: str) -> None:
        self._driver, self._pool, self._clock = driver, pool, clock
        self.name = name
        # Keeps the marks in the stream's order. Re-entrant, as a finalizer or a signal handler may run a task.
        self._lock = _thread.RLock()
        self._marks: deque[tuple[int, Interval]] = deque()
        self._ended = self._read = 0
        self._is_backlogged = False
        self._open: list[Interval] = []  # the execs that cover the last mark read, the latest-started last
        self._cursor_ns = 0  # that mark's offset, from the start of the first of a run of overlapping execs

    @property
    def pending(self) -> int:
        return self._ended - self._read

    @property
    def is_unused(self) -> bool:
        return not (self._marks or self._open)

    def record_start(self, interval: Interval, stream: int) -> None:
        """Leaves `interval` without a start at a cap."""
        pending = self._ended - self._read
        if pending >= MOST_PENDING or (event := self._pool.take()) is None:
            return
        with self._lock:
            interval.recorded_ns = monotonic_ns()
            try:
                self._driver.record(event, stream, self._is_backlogged or pending >= _DEEP_UNREAD)
            except DriverError:
                self._pool.give_back(event)
                raise
            interval.start = event
            if interval.takes_share:
                self._marks.append((_START, interval))

    def record_end(self, interval: Interval, stream: int) -> bool:
        """Returns False at the cap on events."""
        if (event := self._pool.take()) is None:
            return False
        with self._lock:
            try:
                self._driver.record(event, stream, self._is_backlogged or self._ended - self._read >= _DEEP_UNREAD)
            except DriverError:
                self._pool.give_back(event)
                raise
            interval.end = event
            self._ended += 1
            self._marks.append((_END, interval))
        return True

    def end_without_event(self, interval: Interval) -> None:
        """On a context that has faulted, queue an exec to be drained in its turn."""
        with self._lock:
            self._ended += 1
            self._marks.append((_END, interval))

    def drop(self, interval: Interval) -> None:
        """Forget an exec that will have no end. It makes no driver call."""
        if interval.start is not None:
            self._marks.append((_DROP, interval))

    def read(self, finished: list[tuple[Interval, Times | None]], most: int) -> None:
        """Add the execs that the device has finished, oldest first, until `finished` holds `most`."""
        marks = self._marks
        while marks and len(finished) < most:
            kind, interval = marks[0]
            try:
                if kind == _DROP:
                    self._close(interval)
                elif not (self._read_start(interval) if kind == _START else self._read_end(interval, finished)):
                    self._is_backlogged = self.pending >= _DEEP_BACKLOG
                    return
            except DriverError as error:
                if error.ends_context:
                    raise
                if kind == _END:
                    self._finish(interval, None, finished)
            marks.popleft()
        self._is_backlogged = False

    def drain(self) -> list[Interval]:
        """Forget every event without touching it, and return the execs that had ended."""
        ended = []
        while self._marks:
            kind, interval = self._marks.popleft()
            if kind == _END:
                self._read += 1
                ended.append(interval)
        self._open.clear()
        return ended

    def _read_start(self, interval: Interval) -> bool:
        if self._open:
            owner = self._open[-1]
            assert owner.start and interval.start
            if not self._driver.has_run(interval.start):
                return False
            interval.offset_ns = owner.offset_ns + self._driver.elapsed_ns(owner.start, interval.start)
            owner.share_ns += interval.offset_ns - self._cursor_ns
        self._cursor_ns = interval.offset_ns
        self._open.append(interval)
        return True

    def _read_end(self, interval: Interval, finished: list[tuple[Interval, Times | None]]) -> bool:
        assert interval.end
        if not self._driver.has_run(interval.end):
            is_long = interval.start_ns is None and monotonic_ns() - interval.recorded_ns > _LONG_NS
            if is_long and interval.start and self._driver.has_run(interval.start):
                interval.start_ns = self._clock.host_time_ns(interval.start, interval.recorded_ns)
            return False
        times = None
        if interval.start and (interval in self._open or not interval.takes_share):
            gpu_ns = self._driver.elapsed_ns(interval.start, interval.end)
            start_ns = self._clock.host_time_ns(interval.start, interval.recorded_ns)
            if interval.takes_share:
                offset_ns = interval.offset_ns + gpu_ns
                self._open[-1].share_ns += offset_ns - self._cursor_ns
                self._cursor_ns = offset_ns
            if start_ns is not None:
                end_ns = min(start_ns + gpu_ns, monotonic_ns())
                start_ns = max(interval.start_ns or start_ns, interval.recorded_ns)
                times = start_ns, max(start_ns, end_ns), gpu_ns, max(0, min(interval.share_ns, gpu_ns))
                interval.share_ns = 0
        self._finish(interval, times, finished)
        return True

    def _finish(self, interval: Interval, times: Times | None, finished: list[tuple[Interval, Times | None]]) -> None:
        self._close(interval)
        self._read += 1
        finished.append((interval, times))

    def _close(self, interval: Interval) -> None:
        if interval in self._open:
            depth = self._open.index(interval)
            del self._open[depth]
            if depth:  # what an untimed exec had gathered goes to the exec around it
                self._open[depth - 1].share_ns += interval.share_ns
        if interval.start:
            self._pool.give_back(interval.start)
        if interval.end:
            self._pool.give_back(interval.end)
