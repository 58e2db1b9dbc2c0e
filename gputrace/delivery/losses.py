"""Reports of a destination's outages and lost tasks: in the log, and as `loss` spans for the destination itself."""

import _thread
import logging
import os
import time
from collections import Counter, deque

from gputrace.process import logs
from gputrace.schema.record import Attributes, Record

_LOG_EVERY_S = 60.0
_MOST_OUTAGES_LOGGED = 5  # in that time
_CAUSES = {
    "overflow": "more were waiting than buffer_size allows, in records or in bytes",
    "max_disk": "the oldest files were deleted to stay under max_disk",
}


class Losses:
    """The losses that one destination has yet to be told of. Any thread may add to them."""

    def __init__(self, destination: str, resource: Attributes) -> None:
        self._destination = destination
        self._resource = resource
        self._unreported: Counter[str] = Counter()
        self._spans: list[Record] = []
        self._totals: Counter[str] = Counter()
        self._outage_began: float | None = None
        self._outages_logged: deque[float] = deque(maxlen=_MOST_OUTAGES_LOGGED)
        self._lock = _thread.RLock()

    @property
    def pending(self) -> bool:
        return bool(self._unreported or self._spans)

    def note(self, tasks: int, reason: str) -> None:
        """Put the tasks in the next `loss` span, or take them out again if the number is negative."""
        if tasks:
            with self._lock:
                self._unreported += Counter({reason: tasks})  # which drops a count that is no longer positive

    def add(self, tasks: int, reason: str, detail: str = "") -> None:
        """Put the tasks in the next `loss` span, and in the log."""
        if tasks:
            with self._lock:
                self.note(tasks, reason)
                total = self._totals[reason] = self._totals[reason] + tasks
            lost = f"{total:,} task{'' if total == 1 else 's'}"
            message = f"{self._destination} has lost {lost} so far: {detail or _CAUSES.get(reason, reason)}"
            logs.warn(("loss", self._destination, reason), message, every_s=_LOG_EVERY_S)

    def due(self) -> list[Record]:
        """Return the `loss` spans to send next. Each keeps its id until it is settled, so that a repeat shows."""
        with self._lock:
            if not self._spans:
                self._spans = [self._span(reason, tasks) for reason, tasks in self._unreported.items()]
                self._unreported.clear()
            return self._spans[:]

    def settle(self, spans: list[Record]) -> None:
        with self._lock:
            self._spans = [span for span in self._spans if span not in spans]

    def outage(self, reason: str, holder: str) -> None:
        """Say, once for each outage, that the destination cannot be reached."""
        if self._outage_began is not None:
            return
        self._outage_began = now = time.monotonic()
        logged = self._outages_logged
        if len(logged) < _MOST_OUTAGES_LOGGED or now - logged[0] > _LOG_EVERY_S:
            logged.append(now)
            message = f"cannot deliver to {self._destination}: {reason}. Retrying, with the tasks held in {holder}"
            logs.log(logging.WARNING, message)

    def recovery(self) -> None:
        if self._outage_began is not None:
            seconds, self._outage_began = time.monotonic() - self._outage_began, None
            logs.log(logging.INFO, f"{self._destination} answers again, after {seconds:.1f} s")

    def _span(self, reason: str, tasks: int) -> Record:
        now = time.time_ns()
        return Record(
            trace_id=os.urandom(16).hex(),
            span_id=os.urandom(8).hex(),
            start_ns=now,
            end_ns=now,
            resource=self._resource,
            kind="loss",
            action=reason,
            dropped=tasks,
        )
