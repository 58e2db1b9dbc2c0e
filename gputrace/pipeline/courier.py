"""The work of a destination's thread: decide what is due, send it, and account for the answer."""

import errno
import math
import time
from dataclasses import dataclass, field

from gputrace import background
from gputrace.pipeline.backlog import Backlog, Parcel
from gputrace.pipeline.bell import Bell
from gputrace.pipeline.losses import Losses
from gputrace.pipeline.sender import Attempt, Piece, Sender
from gputrace.pipeline.spooler import Spooler
from gputrace.settings import Settings

_IDLE_S = 5.0
_FREE_SLICE = 150
_IMPATIENT_BACKOFF_S = 0.25  # while someone waits
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SHORTAGE_BACKOFF_S = 1.0


@dataclass(slots=True, eq=False)
class Waiter:
    """Someone who waits for the parcels up to this number."""

    number: int
    bell: Bell = field(default_factory=Bell)
    answered: bool = False


class Courier:
    """One thread at a time calls `step`. Others may set `settings` and `hurried`, and add to `waiters`."""

    def __init__(
        self, sender: Sender, backlog: Backlog, losses: Losses, spooler: Spooler | None, settings: Settings
    ) -> None:
        self.settings = self._tuned_to = settings
        self.hurried = False
        self.waiters: list[Waiter] = []
        self.refusals = 0
        self._sender, self._backlog, self._losses, self._spooler = sender, backlog, losses, spooler
        self._parcel: Parcel | None = None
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
        if self._parcel and self._parcel.gone:
            self._parcel, self._pieces = None, []
        if self._spooler and not self._parcel:
            self._spooler.adopt(at_once=hurried)
        self._finish_rush(deadline)
        if self._taking and self._losses.pending and time.monotonic() >= self._report_at:
            self._report_losses(deadline)

        parcel = self._parcel or self._backlog.head()
        idle_s = min(exporter.tend(), _IDLE_S)
        if self._taking and self._losses.pending:
            idle_s = min(idle_s, self._report_at - time.monotonic())
        if parcel is None:
            return idle_s
        if (early_s := self._due(parcel) - time.monotonic()) > 0:
            return min(idle_s, early_s)
        self._send(parcel, deadline)
        return 0

    def _due(self, parcel: Parcel) -> float:
        sender = self._sender
        if self.waiters:
            return max(sender.allowed_at, min(sender.retry_at, self._failed_at + _IMPATIENT_BACKOFF_S))
        ready = parcel.sealed or self._rush_to is not None
        return max(sender.allowed_at, sender.retry_at, 0 if ready else parcel.since + self.settings.flush_interval / 4)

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
            background.report_fault()
        for waiter in served:
            waiter.answered = True
            waiter.bell.ring()

    def _send(self, parcel: Parcel, deadline: float) -> None:
        if parcel is not self._parcel and not self._open(parcel):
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
        self._account(parcel, attempt)
        # Freeing them takes as long as sending them did.
        while self._polite():
            background.pause()
            if len(records) <= _FREE_SLICE:
                break
            del records[-_FREE_SLICE:], items[-_FREE_SLICE:]

    def _open(self, parcel: Parcel) -> bool:
        if self._spooler:
            self._spooler.spare(parcel)
        if parcel.gone:
            return False
        try:
            records = self._backlog.load(parcel)
            if not records:
                raise ValueError("it is empty")
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _SHORTAGES:  # nothing is wrong with the file
                self._failed_at = time.monotonic()
                self._sender.retry_at = self._failed_at + _SHORTAGE_BACKOFF_S
                self._losses.outage(str(error.strerror), "the spool")
                return False
            self.refusals += 1
            self._losses.add(self._backlog.give_up(parcel), "spool", f"{parcel.path} cannot be read: {error}")
            return False
        self._parcel, self._pieces = parcel, self._sender.prepare(records, polite=self._polite)
        return True

    def _polite(self) -> bool:
        return not (self._backlog.crowded or self.waiters)

    def _account(self, parcel: Parcel, attempt: Attempt) -> None:
        self.refusals += attempt.refused
        left = [record for records, _ in self._pieces for record in records]
        if self._backlog.settle(parcel, attempt.accepted, attempt.rejected, left):
            self._losses.add(attempt.rejected, self._sender.exporter.rejection, attempt.outcome.reason)
        for file in attempt.outcome.deleted:
            if file.own:
                self._backlog.count(exported=-file.tasks, dropped=file.tasks)
            self._losses.add(file.tasks, "max_disk")
            self._losses.note(file.recorded_losses, "max_disk")
        if not left:
            self._parcel, self._pieces = None, []

    def _report_losses(self, deadline: float) -> bool:
        """Try once, and return whether there were any and they were taken."""
        if not self._losses.pending:
            return False
        self._report_at = time.monotonic() + self.settings.flush_interval / 4
        if time.monotonic() < self._sender.allowed_at:
            return False
        # One a request, so that a partial rejection cannot be mistaken for that of a task, or of another loss.
        for span in self._losses.due():
            outcome = self._sender.attempt(self._sender.prepare([span], self._polite), deadline).outcome
            if outcome.retry or outcome.rejected or outcome.rejected_count:
                self._taking = False
                return False
            self._losses.settle([span])
        return True
