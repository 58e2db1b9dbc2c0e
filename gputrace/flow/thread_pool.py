"""Threads that take jobs in order, and are started as they are needed.

The standard pool would not do: it refuses jobs once exit has begun, when a chain must still go on.
"""

import threading
from collections import deque
from collections.abc import Callable

from gputrace.core import values
from gputrace.core.worker import this_thread
from gputrace.process import logs, threads

Job = Callable[[], object]


class ThreadPool:
    """Up to `size` threads. Where none can be started, a job runs on the thread that puts it."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._is_closed = False

    def put(self, job: Job) -> None:
        with self._changed:
            if len(self._jobs) >= self._idle and len(self._threads) < self._size:
                thread = threads.spawn_listed(self._work, f"{self._name}_{len(self._threads)}")
                self._threads += [thread] if thread else []
            if self._threads:
                self._jobs.append(job)
                self._changed.notify()
                return
        _do(job)

    def close(self) -> None:
        """Let the threads end once there are no jobs."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def join(self) -> None:
        for thread in self._threads.copy():
            thread.join()

    def includes_caller(self) -> bool:
        return any(thread.ident == threading.get_ident() for thread in self._threads.copy())

    def _work(self) -> None:
        this_thread.current[1].pool = values.label(self._name)
        while (job := self._take()) is not None:
            _do(job)
            del job

    def _take(self) -> Job | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            self._idle -= 1
            return self._jobs.popleft() if self._jobs else None


def _do(job: Job) -> None:
    try:
        job()
    except BaseException:  # a future lets its callback's SystemExit through
        logs.report_fault()
