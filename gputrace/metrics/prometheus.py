"""Metrics served to Prometheus, on one port for all of a program's processes.

The page has the names that OpenTelemetry's own exporter would give. That exporter is not used: like `http.server`, it
would import `ssl` before the program can patch it; it would import `prometheus_client` before the program can set its
variables; and benchmarks/metrics.py shows for how long it holds the GIL.
"""

import _socket  # gevent leaves these sockets alone, and they are used on threads that it does not know
import _thread
import contextlib
import errno
import functools
import socketserver
import sys
import time
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from gputrace.errors import ConfigError
from gputrace.metrics import Gauges, Metrics
from gputrace.metrics.multiprocess import SharedFigures, program_and_is_worker
from gputrace.metrics.totals import Key, Series
from gputrace.process import threads
from gputrace.process.descriptors import Descriptor
from gputrace.schema.metrics import INSTRUMENTS, Instrument, prometheus_label
from gputrace.schema.record import Attributes
from gputrace.settings.table import Settings

_TICK_S = 0.25
_TIDY_S = 60  # the files of dead workers pile up if nobody scrapes
_PATIENCE_S = 5  # a process that is killed releases its locks and its port in no set order
_MOST_CONNECTIONS = 32
_LARGEST_REQUEST = 32 << 10
_CLIENT_TIMEOUT_S = 10
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_SERIES_A_SLICE = 25
_BOUNDS = {name: [*(str(row.in_unit(bound)) for bound in row.bounds), "+Inf"] for name, row in INSTRUMENTS.items()}


class PrometheusMetrics(Metrics):
    """The service that shares this process's figures with the others. One of them at a time serves the sum."""

    def __init__(self, settings: Settings, resource: Attributes, gauges: Gauges) -> None:
        super().__init__(resource, gauges)
        self._name = f"metrics={settings.metrics}"
        self._server: _ScrapeServer | None = None
        self._shared: SharedFigures | None = None
        self._publishing, self._adding = _thread.RLock(), _thread.RLock()
        self._healthy_at = self._tidied_at = time.monotonic()
        try:
            self._address = _resolve(str(settings.metrics).removeprefix("prometheus:"))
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
        self.start()
        if self._server and not self.has_thread:
            self._server.server_close()

    def _listen(self) -> None:
        with threads.locked(self._publishing, time.monotonic() + _PATIENCE_S) as in_time:
            if in_time and not self.stopped and (not self._shared or self._shared.claim_port()):
                self._server = _ScrapeServer(*self._address, lambda: render(self._total()))

    def tick(self) -> float:
        if server := self._server:
            server.handle_request()
        now = time.monotonic()
        try:
            self.flush(now + _TICK_S)
            if not server:
                self._listen()
            elif now - self._tidied_at > _TIDY_S:
                self._tidied_at = now
                self._total()
            self._healthy_at = now
        except OSError as error:
            if now - self._healthy_at > _PATIENCE_S and not self.stopped:
                threads.warn("metrics port", f"{self._name} is not being served: {error}", every_s=600)
        return 0 if self._server else _TICK_S  # a server does its waiting on the port

    def _total(self) -> Series:
        if not (shared := self._shared):
            return self.snapshot()
        # Even our own figures are served from their file: what a scrape has shown must survive this process.
        self.flush(time.monotonic() + _PATIENCE_S)
        with threads.locked(self._adding, time.monotonic() + _PATIENCE_S) as in_time:
            if self.stopped or not in_time:
                raise OSError("this process is exiting, or busy with other scrapes")
            return shared.total()

    def flush(self, deadline: float) -> None:
        with threads.locked(self._publishing, deadline) as in_time:
            if not in_time or not self._shared or self.stopped:
                return
            if not self._shared.is_intact():
                self.stop()
                self.after_fork()  # which likewise closes only what is still ours
                cure = "Turn metrics on after the program has made itself a daemon"
                threads.warn("metrics closed", f"{self._name} stopped: its files were closed. {cure}.")
                return
            try:
                self._shared.own_file.write(self.snapshot())
            except OSError as error:
                threads.warn("metrics file", f"{self._name} is out of date: {error}", every_s=600)

    def close(self, deadline: float) -> None:
        self.flush(deadline)
        was_stopped = self.stopped
        self.stop()
        with threads.locked(self._publishing, deadline) as idle, threads.locked(self._adding, deadline) as not_adding:
            if self._server:
                self._server.server_close()
            if idle and not_adding and self._shared and not was_stopped:
                self._shared.leave()

    def after_fork(self) -> None:
        if self._server:
            self._server.close_descriptors()
        if self._shared:
            self._shared.close_descriptors()
        self._server = self._shared = None


