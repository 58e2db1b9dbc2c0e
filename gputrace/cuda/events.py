"""A context's events, which are made once and used again."""

from gputrace.cuda.driver import Driver, DriverError

MOST_EVENTS = 32_768
_SMALLEST_STEP, _LARGEST_STEP = 256, 512


class EventPool:
    """No event is ever destroyed: that is unsafe after a fork or a reset, and the driver frees them with the context.

    Taking and giving back are single list operations, so they need no lock.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._created = 0
        self._free: list[int] = []
        self.give_back = self._free.append

    def take(self) -> int | None:
        """An event, or None at the cap. The pool's context must be current."""
        while True:
            try:
                return self._free.pop()
            except IndexError:
                if self._created >= MOST_EVENTS:
                    return None
                self._grow()

    def _grow(self) -> None:
        # By more than is needed, so that a warm pool has room for the odd late poll.
        step = min(max(self._created, _SMALLEST_STEP), _LARGEST_STEP, MOST_EVENTS - self._created)
        for made in range(step):
            try:
                self._free.append(self._driver.create_event())
            except DriverError as error:
                if error.ends_context or not made:
                    raise
                return
            self._created += 1
