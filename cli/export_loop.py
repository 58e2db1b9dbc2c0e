"""The sending side of `gputrace export`: its destinations, its signals, and the loop of `--follow`."""

import contextlib
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gputrace.analysis.wording import counted
from gputrace.delivery.sender import Attempt, Piece, Sender, count_tasks
from gputrace.exporting import Exporter
from gputrace.process.service import Service
from gputrace.process.threads import Wakeup
from gputrace.readers.context import ReadContext
from gputrace.readers.follow import Follower
from gputrace.readers.follow_state import FollowStep, open_state, save_state
from gputrace.schema.record import RECORDINGS, TAKES_READINGS, Record

from .messages import say

_REQUEST_RECORDS = 2000
_GRACE_S = 3.0  # after a signal, how long a destination may go without accepting anything
_LOOK_EVERY_S = 0.25
_LAST_LOOK_S = 10.0  # after a signal, how long a backlog may go on being sent


def say_notes(notes: Sequence[str], skipped: int) -> None:
    for note in notes:
        say(note)
    if skipped:
        say(f"Skipped {counted(skipped, 'torn or corrupt record')}.")


class _Unanswered(BaseException):
    """The interruption of a request that hangs. A client would take an `Exception` for a failure of its own."""


class StopSignal:
    """The SIGTERM or Ctrl-C that asks the command to stop. A second signal has its usual effect."""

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
        """Make the request. Return `None` if a signal came, and the request then went unanswered for too long."""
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


class ExportTarget(Service):
    """One destination of the command, which is given up once it has accepted nothing for `patience_s`.

    It has no thread: it ticks on the main one, where a signal can interrupt a request. Its counts are of tasks.
    """

    def __init__(self, exporter: Exporter[Any], patience_s: float, stop: StopSignal) -> None:
        super().__init__()
        self.exporter = exporter
        self.accepted = self.rejected = self._offered = 0
        self.refusals = 0  # records of any kind
        self.given_up = self._in_outage = False
        self.reason = ""
        self._sender = Sender(exporter)
        self._patience_s, self._stop = patience_s, stop
        self._pieces: list[Piece] = []
        self._trying_since: float | None = None  # since its first attempt after any progress
        self._sent = Wakeup()

    @property
    def has_all(self) -> bool:
        return not (self.refusals or self.given_up)

    def send(self, records: Sequence[Record]) -> None:
        """Block until each record is accepted or rejected, or the destination is given up."""
        if not self.exporter.name.startswith(RECORDINGS):
            records = [record for record in records if record.kind != "hidden"]
        if not self.exporter.name.startswith(TAKES_READINGS):
            records = [record for record in records if record.kind != "device"]
        self._offered += count_tasks(records)
        for at in range(0, len(records), _REQUEST_RECORDS):
            if not self.given_up:
                self._trying_since = None
                self._pieces = self._sender.prepare(records[at : at + _REQUEST_RECORDS], yield_gil=lambda: False)
                self.wait_for(self._sent)

    def tick(self) -> float:
        if self.given_up or not self._pieces:
            self._sent.wake()
            return 0
        now = time.monotonic()
        since = self._trying_since = self._trying_since or now
        deadline = min(since + self._patience_s, max(since, self._stop.at) + _GRACE_S)
        if now < min(deadline, self._sender.due_at):
            return min(self._sender.due_at - now, 0.1)  # a signal may bring the deadline forward
        request = functools.partial(self._sender.attempt, self._pieces, deadline)
        if now < deadline and (attempt := self._stop.wait_for(request) if self.exporter.remote else request()):
            self._account(attempt)
        else:
            self.given_up = True
        return 0

    def _account(self, attempt: Attempt) -> None:
        outcome, name = attempt.outcome, self.exporter.name
        self.accepted += attempt.accepted
        self.rejected += attempt.rejected
        if attempt.refused:
            if not self.refusals:
                say(f"{name} rejected records: {outcome.reason or 'it gave no reason'}")
            self.refusals += len(outcome.rejected) + outcome.rejected_count
        if attempt.refused or attempt.stalled:
            self.reason = outcome.reason
        if attempt.stalled and not self._in_outage:
            say(f"{name} is not accepting records: {outcome.reason}. Retrying.")
        elif self._in_outage and not attempt.stalled:
            say(f"{name} is answering again.")
        self._in_outage = attempt.stalled
        if not attempt.stalled:
            self._trying_since = None

    def close(self, deadline: float = math.inf) -> None:
        try:
            self.exporter.close()
        except OSError as error:  # a timeline is written only now
            self.given_up, self.accepted, self.reason = True, 0, error.strerror or type(error).__name__

    def summary(self) -> str:
        line = f"{self.exporter.name} accepted {counted(self.accepted, 'task')}"
        if self.has_all:
            return f"{line}."
        reason = self.reason.rstrip(".") or "it did not answer in time"
        undelivered = self._offered - self.accepted - self.rejected
        return f"{line}; {self.rejected:,} rejected, {undelivered:,} not delivered: {reason}."


@dataclass
class ResumableExport:
    """An export that saves its position after it sends each step, so a crash repeats a step and never loses one."""

    destinations: list[ExportTarget]
    stop: StopSignal
    context: ReadContext
    delete: bool
    _notes_said = 0

    def run(self, paths: Sequence[Path], state_path: Path, outputs: set[Path], *, follow: bool) -> bool:
        """Send what is new, and return whether all that had been written by the end was sent."""
        state_path = state_path.resolve()
        own_files = {state_path.with_name(state_path.name + suffix) for suffix in ("", ".lock", ".new")}
        with open_state(state_path) as state:
            follower = Follower(paths, state, self.context, outputs | own_files)
            if follow:
                say(f"Following {', '.join(map(str, paths))}. The position is kept in {state_path}.")
            while True:
                # A sidecar is stopped after its server, which writes a last file as it exits.
                last, began, sent = bool(self.stop.signal) or not follow, time.monotonic(), False
                for step in follower.steps(last=last):
                    if not self._send(step):
                        return False
                    save_state(state_path, state)
                    sent = sent or bool(step.records)
                    self._say_new_notes()
                    if time.monotonic() > self.stop.at + (_LAST_LOOK_S if follow else 0):
                        return False
                if self.delete:
                    follower.delete_accepted()
                self._say_new_notes()
                if last:
                    say_notes([], self.context.skipped)
                    return True
                for destination in self.destinations:
                    (destination.exporter.tend if sent else destination.exporter.flush)()
                # Listing a directory of many files must not take a whole core.
                time.sleep(_LOOK_EVERY_S if sent else min(max(_LOOK_EVERY_S, 5 * (time.monotonic() - began)), 2))

    def _send(self, step: FollowStep) -> bool:
        """Send the step, and return whether the position may move past this step."""
        for destination in self.destinations:
            before = destination.refusals
            destination.send(step.records)
            if refused := destination.refusals - before:
                for position in step.positions:
                    position.flawed = True
            # Everything is rejected when a password is wrong or a disk is full, and would be accepted another day.
            if refused and refused >= len(step.records) and (refused > 1 or destination.exporter.check().reason):
                return False
            if destination.given_up:
                return False
        return True

    def _say_new_notes(self) -> None:
        say_notes(self.context.notes[self._notes_said :], 0)
        self._notes_said = len(self.context.notes)
