"""The port that Prometheus scrapes: just enough HTTP for `GET /metrics`."""

import contextlib
import errno
import functools
import re
import time
from collections.abc import Callable
from typing import Any

from gputrace.process import threads
from gputrace.process.sockets import OwnedSocket

_MOST_CONNECTIONS = 32
_LARGEST_REQUEST = 32 << 10
_CLIENT_TIMEOUT_S = 10
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_OPEN_METRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_ACCEPTS_OPEN_METRICS = re.compile(rb"^accept:.*application/openmetrics-text", re.IGNORECASE | re.MULTILINE)


class ScrapeServer:
    """The listening port. Each connection gets a thread, so that a silent client delays no other."""

    def __init__(self, family: int, address: Any, page: Callable[[bool], bytes], wait_s: float) -> None:
        """`page` is told whether the client takes OpenMetrics."""
        self._page = page
        self._connections: set[OwnedSocket] = set()
        self.listener = OwnedSocket(family, wait_s)
        try:
            self.listener.listen(address)
        except OSError:
            self.listener.close()
            raise

    def accept(self) -> None:
        """Accept one connection, if it comes within `wait_s`."""
        try:
            connection = self.listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EINVAL):
                threads.pause(self.listener.timeout_s)  # it would fail again at once
            return
        self._connections.add(connection)
        if len(self._connections) > _MOST_CONNECTIONS or not threads.spawn(functools.partial(self._serve, connection)):
            self._hang_up(connection)

    def _hang_up(self, connection: OwnedSocket) -> None:
        self._connections.discard(connection)
        connection.hang_up()

    def _serve(self, connection: OwnedSocket) -> None:
        try:
            with contextlib.suppress(OSError):  # as when the client hangs up
                self._answer(connection)
        finally:
            self._hang_up(connection)

    def _answer(self, connection: OwnedSocket) -> None:
        request, deadline = b"", time.monotonic() + _CLIENT_TIMEOUT_S
        while b"\n\n" not in request.replace(b"\r", b""):
            connection.timeout_s = deadline - time.monotonic()
            if not (more := connection.recv(4096)) or len(request) > _LARGEST_REQUEST:
                return
            request += more
        connection.timeout_s = _CLIENT_TIMEOUT_S
        connection.sendall(self._response(request))

    def _response(self, request: bytes) -> bytes:
        method, target, *_ = [*request.split(maxsplit=2), b"", b""]
        content_type = _TEXT
        if method not in (b"GET", b"HEAD") or target.partition(b"?")[0] not in (b"/", b"/metrics", b"/metrics/"):
            status, body = "404 Not Found", b"Try GET /metrics.\n"
        else:
            try:
                open_metrics = bool(_ACCEPTS_OPEN_METRICS.search(request))
                status, body = "200 OK", self._page(open_metrics)
                content_type = _OPEN_METRICS if open_metrics else _TEXT
            except OSError as error:
                status, body = "503 Service Unavailable", f"{error}\n".encode(errors="replace")
        head = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\nConnection: close"
        return head.encode() + b"\r\n\r\n" + (b"" if method == b"HEAD" else body)
