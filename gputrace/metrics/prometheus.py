"""One port for all of a program's processes: each shares its figures, and one of them at a time serves the sum."""

import _thread
import contextlib
import errno
import time
from collections.abc import Callable, Iterator

from gputrace.errors import ConfigError
from gputrace.metrics import exposition
from gputrace.metrics.lineage import program_and_is_worker
from gputrace.metrics.listener import Listener, resolve
from gputrace.metrics.multiprocess import SharedFigures
from gputrace.metrics.series import Series
from gputrace.process import threads

_TICK_S = 0.25
_TIDY_S = 60  # ledgers of dead workers pile up if nobody scrapes
_PATIENCE_S = 5  # a process that is killed lets go of its locks and its port in no set order


class Endpoint:
    def __init__(self, address: str, snapshot: Callable[[], Series]) -> None:
        self._name = f"metrics=prometheus:{address}"
        self._snapshot = snapshot
        self._listener: Listener | None = None
        self._shared: SharedFigures | None = None
        self._closed = False
        self._publishing, self._adding = _thread.RLock(), _thread.RLock()
        try:
            self._address = resolve(address)
        except (OSError, UnicodeError):
            raise ConfigError(f"{self._name} names a host that is not known.") from None
        try:
            self._shared = SharedFigures(self._address)
        except OSError as error:
            cure = "To include other processes, set TMPDIR to a directory that can be written"
            threads.warn("metrics sharing", f"{self._name} covers this process alone: {error}. {cure}.")
        try:
            self._listen()
        except OSError as error:
            # A worker goes on trying: the port may be its own program's, and refusing would end its tracing too.
            alone = not self._shared or self._shared.was_first
            if error.errno != errno.EADDRINUSE or (alone and not program_and_is_worker()[1]):
                self.close(time.monotonic())
                raise ConfigError(f"{self._name} cannot listen: {error.strerror}. Choose another address.") from None
        if not threads.spawn(self._run):
            self._stop_listening()

    def _listen(self) -> None:
        with _held(self._publishing, time.monotonic() + _PATIENCE_S) as in_time:
            if in_time and not self._closed and (not self._shared or self._shared.claim_port()):
                self._listener = Listener(self._address, self._page)

    def _run(self) -> None:
        last_listened = tidied = time.monotonic()
        while not self._closed:
            if listener := self._listener:
                listener.serve(_TICK_S)
            else:
                threads.pause(_TICK_S)
            now = time.monotonic()
            try:
                self.flush(now + _TICK_S)
                if not listener:
                    self._listen()
                elif now - tidied > _TIDY_S:
                    tidied = now
                    self._total()
                last_listened = now
            except OSError as error:
                if now - last_listened > _PATIENCE_S and not self._closed:
                    threads.warn("metrics port", f"{self._name} is not being served: {error}", every_s=600)
            except Exception:
                threads.report_fault()

    def _total(self) -> Series:
        if not (shared := self._shared):
            return self._snapshot()
        # Even our own figures are served from the ledger: what a scrape has shown must survive this process.
        self.flush(time.monotonic() + _PATIENCE_S)
        with _held(self._adding, time.monotonic() + _PATIENCE_S) as in_time:
            if self._closed or not in_time:
                raise OSError("this process is exiting, or busy with other scrapes")
            return shared.total()

    def _page(self) -> bytes:
        return exposition.render(self._total())

    def flush(self, deadline: float) -> None:
        with _held(self._publishing, deadline) as in_time:
            if not in_time or not self._shared or self._closed:
                return
            if not self._shared.is_intact():
                self.forget()
                cure = "Turn metrics on after the program has made itself a daemon"
                threads.warn("metrics closed", f"{self._name} stopped: its files were closed. {cure}.")
                return
            try:
                self._shared.publish(self._snapshot())
            except OSError as error:
                threads.warn("metrics ledger", f"{self._name} is out of date: {error}", every_s=600)

    def close(self, deadline: float) -> None:
        self.flush(deadline)
        was_closed, self._closed = self._closed, True
        with _held(self._publishing, deadline) as idle, _held(self._adding, deadline) as not_adding:
            self._stop_listening()
            if idle and not_adding and self._shared and not was_closed:
                self._shared.leave()

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()

    def forget(self) -> None:
        self._closed = True
        if self._listener:
            self._listener.forget()
        if self._shared:
            self._shared.forget()
        self._listener = self._shared = None


@contextlib.contextmanager
def _held(lock: _thread.RLock, deadline: float) -> Iterator[bool]:
    """Gives whether the lock was had in time."""
    acquired = lock.acquire(timeout=min(max(deadline - time.monotonic(), 0), _thread.TIMEOUT_MAX))
    try:
        yield acquired
    finally:
        if acquired:
            lock.release()
