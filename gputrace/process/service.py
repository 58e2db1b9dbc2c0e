"""The base class of gputrace's background work, and the one loop that runs it."""

import _thread
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from gputrace.process import threads
from gputrace.process.fork import reset_in_child

_Answer = TypeVar("_Answer")
_AFTER_FAULT_S = 1.0

_running: set["Service"] = set()


class Service(ABC):
    """Recurring work on a thread of its own. Deadlines are on the clock of `time.monotonic()`.

    A subclass defines `tick`, and `flush`, `close`, `on_stop` and `after_fork` as it needs them. While it has no
    thread, as at interpreter shutdown, `call` and `wait_for` do its work on the caller's.
    """

    def __init__(self) -> None:
        self.stopped = self.has_thread = False
        self.deadline = math.inf  # by which the tick in progress should return
        self._wakeup, self._ended = threads.Wakeup(), threads.Wakeup()
        self.wake = self._wakeup.wake  # makes the next tick come at once
        self._calls: deque[tuple[Callable[[], object], threads.Wakeup]] = deque()
        self._ticking = _thread.RLock()
        self._ident: int | None = None

    @abstractmethod
    def tick(self) -> float:
        """Do the work that is due, and return the seconds until more is."""

    def flush(self, deadline: float) -> object:
        """Pass on what the service holds, waiting no longer than the deadline."""
        return None

    def close(self, deadline: float) -> object:
        """Flush, and stop for good."""
        self.flush(deadline)
        self.stop()
        return None

    def on_stop(self) -> None:  # noqa: B027
        """Release what only the service's thread may touch, after its last tick."""

    def after_fork(self) -> None:  # noqa: B027
        """Release what belongs to the parent, in a forked child. The child starts new services of its own."""

    def start(self) -> None:
        _running.add(self)
        self.has_thread = threads.spawn(self._run)

    def stop(self, deadline: float = 0) -> None:
        """End the ticks, and wait until the deadline for the thread to finish."""
        self.stopped, self._ident = True, None
        _running.discard(self)
        self.wake()
        if self.has_thread:
            self._ended.wait(deadline - time.monotonic())
        else:
            threads.guarded(self.on_stop)

    def call(self, request: Callable[[], _Answer], deadline: float) -> _Answer | None:
        """Run `request` between two ticks, and return its result; or `None` if it failed or is late."""
        if not self.has_thread or threads.get_ident() == self._ident:  # as from a handler of our own log lines
            return threads.guarded(request)
        answers: list[_Answer] = []
        done = threads.Wakeup()
        self._calls.append((lambda: answers.append(request()), done))
        self.wake()
        return answers[0] if not self.stopped and self.wait_for(done, deadline) and answers else None

    def wait_for(self, done: threads.Wakeup, deadline: float = math.inf) -> bool:
        """Return whether the service signals `done` by the deadline."""
        while (left_s := deadline - time.monotonic()) > 0:
            if done.wait(left_s if self.has_thread else min(left_s, self._tick(deadline))):
                return True
        return done.wait(0)

    def _tick(self, deadline: float = math.inf) -> float:
        with threads.locked(self._ticking, 0) as is_free:
            if not is_free:  # with no thread, several callers may be waiting
                return 0.01
            self.deadline = deadline
            idle_s = threads.guarded(self.tick)
        return _AFTER_FAULT_S if idle_s is None else idle_s

    def _run(self) -> None:
        self._ident = threads.get_ident()
        while self._calls or not self.stopped:
            while self._calls:
                request, done = self._calls.popleft()
                threads.guarded(request)
                done.wake()
                del request
            if not self.stopped:
                self._wakeup.wait(self._tick())
        threads.guarded(self.on_stop)
        self._ended.wake()


def _leave_to_parent() -> None:
    while _running:
        service = _running.pop()
        service.stopped, service._ident = True, None
        threads.guarded(service.after_fork)


reset_in_child(_leave_to_parent)
