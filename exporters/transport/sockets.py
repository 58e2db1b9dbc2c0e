"""Sockets, plain and TLS, that are the same whether or not gevent has patched the standard library, and when.

gevent's sockets would start an event loop on our thread, which can deadlock with the program starting its own.
"""

import _socket
import io
import socket
import ssl
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gputrace.process import threads
from gputrace.process.descriptors import Descriptor
from gputrace.process.fork import reset_in_child

Result = TypeVar("Result")

_plain_socket: type[socket.socket] = threads.unpatched("socket", "socket")
_READ_BYTES = 1 << 16
_opened: weakref.WeakKeyDictionary[socket.socket, Descriptor] = weakref.WeakKeyDictionary()


def connect(address: tuple[str, int], timeout_s: float, source: object = None) -> socket.socket:
    """Open a TCP connection, as `socket.create_connection` does."""
    failure = OSError("the host has no address")
    host, port = address
    for family, kind, protocol, _, found in _socket.getaddrinfo(host.encode(), port, 0, socket.SOCK_STREAM):
        plain = None
        try:
            plain = _plain_socket(family, kind, protocol)
            _opened[plain] = Descriptor(plain.fileno())
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.settimeout(timeout_s)
            plain.connect(found)
        except OSError as error:
            if plain:
                plain.close()
            if not isinstance(failure, ConnectionError | TimeoutError):  # these say more than "no IPv6 here"
                failure = error
        else:
            return plain
    raise failure


def _close_inherited() -> None:
    """Close a forked child's copies, which would keep a connection open after the parent has closed it."""
    for plain, descriptor in list(_opened.items()):
        if plain.detach() == descriptor.number:  # it is -1 once the socket is closed
            descriptor.close()
    _opened.clear()


reset_in_child(_close_inherited)


class TlsSocket:
    """TLS over a connected socket, with what `http.client` needs of one. It verifies the peer as `context` says."""

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, host: str) -> None:
        self._plain = plain
        self.settimeout, self.gettimeout, self.close = plain.settimeout, plain.gettimeout, plain.close
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        try:
            self._drive(self._tls.do_handshake)
        except OSError:
            plain.close()
            raise

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._drive(self._tls.write, rest) :]
        self._flush()

    def recv(self, most: int) -> bytes:
        try:
            return self._drive(self._tls.read, most)
        except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
            return b""

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self, keeper=self._plain.makefile("rb", 0)))

    def _drive(self, operation: Callable[..., Result], *arguments: object) -> Result:
        while True:
            try:
                return operation(*arguments)
            except ssl.SSLWantReadError:
                self._flush()
            if data := self._plain.recv(_READ_BYTES):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._plain.sendall(self._outgoing.read())


class _Reader(io.RawIOBase):
    """A file that reads from a `TlsSocket`. `keeper` holds it open, as `http.client` may close it before reading."""

    def __init__(self, source: TlsSocket, keeper: io.RawIOBase) -> None:
        self._source, self._keeper = source, keeper

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.recv(min(len(buffer), _READ_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._keeper.close()
        super().close()
