"""One destination of a running program. It takes records at once, delivers them, and accounts for every task."""

import _thread
import contextlib
import errno
import math
import time
from collections.abc import Callable

from gputrace.delivery.backlog import Backlog, PendingRequest, TaskCounts
from gputrace.delivery.losses import Losses
from gputrace.delivery.registry import open_live_exporter
from gputrace.delivery.sender import Attempt, Piece, Sender, count_tasks
from gputrace.delivery.spool import Spool
from gputrace.delivery.spooler import Spooler
from gputrace.process import logs, threads
from gputrace.process.service import Service
from gputrace.schema.record import Attributes, Record
from gputrace.settings.table import Settings

_ADOPTING_S = 0.25  # how long a flush waits to hear what dead processes left in the spool
_IDLE_S = 5.0
# Ages of a request's oldest record, in flush intervals: when it is sent, and how much later yielding the GIL ends.
_DUE_AGE, _LATE_BY = 0.25, 0.1
_REMOTE_DUE_AGE = 0.5  # a request costs as much as a hundred spans; but from this age a spool would take them
_STARVED_AGE = 0.05  # when it is written while our threads are starved
_FREE_SLICE = 400
_FLUSH_BACKOFF_S = 0.25  # the longest backoff while a flush waits
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SHORTAGE_BACKOFF_S = 1.0


