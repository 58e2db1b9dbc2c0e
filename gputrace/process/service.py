"""The base class of gputrace's background work, and the one loop that runs it."""

import _thread
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from gputrace.process import logs, thread_ids, threads
from gputrace.process.fork import reset_in_child

POLL_S = 0.01  # between two calls of `stuck_s`

_Answer = TypeVar("_Answer")
_AFTER_FAULT_S = 1.0
_POLLS_TO_BE_STUCK, _POLLS_IF_COMPUTING = 10, 200
_COMPUTING_S = 0.002  # of CPU time; a thread that only waits uses less in ten polls
_EAGER_STARTS, _START_AGAIN_S = 8, 0.1

_running: set["Service"] = set()
on_any_wake_up: list[Callable[[], object]] = []  # each is called before a service that has woken lets go of the GIL


class Service(ABC):
    """Recurring work on a thread of its own. Deadlines are on the clock of `time.monotonic()`.

    A subclass defines `tick`, and `flush`, `close`, `on_stop` and `after_fork` as it needs them. While it has no
    thread, as at interpreter shutdown, `call` and `wait_for` do its work on the caller's.
    """

    def __init__(self) -> None:
        self.stopped = self.has_thread = self.has_ended = False
        self.deadline = math.inf  # by which the tick in progress should return
        self.last_step_s = 0.0  # how long the latest tick took
        self._wakeup, self._ended = threads.Wakeup(), threads.Wakeup()
        self.wake = self._wakeup.wake  # makes the next tick come at once
        self._calls: deque[tuple[Callable[[], object], threads.Wakeup]] = deque()
        self._ticking, self._spawning = _thread.RLock(), threads.new_lock()
        self._ident: int | None = None
        self._failed_starts, self._start_at = 0, 0.0
        self._step_began = self._polled_step = time.monotonic()
        self._polls = self._idle_polls = 0
        self._cpu_clock: int | None = None
        self._polled_cpu_s = 0.0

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
        """Start the thread, unless it runs already. While none can be made, this is cheap enough to call often."""
        if self.has_thread or self.stopped or time.monotonic() < self._start_at or not self._spawning.acquire(False):
            return
        _running.add(self)
        self.has_thread = threads.spawn(self._run)
        if not self.has_thread:
            self._failed_starts += 1
            if self._failed_starts > _EAGER_STARTS:
                self._start_at = time.monotonic() + _START_AGAIN_S
            self._spawning.release()

    def stop(self, deadline: float = 0) -> None:
        """End the ticks, and wait until the deadline for the thread to finish."""
        was_stopped, self.stopped, self._ident = self.stopped, True, None
        _running.discard(self)
        self.wake()
        if self.has_thread and not self.has_ended:
            self._ended.wait(deadline - time.monotonic())
        elif not was_stopped:
            self._end()

    def defer(self, request: Callable[[], object]) -> threads.Wakeup:
        """Have `request` run before the next tick, and return what is signalled once it has."""
        self._calls.append((request, done := threads.Wakeup()))
        self.wake()
        return done

    def call(self, request: Callable[[], _Answer], deadline: float) -> _Answer | None:
        """Run `request` between two ticks, and return its result; or `None` if it failed or is late."""
        if thread_ids.get_ident() == self._ident:  # as from a handler of our own log lines
            return logs.guarded(request)
        if not self.has_thread:
            with threads.locked(self._ticking, deadline) as in_time:
                if in_time:
                    self._answer_calls()
                return logs.guarded(request) if in_time else None
        answers: list[_Answer] = []
        done = self.defer(lambda: answers.append(request()))
        return answers[0] if not self.stopped and self.wait_for(done, deadline) and answers else None

    def run_if_idle(self, work: Callable[[], object]) -> None:
        """Run `work` on the caller's thread, as if between two ticks, unless one is in progress."""
        with threads.locked(self._ticking, 0) as is_free:
            if is_free and not self.stopped:
                work()

    def wait_for(self, done: threads.Wakeup, deadline: float = math.inf) -> bool:
        """Return whether the service signals `done` by the deadline."""
        while (left_s := deadline - time.monotonic()) > 0:
            if done.wait(left_s if self.has_thread else min(left_s, self._tick(deadline))):
                return True
        return done.wait(0)

    def stuck_s(self) -> float:
        """Return how long the service has been at one step, or 0 until ten calls in a row have found it there.

        The calls are counted because time alone cannot tell a call that hangs from a process that gets little CPU.
        A step that is computing gets many more.
        """
        began, cpu_s = self._step_began, self._cpu_s()
        if began != self._polled_step:
            self._polled_step, self._polls = began, 0
        if not self._polls or cpu_s > self._polled_cpu_s + _COMPUTING_S:
            self._polled_cpu_s, self._idle_polls = cpu_s, 0
        is_stuck = self._idle_polls >= _POLLS_TO_BE_STUCK or self._polls >= _POLLS_IF_COMPUTING
        self._polls, self._idle_polls = self._polls + 1, self._idle_polls + 1
        return time.monotonic() - began if is_stuck else 0.0

    def _cpu_s(self) -> float:
        try:
            return 0.0 if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        except OSError:  # the thread has ended
            return 0.0

    def begin_step(self) -> None:
        """Record that the work has made progress, for `stuck_s`. Each tick does so by itself."""
        self._step_began = time.monotonic()

    def _answer_calls(self) -> None:
        while self._calls:
            request, done = self._calls.popleft()
            self.begin_step()
            logs.guarded(request)
            done.wake()

    def _tick(self, deadline: float = math.inf) -> float:
        with threads.locked(self._ticking, 0) as is_free:
            if not is_free:  # with no thread, several callers may be waiting
                return POLL_S
            self._answer_calls()
            if self.stopped:
                return 0
            self.deadline = deadline
            self.begin_step()
            idle_s = logs.guarded(self.tick)
            self.last_step_s = time.monotonic() - self._step_began
        return _AFTER_FAULT_S if idle_s is None else idle_s

    def _run(self) -> None:
        self._ident, self.has_thread = thread_ids.get_ident(), True
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(self._ident)
        while self._calls or not self.stopped:
            due_at = (idle_s := self._tick()) + time.monotonic()
            self._wakeup.wait(idle_s)
            for on_wake_up in list(on_any_wake_up):
                logs.guarded(on_wake_up)
            threads.note_wake_up(due_at)
        self._end()

    def _end(self) -> None:
        self.begin_step()
        logs.guarded(self.on_stop)
        self.has_ended = True
        self._ended.wake()


def start_missing_threads() -> None:
    """Try again for the services that could not have a thread when they were started."""
    for service in list(_running):
        service.start()


def _leave_to_parent() -> None:
    on_any_wake_up.clear()
    while _running:
        service = _running.pop()
        service.stopped, service._ident = True, None
        logs.guarded(service.after_fork)


reset_in_child(_leave_to_parent)
