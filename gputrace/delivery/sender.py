"""The retry policy of every exporter: how records are encoded, split when too large, and sent again."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gputrace.exporting import Exporter, Outcome
from gputrace.process import logs, threads
from gputrace.process.slices import SliceSize
from gputrace.schema.record import Record

_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 5.0
_LONGEST_RETRY_AFTER_S = 300.0
_SLICED_WRITE = 300  # records: about half a millisecond of joining and writing

Piece = tuple[list[Record], list[Any]]  # records, and their items


def count_tasks(records: Sequence[Record]) -> int:
    return [record.kind for record in records].count("task")


class Attempt(NamedTuple):
    """The result of one request, counted in tasks."""

    accepted: int
    rejected: int
    outcome: Outcome
    stalled: bool = False  # every record must be sent again

    @property
    def refused(self) -> bool:
        """Whether any record, a task or not, was rejected for good."""
        return bool(self.outcome.rejected or self.outcome.rejected_count)


class Sender:
    """An exporter and its backoff, used by one thread at a time. A service's `tick` makes each attempt."""

    def __init__(self, exporter: Exporter[Any], *, has_spool: bool = False) -> None:
        self.exporter = exporter
        self._has_spool = has_spool
        self.retry_at = 0.0  # when the backoff ends
        self.allowed_at = 0.0  # when the receiver's own delay ends, which no flush may cut short
        self._backoff_s = _FIRST_BACKOFF_S
        self._slice = SliceSize(fewest=4, most=512)

    @property
    def due_at(self) -> float:
        """The `time.monotonic()` from which the next attempt may be made."""
        return max(self.retry_at, self.allowed_at)

    def prepare(self, records: Sequence[Record], yield_gil: Callable[[], bool]) -> list[Piece]:
        """Encode the records for `attempt`, releasing the GIL between slices as long as `yield_gil()`."""
        items: list[Any] = []
        while len(items) < len(records):
            part = records[len(items) : len(items) + self._slice.items]
            self._slice.begin()
            encoded = self._encode(part)
            if encoded is None:
                return self._prepare_singly(records)
            items += encoded
            self._slice.end(len(part))
            if (len(items) < len(records) or not self.exporter.remote) and yield_gil():  # a socket releases it too
                threads.pause()
        # Small writes also show exit that a slow disk is making progress. But each costs a turn at the GIL.
        is_sliced = not threads.is_starved() if self.exporter.on_disk else yield_gil() and not self.exporter.remote
        if not is_sliced:
            return [(list(records), items)] if records else []
        starts = reversed(range(0, len(records), _SLICED_WRITE))
        return [(list(records[at : at + _SLICED_WRITE]), items[at : at + _SLICED_WRITE]) for at in starts]

    def attempt(self, pieces: list[Piece], deadline: float = math.inf) -> Attempt:
        """Send the last piece once, and put back whatever of it should be sent again."""
        records, items = pieces[-1]
        outcome = self._send(records, items, deadline)
        pieces.pop()
        if outcome.too_large:
            if half := len(records) // 2:
                pieces += [(records[half:], items[half:]), (records[:half], items[:half])]
                return Attempt(0, 0, outcome)
            outcome = Outcome(rejected=(0,), reason=outcome.reason or "one span alone is too large")
        if outcome.misconfigured and self._has_spool:  # this process or the next may be given the right token
            outcome = dataclasses.replace(outcome, retry=sorted({*outcome.retry, *outcome.rejected}), rejected=())
        settled = count_tasks(records)
        if outcome.retry:
            again = [records[at] for at in outcome.retry]
            pieces.append((again, [items[at] for at in outcome.retry]))
            settled -= count_tasks(again)
        # Each span that the receiver did not name may have been a task.
        rejected = min(settled, count_tasks([records[at] for at in outcome.rejected]) + outcome.rejected_count)
        stalled = len(outcome.retry) == len(records)
        self._pace(outcome, progress=not stalled)
        return Attempt(settled - rejected, rejected, outcome, stalled)

    def _encode(self, records: Sequence[Record]) -> list[Any] | None:
        items = logs.guarded(self.exporter.encode, records)
        return items if items is not None and len(items) == len(records) else None

    def _prepare_singly(self, records: Sequence[Record]) -> list[Piece]:
        """Encode the records one by one. Those that cannot be encoded get a piece of their own, with no items."""
        encoded = [(record, self._encode([record])) for record in records]
        good = [record for record, items in encoded if items], [items[0] for _, items in encoded if items]
        bad: Piece = [record for record, items in encoded if not items], []
        return [piece for piece in (bad, good) if piece[0]]

    def _send(self, records: Sequence[Record], items: Sequence[Any], deadline: float) -> Outcome:
        if not items:
            return Outcome(rejected=range(len(records)), reason="the span cannot be encoded")
        self.exporter.deadline = deadline
        try:
            return self.exporter.send(items)
        except (Exception, SystemExit) as error:
            # The exporter may be the program's own, and the error's text may hold its credentials.
            return Outcome(rejected=range(len(items)), reason=f"the exporter raised {type(error).__name__}")

    def _pace(self, outcome: Outcome, *, progress: bool) -> None:
        if progress:
            self._backoff_s = _FIRST_BACKOFF_S
        if not outcome.retry:
            self.retry_at = 0.0
            return
        now = time.monotonic()
        jitter = 0.5 + os.urandom(1)[0] / 512  # `random` would disturb a program that seeded it
        self.retry_at = now + self._backoff_s * jitter
        self._backoff_s = min(2 * self._backoff_s, _LONGEST_BACKOFF_S)
        if outcome.retry_after_s is not None:
            self.allowed_at = now + min(outcome.retry_after_s, _LONGEST_RETRY_AFTER_S)
