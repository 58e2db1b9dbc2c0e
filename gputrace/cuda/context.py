"""What is kept for one CUDA context: its events, its clock and its streams' timelines."""

from gputrace.cuda.clock import Clock
from gputrace.cuda.driver import Driver, DriverError
from gputrace.cuda.event_calls import EventCalls
from gputrace.cuda.events import EventPool
from gputrace.cuda.timeline import SUSPECTED, Timeline


class Context:
    """A context of the program's. A green context has none of its own, and uses that of its device's primary one."""

    def __init__(self, driver: Driver, calls: EventCalls, handle: int, unique_id: int) -> None:
        self.handle, self.id = handle, unique_id
        with driver.entered(handle, unique_id):
            self.ordinal = driver.current_device()
        self._names = f"cuda:{self.ordinal}", driver.device_uuid(self.ordinal)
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
