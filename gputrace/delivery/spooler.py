"""The service that moves records that have waited too long from memory to the spool."""

import _thread
import contextlib
import math
import sys
import time
import zlib
from collections.abc import Callable

from gputrace.delivery.backlog import Backlog, PendingRequest
from gputrace.delivery.losses import Losses
from gputrace.delivery.packing import packed
from gputrace.delivery.spool import Spool, read, size_of
from gputrace.process import logs
from gputrace.process.service import Service
from gputrace.schema.record import Record
from gputrace.settings.table import Settings

_ADOPT_EVERY_S = 5.0
_CAP_A_RECORD = 2000  # a request has one record for this many bytes of max_disk, so it fills about a fifteenth
_LAST_WRITES_S = 0.1
_HEAD_START_S = 0.2  # during a flush, how long a destination may take nothing


class Spooler(Service):
    """The writer of one destination's spool. It has its own thread, as either the network or the spool may hang."""

    def __init__(
        self, spool: Spool, backlog: Backlog, losses: Losses, settings: Settings, wake_sender: Callable[[], None]
    ) -> None:
        super().__init__()
        self.evictions = 0
        self._spool, self._backlog, self._losses, self._wake_sender = spool, backlog, losses, wake_sender
        self._choosing = _thread.RLock()
        self._in_flight: PendingRequest | None = None
        self._adopt_at = self._flushed_before = self._close_by = 0.0
        self._flush: tuple[float, int] | None = None  # when it was asked for, and the tasks exported by then
        self._give_up: Callable[[], object] = lambda: None
        self.retune(settings)

    def retune(self, settings: Settings) -> None:
        self._settings = settings
        # Only whole requests are deleted, so a small cap needs small requests.
        self._backlog.largest_request = max(1, (settings.max_disk or sys.maxsize) // _CAP_A_RECORD)

    def protect(self, request: PendingRequest) -> None:
        """Keep the cap from deleting the request that is about to be sent, or it would be both delivered and lost."""
        self._in_flight = request
        if request.path:  # otherwise it is not being deleted, and need not wait for a spool that hangs
            with self._choosing:
                pass

    def begin_flush(self) -> None:
        """Write everything if the destination stalls: the process may be ending, and has little time."""
        self._flush = self._flush or (time.monotonic(), self._backlog.counts.exported)
        self.wake()

    def adopt(self) -> None:
        """Queue what dead processes left behind."""
        self._adopt_at = time.monotonic() + _ADOPT_EVERY_S
        if files := self._spool.adopt():
            self._backlog.adopt(files)
            self._wake_sender()

    def begin_close(self, deadline: float, give_up: Callable[[], object]) -> None:
        """Stop, write what can be by the deadline, and call `give_up` to count the rest as lost."""
        self._close_by, self._give_up = deadline, give_up
        self.stop()

    def on_stop(self) -> None:
        """Leave the files, and the losses that the destination has not been told of, to the next process."""
        # Even with the time used up, a few milliseconds of local writing are better than a loss.
        deadline = max(self._close_by, time.monotonic() + _LAST_WRITES_S)
        while time.monotonic() < deadline and self._save_oldest(math.inf, yield_gil=False):
            self.begin_step()
        self._give_up()
        with contextlib.suppress(OSError):
            while spans := self._losses.due():
                self._spool.write(packed(spans, yield_gil=False), tasks=0)
                self._losses.settle(spans)
        self._spool.close()

    def tick(self) -> float:
        now, longest_s = time.monotonic(), self._settings.flush_interval / 2
        if now >= self._adopt_at:
            self.adopt()
        if self._flush and now >= self._flush[0] + _HEAD_START_S:
            (asked_at, exported), self._flush = self._flush, None
            if self._backlog.counts.exported == exported:
                self._flushed_before = asked_at
            elif self._backlog.in_memory(asked_at):
                self.begin_flush()
        before = math.inf if self._backlog.half_full else max(now - longest_s, self._flushed_before)
        is_late = self._backlog.crowded or self._backlog.in_memory(now - 1.4 * longest_s)
        if self._save_oldest(before, yield_gil=not is_late):
            return 0
        return min(max(longest_s / 4, 0.01), _HEAD_START_S / 2 if self._flush else _ADOPT_EVERY_S)

    def _save_oldest(self, before: float, *, yield_gil: bool) -> bool:
        """Write the oldest request in memory if it was begun before that time, and return whether one was written."""
        if not (requests := self._backlog.in_memory(before)):
            return False
        try:
            self._write(requests[0], yield_gil=yield_gil)
        except OSError as error:
            directory = self._spool.directory
            message = f"cannot write to the spool {directory}: {error.strerror}. Tasks are held in memory"
            logs.warn(("spool", directory), message, every_s=600)
            return False
        return True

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
