"""Record the two events around an exec. This is all that runs on the program's own threads: seven driver calls."""

import _thread
from collections.abc import Hashable

from gputrace.cuda import streams
from gputrace.cuda.context import Context
from gputrace.cuda.driver import CONTEXT_IS_DESTROYED, LEGACY_STREAM, PER_THREAD_STREAM, Driver, DriverError
from gputrace.cuda.timeline import Interval, Timeline

_MOST_TIMELINES = 1024


class Timing:
    """An exec that has begun. It holds the program's stream object, so that the handle stays alive."""

    __slots__ = ("context", "handle", "interval", "is_default", "is_open", "key", "owner", "timeline")

    def __init__(
        self, context: Context, timeline: Timeline, key: Hashable, handle: int, owner: object, takes_share: bool
    ) -> None:
        self.is_open = True
        self.context, self.timeline, self.key, self.handle, self.owner = context, timeline, key, handle, owner
        self.interval = Interval(timeline.name, takes_share)
        self.is_default = False  # the legacy stream, which nobody asked for by name

    def drop(self) -> None:
        if self.is_open:
            self.is_open = False
            self.timeline.drop(self.interval)

    __del__ = drop


class Timer:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.has_seen_cuda = False
        self.busy: dict[Context, None] = {}
        self._has_seen_context = False
        self._contexts: dict[int, Context] = {}
        self._timelines: dict[Hashable, tuple[Context, Timeline]] = {}
        self._sweep_at = _MOST_TIMELINES

    def has_context(self, current: int | None) -> bool:
        """Whether the program has a context on any thread, given this thread's."""
        if current is None:
            return False
        self.has_seen_cuda = True
        if not self._has_seen_context:
            devices = range(0 if current else self.driver.device_count())
            self._has_seen_context = bool(current) or any(map(self.driver.primary_context, devices))
        return self._has_seen_context

    def begin(self, located: streams.Located | None, takes_share: bool) -> Timing | None:
        """Record the first event, on the framework's current stream by default. None means host only by the rules.

        At a cap, or when the record fails, the result's interval has no start.
        """
        driver = self.driver
        if (current := driver.current_context()) is None:
            return None
        self.has_seen_cuda = True
        is_named = located is not None
        if located is None and (located := streams.current(self.has_context(current))) is None:
            return None
        handle, device, owner = located
        if handle <= PER_THREAD_STREAM:
            wanted = self._context_of_default_stream(current, device)
        else:
            wanted = current or driver.stream_context(handle)
        if not wanted:
            return None
        if wanted == current:
            return self._begin_in(wanted, handle, owner, is_named, takes_share)
        driver.push(wanted)
        try:
            return self._begin_in(wanted, handle, owner, is_named, takes_share)
        finally:
            driver.pop()

    def end(self, timing: Timing) -> bool | None:
        """Record the second event. None means host only by the rules, and False that there is no event to spare."""
        driver, context = self.driver, timing.context
        if context.error is not None:
            raise DriverError(context.error.code, str(context.error))
        if driver.context_id(None) == context.id:
            return self._end_in(timing)
        context.check_alive()
        driver.push(context.handle)
        try:
            return self._end_in(timing)
        finally:
            driver.pop()

    def ask_to_read(self, timing: Timing) -> None:
        timing.context.busy[timing.timeline] = None
        self.busy[timing.context] = None

    def is_idle(self, timing: Timing) -> bool:
        """Whether the stream has finished all its work: for an exec that could get no event. Any thread may ask."""
        if timing.context.error is not None or timing.handle == PER_THREAD_STREAM:
            return True  # it cannot be asked, at least from here
        with timing.context.querying():
            return not self.driver.is_capturing(timing.handle) and self.driver.is_idle(timing.handle)

    def _context_of_default_stream(self, current: int, device: int | None) -> int | None:
        if current:
            known = self._contexts.get(current)
            if device is None or device == (known.ordinal if known else self.driver.current_device()):
                return current
        return self.driver.primary_context(device or 0)  # a new thread's first work goes to device 0

    def _begin_in(self, current: int, handle: int, owner: object, is_named: bool, takes_share: bool) -> Timing | None:
        driver = self.driver
        if driver.is_capturing(handle):  # first: a capturing stream may refuse even to give its id
            return None
        key = self._key(handle)
        context, timeline = self._timelines.get(key) or self._add_timeline(key, handle)
        if context.error is not None:
            if context.error.code == CONTEXT_IS_DESTROYED:  # the stream answers, so its handle has a new life
                self._timelines.pop(key, None)
            raise DriverError(context.error.code, str(context.error))
        timing = Timing(context, timeline, key, handle, owner, takes_share)
        if handle <= LEGACY_STREAM and not is_named:
            if context.has_blocking_stream:  # an event here would make those streams wait for each other
                return None
            timing.is_default = True
        try:
            if context.handle == current:
                timeline.record_start(timing.interval, handle)
            else:
                driver.push(context.handle)
                try:
                    timeline.record_start(timing.interval, handle)
                finally:
                    driver.pop()
        except DriverError as error:
            context.note(error)
            if error.ends_context:
                raise
        return timing

    def _end_in(self, timing: Timing) -> bool | None:
        driver, context, handle = self.driver, timing.context, timing.handle
        if (timing.is_default and context.has_blocking_stream) or driver.is_capturing(handle):
            return None
        if handle == PER_THREAD_STREAM and self._key(handle) != timing.key:  # it has moved to another thread
            return None
        if not timing.timeline.record_end(timing.interval, handle):
            return False
        timing.is_open = False
        return True

    def _key(self, handle: int) -> Hashable:
        if self.driver.has_ids:
            return self.driver.stream_id(handle)
        thread = _thread.get_native_id() if handle == PER_THREAD_STREAM else 0
        return self.driver.stream_context(handle), handle or LEGACY_STREAM, thread

    def _add_timeline(self, key: Hashable, handle: int) -> tuple[Context, Timeline]:
        if len(self._timelines) >= self._sweep_at:  # some programs make a stream for each request
            for old_key, (context, timeline) in list(self._timelines.items()):
                if timeline.is_unused or context.error is not None:
                    self._timelines.pop(old_key, None)
            self._sweep_at = max(_MOST_TIMELINES, 2 * len(self._timelines))
        context = self._context(self.driver.stream_context(handle))
        if handle == PER_THREAD_STREAM or (handle > PER_THREAD_STREAM and self.driver.is_blocking(handle)):
            context.has_blocking_stream = True
        name = "-".join(f"{part:x}" for part in key if part) if isinstance(key, tuple) else str(key)
        return self._timelines.setdefault(key, (context, context.new_timeline(name)))

    def _context(self, handle: int) -> Context:
        unique_id = self.driver.context_id(handle)
        if (known := self._contexts.get(handle)) is not None:
            if known.id != unique_id:
                known.note(self.driver.error(CONTEXT_IS_DESTROYED))
            elif known.error is None or known.error.code != CONTEXT_IS_DESTROYED:
                return known
            self._contexts.pop(handle, None)
        self.driver.push(handle)
        try:
            return self._contexts.setdefault(handle, Context(self.driver, handle, unique_id))
        finally:
            self.driver.pop()
