"""The service that moves records that have waited too long from memory to the spool."""

import _thread
import contextlib
import math
import sys
import time
import zlib

from gputrace.delivery.backlog import Backlog, PendingRequest, packed
from gputrace.delivery.losses import Losses
from gputrace.delivery.spool import Spool, read, size_of
from gputrace.process import threads
from gputrace.process.service import Service
from gputrace.schema.record import Record
from gputrace.settings.table import Settings

_ADOPT_EVERY_S = 5.0
_CAP_A_RECORD = 2000  # of max_disk, for each record in a request: some fifteen times what a plain one takes
_HEAD_START_S = 0.2  # during a flush, how long a destination may take nothing


class Spooler(Service):
    """The writer of one destination's spool. It has its own thread, as the destination's may hang in a request."""

    def __init__(self, spool: Spool, backlog: Backlog, losses: Losses, settings: Settings) -> None:
        super().__init__()
        self.evictions = 0
        self._spool, self._backlog, self._losses = spool, backlog, losses
        self._writing, self._choosing = _thread.RLock(), _thread.RLock()
        self._in_flight: PendingRequest | None = None
        self._adopt_at = 0.0
        self._flush_asked = False
        self.retune(settings)
        self.start()

    def retune(self, settings: Settings) -> None:
        self._settings = settings
        # Only whole requests are deleted, so a small cap needs small requests.
        self._backlog.largest_request = max(1, (settings.max_disk or sys.maxsize) // _CAP_A_RECORD)

    def protect(self, request: PendingRequest) -> None:
        """Keep the cap from deleting the request that is about to be sent, or it would be both delivered and lost."""
        with self._choosing:
            self._in_flight = request

    def begin_flush(self) -> None:
        """Write everything if the destination stalls: the process may be ending, and `close` has little time."""
        self._flush_asked = True
        self.wake()

    def adopt(self, *, at_once: bool) -> None:
        """Queue what dead processes left behind."""
        if (at_once or time.monotonic() >= self._adopt_at) and not self.stopped:
            self._adopt_at = time.monotonic() + _ADOPT_EVERY_S
            self._backlog.adopt(self._spool.adopt())

    def save(self, before: float = math.inf, deadline: float = math.inf) -> None:
        """Write the requests that were begun before that time."""
        while (requests := self._backlog.in_memory(before)) and time.monotonic() < deadline:
            try:
                with threads.locked(self._writing, deadline) as in_time:
                    if in_time:
                        self._write(requests[0], yield_gil=deadline == math.inf and not self._backlog.crowded)
            except OSError as error:
                directory = self._spool.directory
                message = f"cannot write to the spool {directory}: {error.strerror}. Tasks are held in memory"
                threads.warn(("spool", directory), message, every_s=600)
                return

    def close(self, deadline: float) -> None:
        """Leave the files, and the losses that the destination has not been told of, to the next process."""
        self.stop()
        with contextlib.suppress(OSError):
            while spans := self._losses.due():
                self._spool.write(packed(spans, yield_gil=False), tasks=0)
                self._losses.settle(spans)
        self._spool.close()

    def tick(self) -> float:
        longest_s = self._settings.flush_interval / 2
        before = time.monotonic() - longest_s
        if self._flush_asked and not self._backlog.half_full:
            self._flush_asked, asked_at, exported = False, time.monotonic(), self._backlog.counts.exported
            threads.pause(_HEAD_START_S)
            if self._backlog.counts.exported == exported:
                before = asked_at
            elif self._backlog.in_memory(asked_at):
                self.begin_flush()
        self.save(math.inf if self._backlog.half_full else before)
        return max(longest_s / 2, 0.01)

    def _write(self, request: PendingRequest, *, yield_gil: bool) -> None:
        lines: list[bytes] = []
        records: list[Record] = []
        for part in self._backlog.seal(request):
            if isinstance(part, bytes):
                lines.append(zlib.decompress(part))
            else:
                records.extend(part)
        lines += packed(records, yield_gil=yield_gil)
        if request.gone or request.path:
            return
        self._backlog.move_to(request, self._spool.write(lines, request.tasks))
        if max_disk := self._settings.max_disk:
            self._evict(max_disk)

    def _evict(self, max_disk: int) -> None:
        excess = self._spool.excess(max_disk)
        while excess > 0:
            with self._choosing:
                if (protected := self._in_flight) and size_of(protected.path or "") > max_disk:  # it could never fit
                    protected = None
                if not (oldest := self._backlog.oldest_spooled(but=protected)):
                    return
                path = oldest.path or ""
                excess -= size_of(path)
                if not oldest.tasks:  # an earlier process's losses, which must still be told
                    with contextlib.suppress(OSError, ValueError):
                        for span in read(path):
                            self._losses.note(span.dropped or 0, span.action or "max_disk")
                self.evictions += 1
                lost = self._backlog.give_up(oldest)
            self._losses.add(lost, "max_disk")