def _resolve(text: str) -> tuple[int, Any]:
    """Return the family and address of `PORT` or `HOST:PORT`. A name with both kinds, as localhost has, means IPv4."""
    host, _, port = text.rpartition(":")
    found = _socket.getaddrinfo(host.strip("[]") or "127.0.0.1", int(port), type=_socket.SOCK_STREAM)
    return min(((int(entry[0]), entry[4]) for entry in found), key=lambda each: (each[0] != _socket.AF_INET, each))


class _ScrapeServer(socketserver.ThreadingMixIn, socketserver.TCPServer):
    """The listening port. Each connection gets a thread, so that a silent client delays no other.

    It makes its own sockets and threads: the base classes might use gevent's, and start an event loop on our thread.
    """

    allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, family: int, address: Any, page: Callable[[], bytes]) -> None:
        socketserver.BaseServer.__init__(self, address, _ScrapeHandler)
        self.page = page
        self._connections: set[_socket.socket] = set()
        self.socket: Any = _socket.socket(family)
        self._descriptor = Descriptor(self.socket.fileno())
        try:
            self.server_bind()
            self.server_activate()
        except OSError:
            self.server_close()
            raise

    def _own_socket(self) -> Any:
        if not self._descriptor.is_open():
            self.socket.detach()
        return self.socket

    def handle_request(self) -> None:
        """Accept one connection, if it comes within a tick."""
        try:
            self._own_socket().settimeout(_TICK_S)
            connection: Any = _socket.socket(fileno=self.socket._accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EBADF, errno.EINVAL):
                threads.pause(_TICK_S)  # it would fail again at once
            return
        self._connections.add(connection)
        answer = functools.partial(self.process_request_thread, connection, None)
        if len(self._connections) > _MOST_CONNECTIONS or not threads.spawn(answer):
            self.shutdown_request(connection)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # as when the client hangs up
            threads.report_fault()

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        with contextlib.suppress(OSError):
            request.shutdown(_socket.SHUT_RDWR)  # closing alone would leave it open in a child that was just forked
        request.close()

    def server_close(self) -> None:
        self.shutdown_request(self._own_socket())

    def close_descriptors(self) -> None:
        for inherited in (self._own_socket(), *self._connections):
            inherited.close()


class _ScrapeHandler(socketserver.BaseRequestHandler):
    """The answer to one request: just enough HTTP for `GET /metrics`."""

    server: _ScrapeServer

    def handle(self) -> None:
        request, deadline = b"", time.monotonic() + _CLIENT_TIMEOUT_S
        while b"\n\n" not in request.replace(b"\r", b""):
            self.request.settimeout(max(deadline - time.monotonic(), 0))
            if not (more := self.request.recv(4096)) or len(request) > _LARGEST_REQUEST:
                return
            request += more
        self.request.settimeout(_CLIENT_TIMEOUT_S)
        self.request.sendall(self._response(request))

    def _response(self, request: bytes) -> bytes:
        method, target, *_ = [*request.split(maxsplit=2), b"", b""]
        if method not in (b"GET", b"HEAD") or target.partition(b"?")[0] not in (b"/", b"/metrics", b"/metrics/"):
            status, body = "404 Not Found", b"Try GET /metrics.\n"
        else:
            try:
                status, body = "200 OK", self.server.page()
            except OSError as error:
                status, body = "503 Service Unavailable", f"{error}\n".encode(errors="replace")
        head = f"HTTP/1.1 {status}\r\nContent-Type: {_CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close"
        return head.encode() + b"\r\n\r\n" + (b"" if method == b"HEAD" else body)


def _samples(instrument: Instrument, key: Key, figures: list[int]) -> Iterator[str]:
    name = instrument.prometheus_name
    labels = ",".join(
        f'{prometheus_label(label)}="{value.translate(_ESCAPES)}"'
        for label, value in zip(instrument.labels, key[1:], strict=True)
    )
    if instrument.kind != "histogram":
        yield f"{name}{{{labels}}} {instrument.in_unit(figures[0])}\n"
        return
    counts = list(accumulate(figures[:-1]))
    bucket = f'{name}_bucket{{{labels},le="'
    yield "".join([f'{bucket}{bound}"}} {count}\n' for bound, count in zip(_BOUNDS[key[0]], counts, strict=True)])
    yield f"{name}_count{{{labels}}} {counts[-1]}\n{name}_sum{{{labels}}} {instrument.in_unit(figures[-1])}\n"


def render(series: Series) -> bytes:
    parts, last_name = [], None
    for at, key in enumerate(sorted(series), 1):
        instrument = INSTRUMENTS[key[0]]
        if key[0] != last_name:
            last_name, name = key[0], instrument.prometheus_name
            parts.append(f"# HELP {name} {instrument.description}\n# TYPE {name} {instrument.kind}\n".encode())
        parts.append("".join(_samples(instrument, key, series[key])).encode())
        if at % _SERIES_A_SLICE == 0:
            threads.pause()
    return b"".join(parts)
