"""A TCP socket that is used only while its descriptor is still ours, and that a forked child does not keep.

It never blocks inside a call. Python's own timeouts wait and then use the number again, by when a program that made
itself a daemon may have given that number to a socket of its own.
"""

import _socket  # gevent leaves these alone; its own would start an event loop on our thread
import contextlib
import errno
import os
import select
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gputrace.process import thread_ids
from gputrace.process.descriptors import Descriptor
from gputrace.process.fork import reset_in_child

_Result = TypeVar("_Result")
_LONGEST_POLL_S = 0.25  # closing a descriptor does not end a poll on it
_SO_COOKIE = 57  # Linux's number for a socket, which is never given to another

_new_poll = thread_ids.unpatched("select", "poll")
_open: set["OwnedSocket"] = set()


class _UnclosedSocket(_socket.socket):
    """A socket whose number is not closed when the object is collected."""

    __del__ = _socket.socket.detach


class OwnedSocket:
    """Its calls raise `OSError` once the descriptor is lost, and `TimeoutError` after `timeout_s`."""

    def __init__(self, family: int, timeout_s: float, number: int | None = None) -> None:
        self.timeout_s = timeout_s
        self._socket = _UnclosedSocket(family, _socket.SOCK_STREAM, 0, number)
        self._descriptor = Descriptor(self._socket.fileno())
        self._cookie = self._read_cookie()
        self._socket.setblocking(False)
        _open.add(self)

    def is_open(self) -> bool:
        # The cookie is read last, as that keeps the GIL: the program gets no turn between the check and the use.
        return self._descriptor.is_open() and self._read_cookie() == self._cookie

    def _read_cookie(self) -> bytes | None:
        try:
            return self._socket.getsockopt(_socket.SOL_SOCKET, _SO_COOKIE, 8)
        except OSError:
            return None

    def connect(self, address: Any) -> None:
        self._checked().setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        if (code := self._checked().connect_ex(address)) == errno.EINPROGRESS:
            self._wait(select.POLLOUT, time.monotonic() + self.timeout_s)
            code = self._checked().getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    def listen(self, address: Any) -> None:
        self._checked().setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        self._checked().bind(address)
        self._checked().listen()

    def accept(self) -> "OwnedSocket":
        number, _ = self._receive(lambda ours: ours._accept())
        return OwnedSocket(self._socket.family, self.timeout_s, number)

    def recv(self, most: int) -> bytes:
        return bytes(self._receive(lambda ours: ours.recv(most)))

    def sendall(self, data: bytes) -> None:
        rest, deadline = memoryview(data), time.monotonic() + self.timeout_s
        while rest:
            try:
                rest = rest[self._checked().send(rest, _socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline)

    def hang_up(self) -> None:
        """End the connection, or the listening, even if a child that was just forked still has a copy."""
        with contextlib.suppress(OSError):
            self._checked().shutdown(_socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        if self.is_open():
            with contextlib.suppress(OSError):
                self._socket.close()
        self._socket.detach()
        self._descriptor.number = -1
        _open.discard(self)

    def _checked(self) -> _socket.socket:
        if not self.is_open():
            raise OSError(errno.EBADF, "the program closed the connection's descriptor")
        return self._socket

    def _receive(self, take: Callable[[Any], _Result]) -> _Result:
        deadline = time.monotonic() + self.timeout_s
        while True:
            self._wait(select.POLLIN, deadline)
            with contextlib.suppress(BlockingIOError):
                return take(self._checked())

    def _wait(self, event: int, deadline: float) -> None:
        """Wait until the number is ready. Polling takes nothing from a descriptor, whoever owns it."""
        if (number := self._descriptor.number) < 0:
            return
        poll = _new_poll()
        poll.register(number, event)
        while not poll.poll(1000 * min(max(deadline - time.monotonic(), 0), _LONGEST_POLL_S)):
            self._checked()
            if time.monotonic() >= deadline:
                raise TimeoutError


def _leave_to_parent() -> None:
    """Close a forked child's copies, which would keep a connection open after the parent has closed it."""
    for inherited in list(_open):
        inherited.close()


reset_in_child(_leave_to_parent)
