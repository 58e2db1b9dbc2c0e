"""The events on one stream, in the order of their records, and the times that they give."""

from collections import deque
from itertools import repeat
from typing import NamedTuple

from gputrace.cuda.clock import Clock
from gputrace.cuda.driver import NOT_READY
from gputrace.cuda.event_calls import Reading
from gputrace.cuda.events import EventPool
from gputrace.native.twins import bind, twin

MOST_PENDING = 8192

_FEWEST_READ, _MOST_READ = 16, 512  # marks in a round; it asks for more while the device is ahead of it
_LONG_NS = 250_000_000  # over longer times, the clocks drift apart by more than the latency of a launch
_ROUNDING_NS = 20_000
_START, _END, _DROP = range(3)

# Why an exec is timed on its stream: the program or the rules chose it; a pool task was seen to use it, or was seen
# inside an exec of its own that must keep its share; or a pool task may use it. The last two take only what is left.
CHOSEN, SEEN, SEEN_INSIDE, SUSPECTED = range(4)


class Times(NamedTuple):
    """When a stream ran an exec's work, and where."""

    start_ns: int  # on the clock of time.monotonic_ns
    end_ns: int
    gpu_ns: int
    share_ns: int  # the part of gpu_ns that no later-started exec on the stream covers
    overlapped: bool  # another thread's exec was open on the stream too, so it is not known whose work ran
    device: str
    device_uuid: str
    stream: str


@twin
class Interval:
    """One exec's pair of events. Without a start event, it only tells when the work is done."""

    __slots__ = (
        *("start", "end", "start_recorded_ns", "end_recorded_ns", "thread", "basis", "lead_ns"),
        *("has_end_mark", "is_dropped", "overlapped", "position", "start_ns", "share_ns"),
    )  # fmt: skip

    def __init__(self, thread: int, start: int, recorded_ns: int, basis: int, /) -> None:
        self.thread, self.start, self.start_recorded_ns = thread, start, recorded_ns
        self.basis = basis
        self.lead_ns = 0  # of the exec before its first event; like any other gap in the stream, it counts in gpu_ns
        self.end = self.end_recorded_ns = self.position = self.start_ns = self.share_ns = 0
        self.has_end_mark = self.is_dropped = self.overlapped = False


