"""The one background thread that owns the processor. Other threads ask it to do things, and so share no lock."""

import time
from collections import deque
from collections.abc import Callable

from gputrace.process import threads
from gputrace.process.wakeup import Wakeup


class Writer:
    def __init__(self, tick: Callable[[], float]) -> None:
        """`tick` does the regular work, and returns the seconds until it is due again."""
        self._tick = tick
        self._requests: deque[tuple[Callable[[], object], Wakeup]] = deque()
        self._wakeup = Wakeup()
        self._stopped = False
        self._threaded = False
        self._ident: int | None = None
        self.wake = self._wakeup.wake

    def start(self) -> None:
        self._threaded = threads.spawn(self._work)

    def stop(self) -> None:
        self._stopped, self._ident = True, None
        self.wake()

    def call(self, request: Callable[[], object], deadline: float) -> bool:
        """Have `request` run, and return whether it had by the deadline."""
        if not self._threaded or threads.get_ident() == self._ident:  # as from a handler of our own log lines
            _guarded(request)
            return True
        done = Wakeup()
        self._requests.append((request, done))
        self.wake()
        return not self._stopped and done.wait(deadline - time.monotonic())

    def _work(self) -> None:
        self._ident = threads.get_ident()
        while self._requests or not self._stopped:
            while self._requests:
                request, done = self._requests.popleft()
                _guarded(request)
                done.wake()
                del request
            if not self._stopped:
                idle_s = _guarded(self._tick)
                self._wakeup.wait(idle_s if isinstance(idle_s, float) else 1.0)


def _guarded(work: Callable[[], object]) -> object:
    try:
        return work()
    except Exception:
        threads.report_fault()
        return None
