"""The work of a destination's thread: decide what is due, send it, and account for the answer."""

import errno
import math
import time
from dataclasses import dataclass, field

from gputrace.delivery.backlog import Backlog, PendingRequest
from gputrace.delivery.losses import Losses
from gputrace.delivery.sender import Attempt, Piece, Sender
from gputrace.delivery.spooler import Spooler
from gputrace.process import threads
from gputrace.process.wakeup import Wakeup
from gputrace.settings.table import Settings

_IDLE_S = 5.0
_FREE_SLICE = 150
_IMPATIENT_BACKOFF_S = 0.25  # while someone waits
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SHORTAGE_BACKOFF_S = 1.0


@dataclass(slots=True, eq=False)
class Waiter:
    """Someone who waits for the parcels up to this number."""

    number: int
    wakeup: Wakeup = field(default_factory=Wakeup)
    answered: bool = False


class Dispatcher:
    """One thread at a time calls `step`. Others may set `settings` and `hurried`, and add to `waiters`."""

    def __init__(
        self, sender: Sender, backlog: Backlog, losses: Losses, spooler: Spooler | None, settings: Settings
    ) -> None:
        self.settings = self._tuned_to = settings
        self.hurried = False
        self.waiters: list[Waiter] = []
        self.refusals = 0
        self._sender, self._backlog, self._losses, self._spooler = sender, backlog, losses, spooler
        self._request: PendingRequest | None = None
        self._pieces: list[Piece] = []
        self._rush_to: int | None = None  # the last parcel that was hurried, until the exporter has been flushed
        self._failed_at = 0.0
        self._taking = True  # whether the destination took the last thing that it was sent
        self._report_at = 0.0

    def step(self, deadline: float = math.inf) -> float:
        """Do the next thing, and return the seconds until another is due."""
        exporter = self._sender.exporter
        if self._tuned_to is not self.settings:
            self._tuned_to = self.settings
            exporter.retune(self._tuned_to)
        if hurried := self.hurried:
            self.hurried = False
            self._rush_to = self._backlog.last_number
            self._sender.retry_at = 0.0
        if self._request and self._request.gone:
            self._request, self._pieces = None, []
        if self._spooler and not self._request:
            self._spooler.adopt(at_once=hurried)
        self._finish_rush(deadline)
        if self._taking and self._losses.pending and time.monotonic() >= self._report_at:
            self._report_losses(deadline)

        request = self._request or self._backlog.head()
        idle_s = min(exporter.tend(), _IDLE_S)
        if self._taking and self._losses.pending:
            idle_s = min(idle_s, self._report_at - time.monotonic())
        if request is None:
            return idle_s
        if (early_s := self._due(request) - time.monotonic()) > 0:
            return min(idle_s, early_s)
        self._send(request, deadline)
        return 0

    def _due(self, request: PendingRequest) -> float:
        sender = self._sender
        if self.waiters:
            return max(sender.allowed_at, min(sender.retry_at, self._failed_at + _IMPATIENT_BACKOFF_S))
        ready = request.sealed or self._rush_to is not None
        return max(sender.allowed_at, sender.retry_at, 0 if ready else request.since + self.settings.flush_interval / 4)

    def _finish_rush(self, deadline: float) -> None:
        """Once all that someone asked for is settled, flush the exporter and tell them."""
        waiters = self.waiters[:]
        head = self._backlog.head()
        unsettled = head.number if head else math.inf
        served = [waiter for waiter in waiters if waiter.number < unsettled and not waiter.answered]
        if self._rush_to is not None and self._rush_to < unsettled:
            self._rush_to = None
        elif not served:
            return
        # Those tried before go first, and then the ones counted since.
        if self._report_losses(deadline):
            self._report_losses(deadline)
        try:
            self._sender.exporter.flush()
        except Exception:
            self.refusals += 1
            threads.report_fault()
        for waiter in served:
            waiter.answered = True
            waiter.wakeup.wake()

    def _send(self, request: PendingRequest, deadline: float) -> None:
        if request is not self._request and not self._open(request):
            return
        records, items = self._pieces[-1]
        attempt = self._sender.attempt(self._pieces, deadline)
        outcome = attempt.outcome
        if outcome.too_large:
            return
        self._taking = bool(attempt.accepted) or not (outcome.retry or attempt.refused)
        if not outcome.retry:
            self._losses.recovery()
        else:
            self._failed_at = time.monotonic()
            if attempt.stalled:
                self._losses.outage(outcome.reason, "the spool" if self._spooler else "memory")
                return
        self._account(request, attempt)
        # Freeing them takes as long as sending them did.
        while self._yields_gil():
            threads.pause()
            if len(records) <= _FREE_SLICE:
                break
            del records[-_FREE_SLICE:], items[-_FREE_SLICE:]

    def _open(self, request: PendingRequest) -> bool:
        if self._spooler:
            self._spooler.spare(request)
        if request.gone:
            return False
        try:
            records = self._backlog.load(request)
            if not records:
                raise ValueError("it is empty")
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _SHORTAGES:  # nothing is wrong with the file
                self._failed_at = time.monotonic()
                self._sender.retry_at = self._failed_at + _SHORTAGE_BACKOFF_S
                self._losses.outage(str(error.strerror), "the spool")
                return False
            self.refusals += 1
            self._losses.add(self._backlog.give_up(request), "spool", f"{request.path} cannot be read: {error}")
            return False
        self._request, self._pieces = request, self._sender.prepare(records, yield_gil=self._yields_gil)
        return True

    def _yields_gil(self) -> bool:
        return not (self._backlog.crowded or self.waiters)

    def _account(self, request: PendingRequest, attempt: Attempt) -> None:
        self.refusals += attempt.refused
        left = [record for records, _ in self._pieces for record in records]
        if self._backlog.settle(request, attempt.accepted, attempt.rejected, left):
            self._losses.add(attempt.rejected, self._sender.exporter.rejection, attempt.outcome.reason)
        for file in attempt.outcome.deleted:
            if file.own:
                self._backlog.count(exported=-file.tasks, dropped=file.tasks)
            self._losses.add(file.tasks, "max_disk")
            self._losses.note(file.recorded_losses, "max_disk")
        if not left:
            self._request, self._pieces = None, []

    def _report_losses(self, deadline: float) -> bool:
        """Try once, and return whether there were any and they were taken."""
        if not self._losses.pending:
            return False
        self._report_at = time.monotonic() + self.settings.flush_interval / 4
        if time.monotonic() < self._sender.allowed_at:
            return False
        # One a request, so that a partial rejection cannot be mistaken for that of a task, or of another loss.
        for span in self._losses.due():
            outcome = self._sender.attempt(self._sender.prepare([span], self._yields_gil), deadline).outcome
            if outcome.retry or outcome.rejected or outcome.rejected_count:
                self._taking = False
                return False
            self._losses.settle([span])
        return True
