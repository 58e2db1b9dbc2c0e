"""The program's CUDA contexts, and which of them and which timeline a stream's handle leads to."""

import _thread
from collections.abc import Hashable

from gputrace.cuda.clock import Clock
from gputrace.cuda.driver import CONTEXT_IS_DESTROYED, Driver, DriverError
from gputrace.cuda.event_calls import EventCalls
from gputrace.cuda.events import EventPool
from gputrace.cuda.streams import LEGACY_STREAM, PER_THREAD_STREAM
from gputrace.cuda.timeline import SUSPECTED, Timeline
from gputrace.native.twins import bind

_MOST_KEPT = 1024

devices_in_use: dict[str, str] = {}  # the name of each UUID on which an exec has been timed


class Context:
    """A context of the program's. A green context has none of its own, and uses that of its device's primary one."""

    __slots__ = (
        *("handle", "id", "ordinal", "_names", "has_blocking_stream", "pool_has_blocking_stream"),
        *("error", "pool", "clock"),
    )

    def __init__(self, driver: Driver, calls: EventCalls, handle: int, unique_id: int) -> None:
        self.handle, self.id = handle, unique_id
        with driver.entered(handle, unique_id):
            self.ordinal = driver.current_device()
        self._names = f"cuda:{self.ordinal}", driver.device_uuid(self.ordinal)
        devices_in_use[self._names[1]] = self._names[0]
        self.has_blocking_stream = False  # a task has been timed on one
        self.pool_has_blocking_stream = False  # a pool task has been seen to use one
        self.error: DriverError | None = None  # once set, none of the context's handles is used again
        self.pool = EventPool(driver, calls, handle, unique_id)
        self.clock = Clock(driver, calls, self.pool, handle, unique_id)

    def new_timeline(self, stream_id: int, is_blocking: bool, name: str) -> Timeline:
        return Timeline(self.pool, self.clock, stream_id, is_blocking, (*self._names, name))

    def is_barrier(self, basis: int) -> bool:
        """Whether an event on the legacy stream would make streams that are in use wait for each other."""
        return self.has_blocking_stream or (basis == SUSPECTED and self.pool_has_blocking_stream)

    def note(self, error: DriverError) -> None:
        if error.ends_context and self.error is None:
            self.error = error

    def check(self) -> None:
        if self.error is not None:
            raise DriverError(self.error.code, str(self.error))


class StreamRoute:
    """Where a handle led when it was last used. Handles recur, so each record checks that it still does."""

    __slots__ = ("context", "green", "timeline")

    def __init__(self, context: Context, timeline: Timeline | None, green: tuple[int, int] | None = None) -> None:
        self.context, self.timeline = context, timeline
        # A green context's handle and id, for its default stream. Only a thread that has it current may use that.
        self.green = green


class Routes:
    """Finds routes. That takes many driver calls, so the answers are kept."""

    __slots__ = ("_calls", "_contexts", "_driver", "_sweep_at", "_timelines", "known", "likeliest")

    def __init__(self, driver: Driver, calls: EventCalls) -> None:
        self._driver, self._calls = driver, calls
        # By handle; for a default stream, by handle, device and the id of the thread's context.
        self.known: dict[Hashable, StreamRoute] = {}
        # The route to try first for a new stream, as some programs make one for each request.
        self.likeliest: StreamRoute | None = None
        self._contexts: dict[int, Context] = {}
        self._timelines: dict[Hashable, tuple[Context, Timeline]] = {}
        self._sweep_at = _MOST_KEPT

    def find(self, handle: int, device: int | None, current: int) -> StreamRoute | None:
        """The route of a handle; None if it is being captured, or is the default stream of no context."""
        driver = self._driver
        if handle <= PER_THREAD_STREAM and not (current and device in (None, driver.current_device())):
            primary = driver.primary_context(device or 0)  # a new thread's first work goes to device 0
            return StreamRoute(self._context(primary), None) if primary else None
        if driver.is_capturing(handle):  # first: a capturing stream may refuse other questions
            return None
        if (primary := driver.green_parent(handle)) is None:
            self.likeliest = StreamRoute(self._context(driver.stream_context(handle)), None)
            return self.likeliest
        # The polling thread may not enter a green context, and the primary one's events work on its streams.
        context = self._context(primary)
        green = (current, driver.context_id()) if handle <= PER_THREAD_STREAM else None
        return StreamRoute(context, self.timeline(context, handle, driver.stream_id(handle), False), green)

    def timeline(self, context: Context, handle: int, stream_id: int, is_blocking: bool) -> Timeline:
        thread = _thread.get_native_id() if handle == PER_THREAD_STREAM else 0
        is_blocking = handle == PER_THREAD_STREAM or (handle > PER_THREAD_STREAM and is_blocking)
        # Before CUDA 12 a stream has no id.
        name = str(stream_id or "-".join(f"{part:x}" for part in (context.id, handle or LEGACY_STREAM, thread) if part))
        if (known := self._timelines.get((context, name))) is None:
            self._sweep()
            timeline = context.new_timeline(stream_id, is_blocking, name)
            known = self._timelines.setdefault((context, name), (context, timeline))
        return known[1]

    def _sweep(self) -> None:
        if len(self._timelines) >= self._sweep_at:
            for key, (context, timeline) in self._timelines.copy().items():
                if timeline.is_unused or context.error is not None:
                    self._timelines.pop(key, None)
            self.known.clear()
            self._sweep_at = max(_MOST_KEPT, 2 * len(self._timelines))

    def _context(self, handle: int) -> Context:
        if not (unique_id := self._driver.context_id(handle)):
            raise self._driver.error(CONTEXT_IS_DESTROYED)
        known = self._contexts.get(handle)
        if known is not None and known.id == unique_id and known.error is None:
            return known
        context = Context(self._driver, self._calls, handle, unique_id)
        if known is not None:
            known.note(self._driver.error(CONTEXT_IS_DESTROYED))
            context.pool.give_back(context.pool.take())  # raises for as long as a fault lasts
            if self._contexts.get(handle) is known:
                self._contexts[handle] = context
        return self._contexts.setdefault(handle, context)


bind(Context=Context, Routes=Routes, StreamRoute=StreamRoute)
