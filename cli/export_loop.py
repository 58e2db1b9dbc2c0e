"""Send records to the destinations of `gputrace export`, and keep count of what each accepted."""

import contextlib
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from gputrace.analysis.wording import counted
from gputrace.delivery.sender import Attempt, Sender, count_tasks
from gputrace.escaping import printable
from gputrace.exporting import Exporter
from gputrace.schema.record import Record

_REQUEST_RECORDS = 2000
_GRACE_S = 3.0  # after a signal, how long a destination may go without accepting anything


def say(message: str) -> None:
    """One line on stderr. A file's name, or a server's answer, must not drive the terminal."""
    click.echo(f"gputrace: {printable(message)}", err=True)


def say_notes(notes: Sequence[str], skipped: int) -> None:
    for note in notes:
        say(note)
    if skipped:
        say(f"Skipped {counted(skipped, 'torn or corrupt record')}.")


class _Unanswered(BaseException):
    """Not an `Exception`, which a client would take for a failure of its own."""


class Stop:
    """Set by SIGTERM or Ctrl-C. A second signal has its usual effect."""

    def __init__(self) -> None:
        self.signal = 0
        self.at = math.inf
        self._waiting_since = math.inf

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        previous[signal.SIGALRM] = signal.signal(signal.SIGALRM, self._end_long_wait)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in previous.items():
                signal.signal(number, handler)

    def wait_for(self, request: Callable[[], Attempt]) -> Attempt | None:
        """None if a signal came, and the request then went unanswered for too long."""
        try:
            self._waiting_since = time.monotonic()
            attempt = request()
            self._waiting_since = math.inf
        except _Unanswered:
            return None
        return attempt

    def _note(self, number: int, _: object) -> None:
        self.signal, self.at = number, time.monotonic()
        signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, _GRACE_S, 0.5)

    def _end_long_wait(self, *_: object) -> None:
        if time.monotonic() - self._waiting_since > _GRACE_S:
            self._waiting_since = math.inf
            raise _Unanswered


class Destination:
    """It is given up once it has accepted nothing for `patience_s`. The counts are of tasks."""

    def __init__(self, exporter: Exporter[Any], patience_s: float, stop: Stop) -> None:
        self.exporter = exporter
        self.accepted = 0
        self.rejected = 0
        self.undelivered = 0
        self.refusals = 0  # records of any kind
        self.given_up = False
        self.reason = ""
        self._sender = Sender(exporter)
        self._patience_s = patience_s
        self._stop = stop
        self._in_outage = False

    @property
    def has_all(self) -> bool:
        return not (self.refusals or self.given_up)

    def send(self, records: Sequence[Record]) -> None:
        for at in range(0, len(records), _REQUEST_RECORDS):
            part, settled = records[at : at + _REQUEST_RECORDS], self.accepted + self.rejected
            if not self.given_up:
                self._send(part)
            self.undelivered += count_tasks(part) - (self.accepted + self.rejected - settled)

    def _send(self, records: Sequence[Record]) -> None:
        sender, progress_at = self._sender, time.monotonic()
        pieces = sender.prepare(records, yield_gil=lambda: False)
        while pieces:
            deadline = min(progress_at + self._patience_s, max(progress_at, self._stop.at) + _GRACE_S)
            if (now := time.monotonic()) >= deadline:
                self.given_up = True
                return
            if (due := max(sender.retry_at, sender.allowed_at)) > now:
                time.sleep(min(due - now, 0.1))
                continue
            request = functools.partial(sender.attempt, pieces, deadline)
            if not (attempt := self._stop.wait_for(request) if self.exporter.remote else request()):
                self.given_up = True
                return
            outcome = attempt.outcome
            self.accepted += attempt.accepted
            self.rejected += attempt.rejected
            if attempt.refused:
                if not self.refusals:
                    say(f"{self.exporter.name} rejected records: {outcome.reason or 'it gave no reason'}")
                self.refusals += len(outcome.rejected) + outcome.rejected_count
            if attempt.refused or attempt.stalled:
                self.reason = outcome.reason
            if attempt.stalled and not self._in_outage:
                say(f"{self.exporter.name} is not accepting records: {outcome.reason}. Retrying.")
            elif self._in_outage and not attempt.stalled:
                say(f"{self.exporter.name} is answering again.")
            self._in_outage = attempt.stalled
            if not attempt.stalled:
                progress_at = time.monotonic()

    def close(self) -> None:
        try:
            self.exporter.close()
        except OSError as error:  # a timeline is written only now
            self.given_up, self.reason = True, error.strerror or type(error).__name__
            self.accepted, self.undelivered = 0, self.undelivered + self.accepted

    def summary(self) -> str:
        line = f"{self.exporter.name} accepted {counted(self.accepted, 'task')}"
        if self.has_all:
            return f"{line}."
        reason = self.reason.rstrip(".") or "it did not answer in time"
        return f"{line}; {self.rejected:,} rejected, {self.undelivered:,} not delivered: {reason}."
