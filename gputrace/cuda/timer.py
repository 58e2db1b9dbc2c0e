"""Record the two events around an exec. This is all that runs on the program's own threads."""

import _thread
import threading

from gputrace.cuda.context import Routes, StreamRoute
from gputrace.cuda.driver import CONTEXT_IS_DESTROYED, Driver, DriverError
from gputrace.cuda.event_calls import CAPTURING, FOREIGN_STREAM, THREAD_MOVED, Answer, event_calls
from gputrace.cuda.reader import Reader
from gputrace.cuda.streams import LEGACY_STREAM, PER_THREAD_STREAM, Located
from gputrace.cuda.timeline import CHOSEN, MOST_PENDING, SUSPECTED, Interval, Timeline
from gputrace.native.twins import bind, twin

_get_ident = _thread.get_ident  # gevent's tells greenlets apart, whose execs overlap as those of threads do


class Timing:
    """An exec that has begun. It holds the program's stream object, so that the handle stays alive."""

    __slots__ = ("context", "green", "handle", "interval", "is_default", "is_open", "owner", "timeline")

    def __init__(self, route: StreamRoute, timeline: Timeline, interval: Interval, located: Located) -> None:
        self.context, self.green, self.timeline, self.interval = route.context, route.green, timeline, interval
        self.handle, _, self.owner = located
        self.is_open = True
        self.is_default = False  # the legacy stream, which nobody asked for by name

    def drop(self) -> None:
        if self.is_open:
            self.is_open = False
            self.timeline.drop(self.interval)

    @twin
    def __del__(self) -> None:
        self.drop()


class _LastContext(threading.local):
    context_id = 0  # of the context that was current at the thread's last record


