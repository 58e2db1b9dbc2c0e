"""A destination as the pipeline sees it: it takes records at once, and accounts for every task."""

import _thread
import contextlib
import math
import time

from gputrace.delivery.backlog import Backlog, Counts
from gputrace.delivery.dispatcher import Dispatcher, Waiter
from gputrace.delivery.losses import Losses
from gputrace.delivery.registry import open_exporter, open_live_exporter
from gputrace.delivery.sender import Result, Sender, count_tasks
from gputrace.delivery.spool import Spool
from gputrace.delivery.spooler import Spooler
from gputrace.process import threads
from gputrace.process.networking import spawn_for_network
from gputrace.process.wakeup import Wakeup
from gputrace.schema.record import Attributes, Record
from gputrace.settings.table import Settings

__all__ = ["Counts", "Destination", "Result", "Sender", "open_exporter"]

_SPOOLING_S = 0.1  # the end of a deadline that is kept for the spool


class Destination:
    """Delivers on a thread of its own, so that it delays no other. Deadlines are in `time.monotonic()`."""

    def __init__(self, target: object, settings: Settings, resource: Attributes) -> None:
        self._exporter = open_live_exporter(target, settings)
        self.name = self._exporter.name
        self._backlog = Backlog(settings.buffer_size)
        self._losses = Losses(self.name, resource)
        self._spooler: Spooler | None = None
        if settings.spool_dir and self._exporter.remote:
            spool = Spool(settings.spool_dir, resource.get("service.name", ""), self.name)
            self._spooler = Spooler(spool, self._backlog, self._losses, settings)
        self._dispatcher = Dispatcher(Sender(self._exporter), self._backlog, self._losses, self._spooler, settings)
        self._wakeup, self._stopped = Wakeup(), Wakeup()
        self._closed = False
        self._drops = self._mishaps_told = 0
        self._stepping = _thread.RLock()
        self._threaded = spawn_for_network(self._work)

    def offer(self, records: list[Record], tasks: int) -> None:
        """Queue the records, of which `tasks` are tasks. The list is not changed, and must not be afterwards."""
        room = 0 if self._closed else max(0, self._backlog.capacity - self._backlog.held)
        if len(records) > room:
            records = records[:room]
            self.count_loss(tasks - (kept := count_tasks(records)), "exit" if self._closed else "overflow")
            tasks = kept
        if records and (self._spooler or self._backlog).add(records, tasks):
            self._wakeup.wake()

    def count_loss(self, tasks: int, reason: str) -> None:
        """Count tasks that never reached the backlog."""
        if tasks:
            already_due = self._losses.pending
            self._drops += 1
            self._backlog.count(dropped=tasks)
            # What is lost at exit has a line of its own, for all destinations.
            (self._losses.note if reason == "exit" else self._losses.add)(tasks, reason)
            if not already_due:
                self._wakeup.wake()

    @property
    def catching_up(self) -> bool:
        return self._backlog.catching_up

    def counts(self) -> Counts:
        return self._backlog.counts

    def retune(self, settings: Settings) -> None:
        """Follow new settings, but for `export` and `spool_dir`."""
        self._backlog.capacity = settings.buffer_size
        self._dispatcher.settings = settings
        if self._spooler:
            self._spooler.settings = settings
        self._wakeup.wake()

    def hurry(self) -> None:
        """Start delivering everything now."""
        self._dispatcher.hurried = True
        self._wakeup.wake()
        if self._spooler:
            self._spooler.hurry()

    def wait(self, deadline: float) -> bool:
        """Whether all that was offered is accepted by the deadline, with nothing lost since the last wait."""
        told = self._mishaps_told
        settled = self._settle(deadline)
        self._mishaps_told = self._drops + self._dispatcher.refusals + (self._spooler.evictions if self._spooler else 0)
        return settled and self._mishaps_told == told

    def close(self, deadline: float) -> int:
        """Deliver what can be, spool the rest, and return how many tasks that leaves, which are dropped."""
        if self._closed:
            return 0
        undelivered = 0
        if self._exporter.remote:
            self._settle(deadline - (_SPOOLING_S if self._spooler else 0))
        elif not self._settle(deadline - _SPOOLING_S):
            # The last of the time goes to the parcel in hand and a `loss` span, which tells of the rest.
            undelivered = sum(self._backlog.give_up(request) for request in self._backlog.in_memory()[1:])
            self._losses.note(undelivered, "exit")
            self._settle(max(deadline, time.monotonic() + _SPOOLING_S))
        self._closed = True
        self._wakeup.wake()
        if self._spooler:
            # Even with the time used up, a few milliseconds of local writing are better than a loss.
            self._spooler.save(deadline=max(deadline, time.monotonic() + _SPOOLING_S))
        undelivered += sum(self._backlog.give_up(request) for request in self._backlog.in_memory())
        self._drops += bool(undelivered)
        if self._spooler:
            self._losses.note(undelivered, "exit")
            self._spooler.close()
        if self._threaded:
            self._stopped.wait(deadline - time.monotonic())
        else:
            self._close_exporter()
        return undelivered

    def _settle(self, deadline: float) -> bool:
        if self._closed:
            return not self._backlog.head()
        waiter = Waiter(self._backlog.last_number)
        self._dispatcher.waiters.append(waiter)
        try:
            self.hurry()
            while not waiter.answered and (left_s := deadline - time.monotonic()) > 0:
                waiter.wakeup.wait(left_s if self._threaded else min(left_s, self._step_here(deadline)))
        finally:
            self._dispatcher.waiters.remove(waiter)
        return waiter.answered

    def _step_here(self, deadline: float) -> float:
        if not self._stepping.acquire(blocking=False):
            return 0.01
        try:
            return self._step(deadline)
        finally:
            self._stepping.release()

    def _step(self, deadline: float = math.inf) -> float:
        try:
            return self._dispatcher.step(deadline)
        except Exception:
            threads.report_fault()
            return 1.0

    def _work(self) -> None:
        while not self._closed:
            if (idle_s := self._step()) > 0:
                self._wakeup.wait(idle_s)
        self._close_exporter()
        self._stopped.wake()

    def _close_exporter(self) -> None:
        with contextlib.suppress(Exception):
            self._exporter.close()
