"""Waits that stop only the caller, also where gevent patched the program first and our threads are greenlets."""

import _socket
import _thread
import contextlib
import time
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import TypeVar

from gputrace import background

Answer = TypeVar("Answer")

_ON_GREENLETS = not isinstance(background._start_thread, BuiltinFunctionType)
_POLL_S = 0.01


def on_socket(socket: _socket.socket, deadline: float, operation: Callable[[], Answer]) -> Answer:
    """Carry out an operation that may block, or raise `TimeoutError` at the deadline."""
    while (left := deadline - time.monotonic()) > 0:
        socket.settimeout(0 if _ON_GREENLETS else left)
        try:
            return operation()
        except BlockingIOError:
            background.pause(_POLL_S)
    raise TimeoutError


class Lock:
    def __init__(self) -> None:
        # gevent replaces the first kind and never the second.
        self._lock = _thread.allocate_lock() if _ON_GREENLETS else _thread.RLock()

    @contextlib.contextmanager
    def held(self, deadline: float) -> Iterator[bool]:
        """Gives whether the lock was had in time."""
        acquired = self._lock.acquire(True, min(max(deadline - time.monotonic(), 0), _thread.TIMEOUT_MAX))
        try:
            yield acquired
        finally:
            if acquired:
                self._lock.release()
