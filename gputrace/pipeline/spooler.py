"""Move what has waited too long from memory to the spool. It has its own thread, as a sender may hang."""

import _thread
import math
import time
import zlib

from gputrace import background
from gputrace.pipeline.backlog import Backlog, Parcel, packed
from gputrace.pipeline.bell import Bell
from gputrace.pipeline.losses import Losses
from gputrace.pipeline.spool import Spool, size_of
from gputrace.record import Record
from gputrace.settings import Settings

_ADOPT_EVERY_S = 5.0


class Spooler:
    def __init__(self, spool: Spool, backlog: Backlog, losses: Losses, settings: Settings) -> None:
        self.settings = settings
        self.in_flight: Parcel | None = None
        self.evictions = 0
        self._spool, self._backlog, self._losses = spool, backlog, losses
        self._bell = Bell()
        self._writing = _thread.RLock()
        self._adopt_at = 0.0
        self._closed = False
        background.spawn(self._work)

    def nudge(self) -> None:
        """Make room in memory, if it is running out."""
        if self._pressed():
            self._bell.ring()

    def adopt(self, *, at_once: bool) -> None:
        """Queue what dead processes left behind."""
        if (at_once or time.monotonic() >= self._adopt_at) and not self._closed:
            self._adopt_at = time.monotonic() + _ADOPT_EVERY_S
            self._backlog.adopt(self._spool.adopt())

    def save(self, before: float = math.inf, deadline: float = math.inf) -> None:
        """Write the parcels that were begun before that time."""
        while (parcels := self._backlog.in_memory(before)) and (left_s := deadline - time.monotonic()) > 0:
            if not self._writing.acquire(timeout=min(left_s, 60)):
                return
            try:
                self._write(parcels[0], polite=deadline == math.inf and not self._backlog.crowded)
            except OSError as error:
                directory = self._spool.directory
                message = f"cannot write to the spool {directory}: {error.strerror}. Tasks are held in memory"
                background.warn(("spool", directory), message, every_s=600)
                return
            finally:
                self._writing.release()

    def close(self) -> None:
        self._closed = True
        self._bell.ring()
        self._spool.close()

    def _pressed(self) -> bool:
        return self._backlog.held > self._backlog.capacity // 2

    def _work(self) -> None:
        while not self._closed:
            patience_s = self.settings.flush_interval / 2
            self.save(math.inf if self._pressed() else time.monotonic() - patience_s)
            self._bell.wait(max(patience_s / 2, 0.01))

    def _write(self, parcel: Parcel, *, polite: bool) -> None:
        lines: list[bytes] = []
        records: list[Record] = []
        for part in self._backlog.seal(parcel):
            if isinstance(part, bytes):
                lines.append(zlib.decompress(part))
            else:
                records.extend(part)
        if parcel.gone or parcel.path:
            return
        self._backlog.move_to(parcel, self._spool.write(lines + packed(records, polite=polite), parcel.tasks))
        excess = self._spool.excess(self.settings.max_disk) if self.settings.max_disk else 0
        while excess > 0 and (oldest := self._backlog.oldest_spooled(but=self.in_flight)):
            excess -= size_of(oldest.path or "")
            self.evictions += 1
            self._losses.add(self._backlog.give_up(oldest), "max_disk")
