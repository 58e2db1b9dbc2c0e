"""What is kept for one CUDA context, and the reading of its finished work."""

import contextlib
from collections.abc import Iterator

from gputrace.cuda.clock import Clock
from gputrace.cuda.driver import CONTEXT_IS_DESTROYED, Driver, DriverError
from gputrace.cuda.events import EventPool
from gputrace.cuda.timeline import Interval, Timeline, Times

_MOST_FAILED_READS = 3


class Context:
    """Make it while `handle` is current."""

    def __init__(self, driver: Driver, handle: int, unique_id: int | None) -> None:
        self._driver = driver
        self.handle, self.id = handle, unique_id
        self.ordinal = driver.current_device()
        self.device, self.device_uuid = f"cuda:{self.ordinal}", driver.device_uuid(self.ordinal)
        self.has_blocking_stream = False
        self.error: DriverError | None = None  # once set, none of the context's handles is used again
        self.busy: dict[Timeline, None] = {}  # those with marks to read, in the order of their turns
        self._pool = EventPool(driver)
        self._clock = Clock(driver, self._pool)
        self._failed_reads = 0

    def new_timeline(self, name: str) -> Timeline:
        return Timeline(self._driver, self._pool, self._clock, name)

    def note(self, error: DriverError) -> None:
        if error.ends_context and self.error is None:
            self.error = error

    def check_alive(self) -> None:
        """After a reset the handle is the same, but the id is not, and using an old event could crash the driver."""
        if self._driver.context_id(self.handle) != self.id:
            raise self._driver.error(CONTEXT_IS_DESTROYED)

    @contextlib.contextmanager
    def querying(self) -> Iterator[None]:
        """Make it safe for this thread to ask about the context's work, even during a graph capture."""
        self.check_alive()
        mode = self._driver.exchange_capture_mode()
        try:
            self._driver.push(self.handle)
            try:
                yield
            finally:
                self._driver.pop()
        finally:
            self._driver.exchange_capture_mode(mode)

    def read(self, most: int) -> list[tuple[Interval, Times | DriverError | None]]:
        """The execs that are over, each with its times, the fault that ended it, or None if it was not measured."""
        finished: list[tuple[Interval, Times | None]] = []
        if self.error is None:
            try:
                with self.querying():
                    if self._clock.renew():
                        self._read_timelines(finished, most)
                self._failed_reads = 0
            except DriverError as error:
                self.note(error)
                self._failed_reads += 1
                if self._failed_reads >= _MOST_FAILED_READS:
                    self.error = self.error or error
        if self.error is None:
            return [*finished]
        fault = self.error if self.error.sticky else None
        return [*finished, *((interval, fault) for interval in self.drain())]

    def drain(self) -> list[Interval]:
        ended = []
        for timeline in list(self.busy):
            self.busy.pop(timeline, None)
            ended += timeline.drain()
        return ended

    def _read_timelines(self, finished: list[tuple[Interval, Times | None]], most: int) -> None:
        for timeline in list(self.busy):
            if len(finished) >= most:
                return
            # Out first: a thread that ends an exec meanwhile puts it back.
            self.busy.pop(timeline, None)
            try:
                timeline.read(finished, most)
            finally:
                if timeline.pending:
                    self.busy[timeline] = None