class Timer:
    """Records execs' events. Once a stream is known, each end of an exec is one group of driver calls.

    native/timer.c follows `begin` and `end` for such a stream, and calls back here for all else.
    """

    __slots__ = ("_calls", "_routes", "_thread", "device_count", "driver", "has_seen_cuda", "reader")

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._calls = event_calls(driver)
        self._routes = Routes(driver, self._calls)
        self._thread = _LastContext()
        self.reader = Reader(driver, self._calls)
        self.has_seen_cuda = False
        self.device_count = 0  # known once a context is

    def has_context(self) -> bool:
        """Whether the program has a context, on any thread."""
        if not self.device_count and (current := self.driver.current_context()) is not None:
            self.has_seen_cuda = True
            count = self.driver.device_count()
            if current or any(map(self.driver.primary_context, range(count))):
                self.device_count = count
        return bool(self.device_count)

    def begin(self, located: Located, is_named: bool, has_start: bool, basis: int) -> Timing | None:
        """Find the stream and, with `has_start`, record the first event. None means host only by the rules.

        At a cap the result's interval has no start.
        """
        handle, device, _ = located
        routes = self._routes
        if handle > PER_THREAD_STREAM:
            route = routes.known.get(handle) or routes.likeliest
        else:
            route = routes.known.get((handle, device, self._thread.context_id))
        if route is not None and route.context.error is None:
            try:
                return self._begin_by(route, located, is_named, has_start, basis)
            except DriverError as error:  # the route may be out of date, and then a fault is not its context's
                if not error.ends_context:
                    raise
        return self._begin_afresh(located, is_named, has_start, basis)

    def resume_begin(
        self, route: StreamRoute, located: Located, is_named: bool, event: int, answer: Answer
    ) -> Timing | None:
        """Go on with a `begin` whose record the extension has made, and which failed or found another stream."""
        try:
            return self._open(route, located, is_named, CHOSEN, event, answer, is_barrier=False)
        except DriverError as error:
            if not error.ends_context:
                raise
        return self._begin_afresh(located, is_named, True, CHOSEN)

    def _begin_afresh(self, located: Located, is_named: bool, has_start: bool, basis: int) -> Timing | None:
        handle, device, _ = located
        if not self.has_context() or (current := self.driver.current_context()) is None:
            return None
        self._thread.context_id = current and self.driver.context_id()
        if (route := self._routes.find(handle, device, current)) is None:
            return None
        return self._begin_by(route, located, is_named, has_start, basis)

    def end(self, timing: Timing) -> bool | None:
        """Record the second event. None means host only by the rules, and False that there is no event to spare."""
        context, interval, handle = timing.context, timing.interval, timing.handle
        context.check()
        if timing.is_default and context.is_barrier(interval.basis):
            return None
        if handle == PER_THREAD_STREAM and interval.thread != _get_ident():  # here the handle is another stream's
            return None
        if not (event := context.pool.take()):
            return False
        entered, entered_id = timing.green or (context.handle, context.id)
        timing.timeline.mark_end(interval)
        code, recorded_ns, current_id, _ = self._calls.record(
            entered, entered_id, event, handle, None, entered_id if timing.green else None
        )
        self._thread.context_id = current_id
        if code or (interval.basis == SUSPECTED and not current_id):  # any launch leaves its thread with a context
            self.refuse_end(timing, event, code)
            return None
        timing.is_open = False
        interval.end_recorded_ns, interval.end = recorded_ns, event
        return True

    def refuse_end(self, timing: Timing, event: int, code: int) -> None:
        """Take back a second event that will not be read. If the code is an error of the driver's, raise that."""
        timing.context.pool.give_back(event)
        if code > 0:
            timing.context.note(error := self.driver.error(code))
            raise error

    def is_idle(self, timing: Timing) -> bool:
        """Whether the stream has finished all its work: for an exec that has no end event. Any thread may ask."""
        context, handle = timing.context, timing.handle
        context.check()
        with self.driver.querying(context.handle, context.id):
            return not self.driver.is_capturing(handle) and self.driver.is_idle(handle)

    def _begin_by(
        self, route: StreamRoute, located: Located, is_named: bool, has_start: bool, basis: int
    ) -> Timing | None:
        handle, context, timeline = located[0], route.context, route.timeline
        is_barrier = handle <= LEGACY_STREAM and not is_named and context.is_barrier(basis)
        has_room = timeline is None or timeline.pending < MOST_PENDING
        event = context.pool.take() if has_start and has_room and not is_barrier else 0
        required_id = self._thread.context_id if handle <= PER_THREAD_STREAM else None
        entered, entered_id = route.green or (context.handle, context.id)
        answer = self._calls.record(
            entered, entered_id, event, handle, timeline.stream_id if timeline else 0, required_id
        )
        return self._open(route, located, is_named, basis, event, answer, is_barrier)

    def _open(
        self,
        route: StreamRoute,
        located: Located,
        is_named: bool,
        basis: int,
        event: int,
        answer: Answer,
        is_barrier: bool,
    ) -> Timing | None:
        handle, device, _ = located
        context, timeline = route.context, route.timeline
        code, recorded_ns, current_id, found = answer
        self._thread.context_id = current_id
        if code:
            context.pool.give_back(event)
            if code == CAPTURING:
                return None
            raise self.driver.error(CONTEXT_IS_DESTROYED if code in (THREAD_MOVED, FOREIGN_STREAM) else code)
        if found is not None:
            timeline = self._routes.timeline(context, handle, *found)
            route = StreamRoute(context, timeline, route.green)
        assert timeline is not None
        self._routes.known[handle if handle > PER_THREAD_STREAM else (handle, device, current_id)] = route
        if timeline.is_blocking:
            context.has_blocking_stream |= basis == CHOSEN
            context.pool_has_blocking_stream = True
        if is_barrier:
            return None
        timing = Timing(route, timeline, Interval(_get_ident(), event, recorded_ns, basis), located)
        timing.is_default = handle <= LEGACY_STREAM and not is_named
        if event:
            timeline.mark_start(timing.interval)
        return timing


bind(Timer=Timer, Timing=Timing, get_ident=_get_ident)
