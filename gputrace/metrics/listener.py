"""Just enough HTTP to be scraped. `http.server` would import `ssl` before the program can patch it."""

import _socket  # gevent leaves these sockets alone, and they are used on threads that it does not know
import contextlib
import errno
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gputrace.metrics.exposition import CONTENT_TYPE
from gputrace.process import threads
from gputrace.process.descriptors import identity
from gputrace.process.networking import spawn_for_network

_MOST_CONNECTIONS = 32
_LARGEST_REQUEST = 32 << 10
_TIMEOUT_S = 10


class Address(NamedTuple):
    family: int
    socket: Any


def resolve(text: str) -> Address:
    """From `PORT` or `HOST:PORT`. A name that has both kinds of address, such as localhost, means the IPv4 one."""
    host, _, port = text.rpartition(":")
    found = _socket.getaddrinfo(host.strip("[]") or "127.0.0.1", int(port), type=_socket.SOCK_STREAM)
    return min((Address(int(entry[0]), entry[4]) for entry in found), key=lambda a: (a.family != _socket.AF_INET, a))


class Listener:
    """Answers `GET /metrics` with `page()`, each on its own thread, so that a silent client holds nobody up."""

    def __init__(self, address: Address, page: Callable[[], bytes]) -> None:
        self._page = page
        self._connections: set[_socket.socket] = set()
        self._socket = _socket.socket(address.family, _socket.SOCK_STREAM)
        try:
            self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            self._socket.bind(address.socket)
            self._socket.listen(64)
        except OSError:
            self._socket.close()
            raise
        self._identity = identity(self._socket.fileno())

    def _let_go_if_reused(self) -> None:
        if identity(self._socket.fileno()) != self._identity:
            self._socket.detach()

    def serve(self, seconds: float) -> None:
        """Wait this long at most for one connection."""
        self._let_go_if_reused()
        try:
            self._socket.settimeout(seconds)
            connection = _socket.socket(fileno=self._socket._accept()[0])  # type: ignore[attr-defined]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EBADF, errno.EINVAL):
                threads.pause(seconds)  # it would fail again at once
            return
        self._connections.add(connection)
        if len(self._connections) > _MOST_CONNECTIONS or not spawn_for_network(lambda: self._answer(connection)):
            self._hang_up(connection)

    def _answer(self, connection: _socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                if request := _read_request(connection):
                    connection.settimeout(_TIMEOUT_S)
                    connection.sendall(self._response(request))
        finally:
            self._hang_up(connection)

    def _response(self, request: bytes) -> bytes:
        method, target, *_ = [*request.split(maxsplit=2), b"", b""]
        if method not in (b"GET", b"HEAD") or target.partition(b"?")[0] not in (b"/", b"/metrics", b"/metrics/"):
            status, body = "404 Not Found", b"Try GET /metrics.\n"
        else:
            try:
                status, body = "200 OK", self._page()
            except OSError as error:
                status, body = "503 Service Unavailable", f"{error}\n".encode(errors="replace")
        head = f"HTTP/1.1 {status}\r\nContent-Type: {CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close"
        return head.encode() + b"\r\n\r\n" + (b"" if method == b"HEAD" else body)

    def _hang_up(self, connection: _socket.socket) -> None:
        self._connections.discard(connection)
        _end(connection)

    def close(self) -> None:
        self._let_go_if_reused()
        _end(self._socket)

    def forget(self) -> None:
        self._let_go_if_reused()
        for inherited in (self._socket, *self._connections):
            inherited.close()


def _end(socket: _socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.shutdown(_socket.SHUT_RDWR)  # closing alone would leave it open in a child that was just forked
    socket.close()


def _read_request(connection: _socket.socket) -> bytes | None:
    request, deadline = b"", time.monotonic() + _TIMEOUT_S
    while b"\n\n" not in request.replace(b"\r", b""):
        connection.settimeout(max(deadline - time.monotonic(), 0))
        more = connection.recv(4096)
        if not more or len(request) > _LARGEST_REQUEST:
            return None
        request += more
    return request
