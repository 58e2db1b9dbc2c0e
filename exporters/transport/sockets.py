"""Connections, plain and TLS, that are the same whether or not gevent has patched the standard library, and when."""

import _socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from gputrace.process.sockets import OwnedSocket

from .endpoint import Endpoint

Result = TypeVar("Result")

_READ_BYTES = 1 << 16


class Connection:
    """A TCP connection to a server, which `secure` wraps in TLS: twice, for a tunnel through an https:// proxy."""

    def __init__(self, server: Endpoint, timeout_s: float) -> None:
        self.socket = _connect(server.host, server.port, timeout_s)
        self.stream: OwnedSocket | TlsStream = self.socket
        self.secure(server)

    def secure(self, server: Endpoint) -> None:
        """Begin TLS, if the server's URL asks for it."""
        try:
            if server.tls:
                self.stream = TlsStream(self.stream, server.tls, server.host)
        except BaseException:
            self.socket.close()
            raise


def _connect(host: str, port: int, timeout_s: float) -> OwnedSocket:
    failure = OSError("the host has no address")
    for family, _, _, _, address in _socket.getaddrinfo(host.encode(), port, 0, _socket.SOCK_STREAM):
        plain = None
        try:
            plain = OwnedSocket(family, timeout_s)
            plain.connect(address)
        except OSError as error:
            if plain:
                plain.close()
            if not isinstance(failure, ConnectionError | TimeoutError):  # these say more than "no IPv6 here"
                failure = error
        else:
            return plain
    raise failure


class TlsStream:
    """TLS over another stream. It verifies the peer as `context` says."""

    def __init__(self, inner: "OwnedSocket | TlsStream", context: ssl.SSLContext, host: str) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._drive(self._tls.do_handshake)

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

    def _drive(self, operation: Callable[..., Result], *arguments: object) -> Result:
        while True:
            try:
                return operation(*arguments)
            except ssl.SSLWantReadError:
                self._flush()
            if data := self._inner.recv(_READ_BYTES):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._inner.sendall(self._outgoing.read())
