"""One thread wakes another."""

import contextlib

from gputrace.process.threads import new_lock

_LONGEST_WAIT_S = 3600.0


class Wakeup:
    """Unlike `threading.Event`, it takes no lock to ring, so a signal handler may ring it at any moment."""

    def __init__(self) -> None:
        self._silent = new_lock()
        self._silent.acquire()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is ringing already
            self._silent.release()

    def wait(self, seconds: float) -> bool:
        """Whether it rang, since the last wait or within the time."""
        return self._silent.acquire(True, min(max(seconds, 0), _LONGEST_WAIT_S))
