"""Read the finished work of every stream that has some pending, in one group of driver calls."""

from gputrace.cuda.context import Context
from gputrace.cuda.driver import NOT_READY, Driver, DriverError
from gputrace.cuda.event_calls import EventCalls, Reading
from gputrace.cuda.timeline import Interval, Timeline
from gputrace.native.twins import bind

PATIENCE_NS = 2_000_000_000  # how long a read is tried again, after an error that leaves its context usable

# Each exec that is over, with its `Times` or the `DriverError` that kept it from being read.
Finished = list[tuple[Interval, object]]


class Reader:
    """Reads the timelines in `busy`. Any thread may add one, and one thread at a time reads."""

    __slots__ = ("_calls", "_driver", "busy")

    def __init__(self, driver: Driver, calls: EventCalls) -> None:
        self._driver, self._calls = driver, calls
        self.busy: dict[Timeline, Context] = {}

    def read(self) -> tuple[Finished, bool, bool]:
        """The execs that are over, whether another read may find more at once, and whether a clock needs many reads."""
        timelines: dict[Context, list[Timeline]] = {}
        for timeline, context in self.busy.copy().items():
            timelines.setdefault(context, []).append(timeline)
        for context in timelines:
            self._renew_clock(context)
        usable = [context for context in timelines if context.error is None]
        requests = [(each.handle, each.id, [timeline.next_pairs() for timeline in timelines[each]]) for each in usable]
        answers = self._calls.read(requests) if requests else []
        finished: Finished = []
        has_more = False
        for context, (_, _, asked), readings in zip(usable, requests, answers, strict=True):
            if not context.clock.anchor and _adopt_anchor(context, asked, readings):
                has_more = True
                continue
            for timeline, reading in zip(timelines[context], readings, strict=True):
                has_more |= timeline.take(reading, finished)
                self._handle_failure(context, timeline, reading, finished)
        for context, own in timelines.items():
            for timeline in own:
                if context.error is not None:
                    finished += [(interval, context.error) for interval in timeline.drain(keeps_events=False)]
                del self.busy[timeline]  # out first: a thread that ends an exec meanwhile puts it back
                if timeline.pending:
                    self.busy[timeline] = context
        return finished, has_more, not all(context.clock.is_fixed or context.error for context in timelines)

    def _renew_clock(self, context: Context) -> None:
        try:
            if context.error is None:
                context.clock.renew()
        except DriverError as error:
            context.note(error)

    def _handle_failure(self, context: Context, timeline: Timeline, reading: Reading, finished: Finished) -> None:
        code, at_ns, elapsed = reading
        if elapsed or code in (0, NOT_READY):
            timeline.failing_since_ns = None
        if code in (0, NOT_READY):
            return
        context.note(error := self._driver.error(code))
        timeline.failing_since_ns = timeline.failing_since_ns or at_ns
        if context.error is None and at_ns - timeline.failing_since_ns > PATIENCE_NS:
            timeline.failing_since_ns = None
            finished += [(interval, error) for interval in timeline.drain(keeps_events=True)]


def _adopt_anchor(context: Context, asked: list[list[int]], readings: list[Reading]) -> bool:
    """Take any event that has run as the anchor, so that completion need not wait for the clock's own."""
    for pairs, (_, _, elapsed) in zip(asked, readings, strict=True):
        if elapsed:
            context.clock.adopt(pairs[0])
            return True
    return False


bind(Reader=Reader)