class Destination(Service):
    """A backlog and the exporter that empties it. Each has a thread of its own, so that it delays no other."""

    def __init__(self, target: object, settings: Settings, resource: Attributes, *, check_spool: bool) -> None:
        super().__init__()
        self.drain_buffer: Callable[[], object] = lambda: None  # the writer's work, on the caller's thread
        self._exporter = open_live_exporter(target, settings)
        self.name = self._exporter.name
        self._settings = self._exporter_settings = settings
        self._backlog = Backlog(settings.buffer_size, settings.payload_limit)
        self._losses = Losses(self.name, resource)
        self._spooler: Spooler | None = None
        if settings.spool_dir and self._exporter.remote:
            spool = Spool(settings.spool_dir, resource.get("service.name", ""), self.name)
            if check_spool:
                spool.check()
            self._spooler = Spooler(spool, self._backlog, self._losses, settings, self.wake)
        self._sender = Sender(self._exporter, has_spool=self._spooler is not None)
        self._giving_up = _thread.RLock()
        self._undelivered = 0
        self._discarded: list[object] = []
        self._close_by = 0.0
        self._flush_asked = False
        self._waiters: dict[threads.Wakeup, int] = {}  # each waits for the requests up to this number
        self._drops = self._refusals = self._failures_seen = 0
        # Only `tick` uses the rest.
        self._request: PendingRequest | None = None
        self._pieces: list[Piece] = []
        self._flush_to: int | None = None  # the last request of a flush, until the exporter has been flushed
        self._accepting = True  # whether the receiver took the last thing that it was sent
        self._failed_at = self._report_at = self._late_at = self._refilled_at = 0.0
        self.start()
        if self._spooler:
            self._spooler.start()

    def offer(self, records: list[Record], tasks: int, payload_size: int, since: float) -> None:
        """Queue the records, of which `tasks` are tasks. The list is not changed, and must not be afterwards."""
        room = 0 if self.stopped else self._backlog.room(payload_size)
        if len(records) > room:
            records = records[:room]
            self.count_loss(tasks - (kept := count_tasks(records)), "exit" if self.stopped else "overflow")
            tasks = kept
        if records and self._backlog.add(records, tasks, payload_size, since):
            self.wake()
        if self._spooler and self._backlog.half_full:
            self._spooler.wake()

    def count_loss(self, tasks: int, reason: str) -> None:
        """Count tasks that never reached the backlog."""
        if tasks:
            already_due = self._losses.pending
            self._drops += 1
            self._backlog.count(dropped=tasks)
            # What is lost at exit has a line of its own, for all destinations.
            (self._losses.note if reason == "exit" else self._losses.add)(tasks, reason)
            if not already_due:
                self.wake()

    @property
    def catching_up(self) -> bool:
        return self._backlog.catching_up

    @property
    def disk_writer(self) -> Service | None:
        """The service that puts its records on a disk, if there is one."""
        return self if self._exporter.on_disk else self._spooler

    def counts(self) -> TaskCounts:
        return self._backlog.counts

    def retune(self, settings: Settings) -> None:
        """Follow new settings, except `export` and `spool_dir`."""
        self._backlog.capacity, self._backlog.capacity_bytes = settings.buffer_size, settings.payload_limit
        self._settings = settings
        if self._spooler:
            self._spooler.retune(settings)
        self.wake()

    def begin_flush(self) -> None:
        """Start delivering everything now, without waiting for the result."""
        self._flush_asked = True
        self.wake()
        if self._spooler:
            self._spooler.begin_flush()

    def flush(self, deadline: float) -> bool:
        """Return whether all that was offered is accepted by the deadline, with nothing lost since the last flush."""
        seen = self._failures_seen
        settled = self.settle(deadline)
        self._failures_seen = self._drops + self._refusals + (self._spooler.evictions if self._spooler else 0)
        return settled and self._failures_seen == seen

    def begin_close(self, network_deadline: float, disk_deadline: float) -> dict[Service, float]:
        """Send no more records. Return the services that still have to account for the rest, each with its deadline."""
        self._close_by = disk_deadline if self._exporter.on_disk else network_deadline
        self.stop()
        if not self._spooler:
            return {self: self._close_by}
        self._spooler.begin_close(disk_deadline - (disk_deadline - time.monotonic()) / 5, self.give_up)
        return {self._spooler: disk_deadline}

    def give_up(self) -> int:
        """Count what is still in memory as lost at exit, and return how many tasks that has been in all."""
        with self._giving_up:
            for request in self._backlog.in_memory():
                if not self.has_ended:
                    self._discarded.append(request.parts)  # freeing them takes long, and `loss` spans come first
                self._losses.note(tasks := self._backlog.give_up(request), "exit")
                self._undelivered += tasks
            return self._undelivered

    def on_stop(self) -> None:
        """Send the `loss` spans. No request is in progress now, so no task can be both written and counted as lost."""
        if not self._spooler:
            self.give_up()
            self.deadline = max(self._close_by, time.monotonic() + 0.1)
            if self._accepting or self._exporter.on_disk:
                self._report_all_losses()
        with contextlib.suppress(Exception):
            self._exporter.close()
        self._discarded.clear()

    def settle(self, deadline: float) -> bool:
        """Return whether every record that was offered has been accepted or rejected by the deadline."""
        if self.stopped:
            return not self._backlog.head()
        if self._spooler:
            self._spooler.call(self._spooler.adopt, min(deadline, time.monotonic() + _ADOPTING_S))
        done = threads.Wakeup()
        self._waiters[done] = self._backlog.last_number
        try:
            self.begin_flush()
            return self.wait_for(done, deadline)
        finally:
            self._waiters.pop(done, None)

    def tick(self) -> float:
        """Send the oldest request once, if it is due, and serve the flushes that are waiting."""
        if self._exporter_settings is not self._settings:
            self._exporter_settings = self._settings
            self._exporter.retune(self._exporter_settings)
        if self._flush_asked:
            self._flush_asked = False
            self._flush_to = self._backlog.last_number
            self._sender.retry_at = 0.0
        if self._request and self._request.gone:
            self._request, self._pieces = None, []
        self._finish_flush()
        if self._accepting and time.monotonic() >= self._report_at:
            self._report_losses()

        idle_s = min(self._exporter.tend(), _IDLE_S)
        if self._exporter.on_disk and threads.is_starved():
            idle_s = min(idle_s, self._take_fresh_records())
        request = self._request or self._backlog.head()
        if self._accepting and self._losses.pending:
            idle_s = min(idle_s, self._report_at - time.monotonic())
        if request is None:
            return idle_s
        if (early_s := self._due(request) - time.monotonic()) > 0:
            return min(idle_s, early_s)
        if request is self._request or self._open(request):
            self._send(request)
        return 0

    def _take_fresh_records(self) -> float:
        """Fill the next request on this thread, so that one turn at the GIL takes a record all the way to the disk."""
        now, interval_s = time.monotonic(), _STARVED_AGE * self._settings.flush_interval
        if now >= self._refilled_at + interval_s:
            self._refilled_at = now
            self.drain_buffer()
            if request := self._backlog.head():
                self._backlog.seal(request)
        return self._refilled_at + interval_s - now

    def _due(self, request: PendingRequest) -> float:
        sender = self._sender
        if self._waiters:
            return max(sender.allowed_at, min(sender.retry_at, self._failed_at + _FLUSH_BACKOFF_S))
        ready = request.sealed or self._flush_to is not None
        return max(sender.due_at, 0 if ready else request.since + self._due_age() * self._settings.flush_interval)

    def _due_age(self) -> float:
        return _REMOTE_DUE_AGE if self._exporter.remote and not self._spooler and not threads.is_starved() else _DUE_AGE

    def _finish_flush(self) -> None:
        """Flush the exporter and wake the waiters, once all the requests that they wait for are settled."""
        waiters = self._waiters.copy()
        head = self._backlog.head()
        unsettled = head.number if head else math.inf
        served = [done for done, number in waiters.items() if number < unsettled]
        if self._flush_to is not None and self._flush_to < unsettled:
            self._flush_to = None
        elif not served:
            return
        self._report_all_losses()
        try:
            self._exporter.flush()
        except Exception:
            self._refusals += 1
            logs.report_fault()
        for done in served:
            self._waiters.pop(done, None)
            done.wake()

    def _send(self, request: PendingRequest) -> None:
        records, items = self._pieces[-1]
        attempt = self._sender.attempt(self._pieces, self.deadline)
        outcome = attempt.outcome
        if outcome.too_large:
            return
        self._accepting = bool(attempt.accepted) or not (outcome.retry or attempt.refused)
        if not outcome.retry:
            self._losses.recovery()
        else:
            self._failed_at = time.monotonic()
            if attempt.stalled:
                self._losses.outage(outcome.reason, "the spool" if self._spooler else "memory")
                return
        self._account(request, attempt)
        if not self._exporter.remote and self._yields_gil():
            threads.pause()
        # Freeing them takes as long as sending them did.
        while len(records) > _FREE_SLICE and self._yields_gil():
            del records[-_FREE_SLICE:], items[-_FREE_SLICE:]
            threads.pause()

    def _open(self, request: PendingRequest) -> bool:
        if self._spooler:
            self._spooler.protect(request)
        if request.gone:
            return False
        # A record in the spool is safe from a kill, and so is in no hurry.
        late_s = (self._due_age() + _LATE_BY) * self._settings.flush_interval
        self._late_at = math.inf if request.path else request.since + late_s
        try:
            records = self._backlog.load(request, self._yields_gil)
            if not records:
                raise ValueError("it is empty")
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _SHORTAGES:  # nothing is wrong with the file
                self._failed_at = time.monotonic()
                self._sender.retry_at = self._failed_at + _SHORTAGE_BACKOFF_S
                self._losses.outage(str(error.strerror), "the spool")
                return False
            self._refusals += 1
            self._losses.add(self._backlog.give_up(request), "spool", f"{request.path} cannot be read: {error}")
            return False
        self._request, self._pieces = request, self._sender.prepare(records, yield_gil=self._yields_gil)
        return True

    def _yields_gil(self) -> bool:
        return not (self._backlog.crowded or self._waiters or self.stopped) and time.monotonic() < self._late_at

    def _account(self, request: PendingRequest, attempt: Attempt) -> None:
        self._refusals += attempt.refused
        left = [record for records, _ in self._pieces for record in records]
        if self._backlog.settle(request, attempt.accepted, attempt.rejected, left):
            self._losses.add(attempt.rejected, self._exporter.rejection, attempt.outcome.reason)
        elif self.stopped and not self._spooler:  # it was given up during a write that has now returned
            with self._giving_up:
                self._backlog.count(exported=attempt.accepted, dropped=-attempt.accepted)
                self._losses.note(-attempt.accepted, "exit")
        for file in attempt.outcome.deleted:
            if file.own:
                self._backlog.count(exported=-file.tasks, dropped=file.tasks)
            self._losses.add(file.tasks, "max_disk")
            self._losses.note(file.recorded_losses, "max_disk")
        if not left:
            self._request, self._pieces = None, []

    def _report_all_losses(self) -> None:
        # The losses that were tried before go first, and then the ones counted since.
        if self._report_losses():
            self._report_losses()

    def _report_losses(self) -> bool:
        """Send the `loss` spans once, and return whether there were any and they were accepted."""
        if not self._losses.pending:
            return False
        self._report_at = time.monotonic() + self._settings.flush_interval / 4
        if time.monotonic() < self._sender.allowed_at:
            return False
        # One a request, so that a partial rejection cannot be mistaken for that of a task, or of another loss.
        for span in self._losses.due():
            outcome = self._sender.attempt(self._sender.prepare([span], self._yields_gil), self.deadline).outcome
            if outcome.retry or outcome.rejected or outcome.rejected_count:
                self._accepting = False
                return False
            self._losses.settle([span])
        return True
