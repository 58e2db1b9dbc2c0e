"""Metrics served to Prometheus, on one port for all of a program's processes."""

import _socket  # gevent leaves its resolver alone
import _thread
import contextlib
import errno
import time
from typing import Any

from gputrace.errors import ConfigError
from gputrace.metrics import Gauges, Metrics
from gputrace.metrics.exemplars import Exemplars
from gputrace.metrics.multiprocess import SharedFigures, program_and_is_worker
from gputrace.metrics.scrape_page import render
from gputrace.metrics.scrape_server import ScrapeServer
from gputrace.metrics.totals import Series, origin_of
from gputrace.process import logs, threads
from gputrace.process.fork import reset_in_child
from gputrace.schema.record import Attributes
from gputrace.settings.table import Settings

_TICK_S = 0.25
_TIDY_S = 60  # the files of dead workers pile up if nobody scrapes
_WARN_AFTER_S = 5  # a process that is killed releases its locks and its port in no set order
_LOCK_TIMEOUT_S = 5

_joined_at_fork: dict[object, SharedFigures] = {}


class PrometheusMetrics(Metrics):
    """The service that shares this process's figures with the others. One of them at a time serves the sum."""

    def __init__(self, settings: Settings, resource: Attributes, gauges: Gauges) -> None:
        super().__init__(resource, gauges)
        self._name = f"metrics={settings.metrics}"
        self._server: ScrapeServer | None = None
        self._shared: SharedFigures | None = None
        self._origin = origin_of(resource)
        self._latest: Exemplars = {}
        self._publishing, self._adding = _thread.RLock(), _thread.RLock()
        self._healthy_at = self._tidied_at = time.monotonic()
        try:
            self._address = _resolve(str(settings.metrics).removeprefix("prometheus:"))
        except (OSError, UnicodeError):
            raise ConfigError(f"{self._name} names a host that is not known.") from None
        self._shared = _joined_at_fork.pop(self._address, None)
        if not (self._shared and self._shared.is_intact()):
            self._join()
        try:
            self._listen()
        except OSError as error:
            # A worker goes on trying: the port may be its own program's, and refusing would end its tracing too.
            alone = not self._shared or self._shared.was_first
            taken = error.errno == errno.EADDRINUSE
            if error.errno != errno.EBADF and (not taken or (alone and not program_and_is_worker()[1])):
                self.close(time.monotonic())
                raise ConfigError(f"{self._name} cannot listen: {error.strerror}. Choose another address.") from None
        self.start()
        if self._server and not self.has_thread:
            self._server.listener.hang_up()

    def _join(self, attempts: int = 5) -> None:
        """Join the other processes: at the start, and again after the program has closed our descriptors."""
        if server := self._server:
            server.listener.hang_up()  # another process may hold the port's lock by now
        try:
            self._shared = SharedFigures(self._address, self._shared)
        except OSError as error:
            if error.errno == errno.EBADF and attempts > 1:  # the program is still closing them
                self._join(attempts - 1)
                return
            self._shared = None
            cure = "To include other processes, set TMPDIR to a directory that can be written"
            logs.warn("metrics sharing", f"{self._name} covers this process alone: {error}. {cure}.")

    def _listen(self) -> None:
        with threads.locked(self._publishing, time.monotonic() + _LOCK_TIMEOUT_S) as in_time:
            if in_time and not self.stopped and (not self._shared or self._shared.claim_port()):
                self._server = ScrapeServer(*self._address, self._page, _TICK_S)

    def tick(self) -> float:
        if server := self._server:
            server.accept()
        now = time.monotonic()
        try:
            self.flush(now + _TICK_S)
            if not (server and server.listener.is_open()):
                if server:
                    server.listener.close()
                self._server = None
                self._listen()
            elif now - self._tidied_at > _TIDY_S:
                self._tidied_at = now
                self._total()
            self._healthy_at = now
        except OSError as error:
            if now - self._healthy_at > _WARN_AFTER_S and not self.stopped:
                logs.warn("metrics port", f"{self._name} is not being served: {error}", every_s=600)
        return 0 if self._server else _TICK_S  # a server does its waiting on the port

    def _page(self, open_metrics: bool) -> bytes:
        start = {self._start_key: [shared.start_ns if (shared := self._shared) else self._start_ns]}
        return render(self._total() | start, self._origin, self._latest if open_metrics else None)

    def _total(self) -> Series:
        # Even our own figures are served from their file: what a scrape has shown must survive this process.
        self.flush(time.monotonic() + _LOCK_TIMEOUT_S)
        if not (shared := self._shared):
            for key, buckets in self._exemplars.take().items():
                self._latest.setdefault(key, {}).update(buckets)
            return self.snapshot()
        with threads.locked(self._adding, time.monotonic() + _LOCK_TIMEOUT_S) as in_time:
            if self.stopped or not in_time or not shared.claim_port():
                raise OSError("this process is exiting, is busy with other scrapes, or has lost the port")
            return shared.total(self._latest)

    def flush(self, deadline: float) -> None:
        with threads.locked(self._publishing, deadline) as in_time:
            if not in_time or not self._shared or self.stopped:
                return
            if not self._shared.is_intact():
                self._join()
            try:
                if self._shared:
                    exemplars = self._exemplars.take()  # first, so that the counts include them
                    self._shared.own_file.write(self.snapshot(), exemplars)
            except OSError as error:
                if error.errno != errno.EBADF:  # which the next flush mends
                    logs.warn("metrics file", f"{self._name} is out of date: {error}", every_s=600)

    def close(self, deadline: float) -> None:
        self.flush(deadline)
        was_stopped = self.stopped
        self.stop()
        with threads.locked(self._publishing, deadline) as idle, threads.locked(self._adding, deadline) as not_adding:
            if server := self._server:
                server.listener.hang_up()
            if idle and not_adding and self._shared and not was_stopped:
                self._shared.leave()

    def after_fork(self) -> None:
        if self._shared:
            _joined_at_fork[self._address] = self._shared
        self._server = self._shared = None


def _join_in_child() -> None:
    """Take a share at once. By its first task a child may have dropped its privileges, or its parent have left."""
    for address in list(_joined_at_fork):
        _joined_at_fork.pop(address).close_descriptors()
        with contextlib.suppress(OSError):
            _joined_at_fork[address] = SharedFigures(address)


reset_in_child(_join_in_child)


def _resolve(text: str) -> tuple[int, Any]:
    """Return the family and address of `PORT` or `HOST:PORT`. A name with both kinds, as localhost has, means IPv4."""
    host, _, port = text.rpartition(":")
    found = _socket.getaddrinfo(host.strip("[]") or "127.0.0.1", int(port), type=_socket.SOCK_STREAM)
    return min(((int(entry[0]), entry[4]) for entry in found), key=lambda each: (each[0] != _socket.AF_INET, each))