class Timeline:
    """The marks of one stream's execs. Any thread may add some, and one at a time reads them, with no lock.

    A start is marked after its record and an end before it, so execs that overlap here overlapped on the stream.
    """

    __slots__ = (
        *("_pool", "_clock", "_names", "stream_id", "is_blocking", "pending", "failing_since_ns", "_marks"),
        *("_reading", "_window", "_not_ready_ns", "_open", "_cursor", "_last_ended"),
    )

    def __init__(
        self, pool: EventPool, clock: Clock, stream_id: int, is_blocking: bool, names: tuple[str, str, str]
    ) -> None:
        self._pool, self._clock, self._names = pool, clock, names
        self.stream_id = stream_id
        self.is_blocking = is_blocking  # it waits for the legacy stream, and is not that stream
        self.pending = 0  # the end marks that have not been read
        self.failing_since_ns: int | None = None
        self._marks: deque[tuple[int, Interval]] = deque()
        self._reading: list[tuple[int, Interval]] = []  # the oldest marks, which only the reader touches
        self._window = _FEWEST_READ
        self._not_ready_ns = 0  # when the oldest mark was last seen not to have run
        self._open: list[Interval] = []  # the execs that cover the last mark read, the one that has the stream last
        self._cursor = 0  # that mark's position
        self._last_ended: Interval | None = None

    @property
    def is_unused(self) -> bool:
        return not (self._marks or self._reading or self._open)

    def mark_start(self, interval: Interval) -> None:
        self._marks.append((_START, interval))

    def mark_end(self, interval: Interval) -> None:
        """Mark an exec's end. The reader stops there until the interval has its end event, or is dropped."""
        if not interval.has_end_mark:
            interval.has_end_mark = True
            self.pending += 1
            self._marks.append((_END, interval))

    def drop(self, interval: Interval) -> None:
        """Forget an exec that will have no end. Its start event goes back to the pool when the stream is next read."""
        interval.is_dropped = True
        if interval.start:
            self.mark_end(interval)

    def next_pairs(self) -> list[int]:
        """What to ask the driver for, to be followed by `take`. With no anchor, an event is paired with itself."""
        reading, marks = self._reading, self._marks
        reading += map(deque.popleft, repeat(marks, min(len(marks), self._window - len(reading))))
        while len(reading) > self._window:
            marks.appendleft(reading.pop())
        return self._pairs(self._clock.anchor)

    @twin
    def _pairs(self, anchor: int, /) -> list[int]:
        reading = self._reading
        pairs: list[int] = []
        for at, (kind, interval) in enumerate(reading):
            if kind == _START:
                pairs += interval.start, anchor or interval.start
            elif interval.is_dropped:
                reading[at] = _DROP, interval
            elif interval.end:
                pairs += interval.end, interval.start or anchor or interval.end
            else:
                break
        return pairs

    def take(self, reading: Reading, finished: list[tuple[Interval, object]]) -> bool:
        """Add the execs that the reading shows to have finished, with their times. Returns whether more may have."""
        code, at_ns, elapsed = reading
        taken = self._take_marks(elapsed, at_ns, finished)
        del self._reading[:taken]
        if code == NOT_READY:
            self._not_ready_ns = at_ns
        if taken >= self._window:
            self._window = min(4 * self._window, _MOST_READ)
        elif 8 * taken < self._window:
            self._window = max(self._window // 2, _FEWEST_READ)
        return not self._reading and bool(self._marks) and self.pending > 0

    def drain(self, keeps_events: bool) -> list[Interval]:
        """Give up on the execs that have ended, and return them. The driver is asked nothing about their events."""
        while self._marks:
            self._reading.append(self._marks.popleft())
        ended = {
            interval: None
            for kind, interval in self._reading
            if kind != _START and (interval.end or interval.is_dropped)
        }
        self._reading = [mark for mark in self._reading if mark[1] not in ended]
        self._not_ready_ns = 0
        for interval in ended:
            if not keeps_events:
                interval.start = interval.end = 0
            self._close(interval)
        return [interval for interval in ended if not interval.is_dropped]

    @twin
    def _take_marks(self, elapsed: list[int], at_ns: int, finished: list[tuple[Interval, object]], /) -> int:
        taken = used = 0
        for kind, interval in self._reading:
            if kind == _DROP:
                self._close(interval)
            elif used == len(elapsed):
                break
            else:
                if kind == _START:
                    self._take_start(interval, elapsed[used], at_ns)
                else:
                    finished.append((interval, self._take_end(interval, elapsed[used], at_ns)))
                used += 1
                self._not_ready_ns = 0
            taken += 1
        return taken

    def _take_start(self, interval: Interval, offset_ns: int, seen_ns: int) -> None:
        position = interval.position = self._clock.anchor_position + offset_ns
        earliest_ns = max(interval.start_recorded_ns, self._not_ready_ns)
        interval.start_ns = self._clock.host_time_ns(position, earliest_ns, seen_ns)
        if interval.is_dropped:
            return
        # Marks of different threads can come in the other order than their events.
        last = self._last_ended
        others = [last] if last and last.thread != interval.thread and position < self._cursor - _ROUNDING_NS else []
        if self._open or others:
            self._advance(position)
            for other in (*self._open, *others):
                if other.thread != interval.thread and not other.is_dropped:
                    other.overlapped |= interval.basis != SUSPECTED
                    interval.overlapped |= other.basis != SUSPECTED
        else:
            self._cursor = position
        self._open.insert(0 if interval.basis >= SEEN_INSIDE else len(self._open), interval)

    def _take_end(self, interval: Interval, elapsed_ns: int, seen_ns: int) -> Times:
        gpu_ns = elapsed_ns if interval.start else 0
        position = (interval.position if interval.start else self._clock.anchor_position) + elapsed_ns
        end_ns = self._clock.host_time_ns(position, max(interval.end_recorded_ns, self._not_ready_ns), seen_ns)
        if interval.start:
            self._advance(position)
            self._last_ended = interval
        # By now the clock may know better than when the start was read.
        start_ns = max(end_ns - gpu_ns, interval.start_recorded_ns) if gpu_ns < _LONG_NS else interval.start_ns
        share_ns, interval.share_ns = min(interval.share_ns, gpu_ns), 0
        self._close(interval)
        lead_ns, end_ns = interval.lead_ns, max(start_ns, end_ns)
        return Times(start_ns - lead_ns, end_ns, gpu_ns + lead_ns, share_ns, interval.overlapped, *self._names)

    def _advance(self, position: int) -> None:
        if position > self._cursor:
            if self._open:
                self._open[-1].share_ns += position - self._cursor
            self._cursor = position

    def _close(self, interval: Interval) -> None:
        self.pending -= 1
        if interval in self._open:
            depth = self._open.index(interval)
            del self._open[depth]
            if depth:  # what an untimed exec had gathered goes to the exec around it
                self._open[depth - 1].share_ns += interval.share_ns
        self._pool.give_back(interval.start)
        self._pool.give_back(interval.end)


bind(Timeline=Timeline, Times=Times, MOST_PENDING=MOST_PENDING, LONG_NS=_LONG_NS, ROUNDING_NS=_ROUNDING_NS)
