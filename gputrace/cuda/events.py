"""A context's events, which are made once and used again."""

from gputrace.cuda.driver import Driver
from gputrace.cuda.event_calls import EventCalls
from gputrace.native.twins import bind

MOST_EVENTS = 32_768
_SMALLEST_STEP, _LARGEST_STEP = 256, 512


class EventPool:
    """The events of one context. Taking and giving back are single list operations, so they need no lock.

    No event is ever destroyed: that is unsafe after a fork or a reset, and the driver frees them with the context.
    """

    __slots__ = ("_calls", "_context", "_created", "_driver", "_free", "withheld")

    def __init__(self, driver: Driver, calls: EventCalls, context: int, context_id: int) -> None:
        self._driver, self._calls, self._context = driver, calls, (context, context_id)
        self._created = 0
        self._free: list[int] = []
        self.withheld = 0  # an exec's event that the clock has kept, and that must never be recorded again

    def take(self) -> int:
        """An event, or 0 at the cap."""
        while True:
            try:
                return self._free.pop()
            except IndexError:
                if self._created >= MOST_EVENTS:
                    return 0
                self._grow()

    def give_back(self, event: int) -> None:
        if event and event != self.withheld:
            self._free.append(event)

    def _grow(self) -> None:
        # By more than is needed: making an event waits for the driver's lock even where recording one does not.
        step = min(max(self._created, _SMALLEST_STEP), _LARGEST_STEP, MOST_EVENTS - self._created)
        code, events = self._calls.create(*self._context, step)
        self._created += len(events)
        self._free += events
        if not events:
            self._driver.check(code)


bind(EventPool=EventPool)
