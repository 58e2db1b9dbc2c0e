"""The file through which `gputrace top` asks this process for its state.

It is in memory and has no path, so it goes when the process does, however that ends. Linux lets only the same user
open it, through `/proc`. To ask, the command empties it.
"""

import contextlib
import os

from gputrace.process.descriptors import Descriptor
from gputrace.schema.live import FILE_NAME

_CLOSE_ON_EXEC = 1


def _create_in_memory(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes  # conda's Pythons are built for a C library that is too old to have it

    if (number := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return int(number)


class LiveFile(Descriptor):
    def __init__(self) -> None:
        super().__init__(_create_in_memory(f"{FILE_NAME}{os.getpid()}"))
        self.pid = os.getpid()
        os.fchmod(self.number, 0o600)
        self.answer(b"\n")

    def is_asked(self) -> bool:
        """Whether an answer is wanted. Raises `OSError` if the program has closed the file, as a daemon does."""
        if not os.path.samestat(status := os.fstat(self.number), self._status):
            raise FileNotFoundError
        return not status.st_size

    def answer(self, state: bytes) -> None:
        with contextlib.suppress(OSError):
            if self.is_open():
                os.pwrite(self.number, state, 0)


_current: LiveFile | None = None  # a forked child keeps its parent's until it has work, so that it can be found


def asked() -> LiveFile | None:
    """Return this process's file if an answer is wanted, making it first if need be."""
    global _current
    with contextlib.suppress(OSError):
        if _current is not None and _current.pid == os.getpid():
            return _current if _current.is_asked() else None
    close()
    with contextlib.suppress(OSError, AttributeError, ImportError):  # no descriptor is free, or this is not Linux
        _current = LiveFile()
    return None


def close() -> None:
    global _current
    if (file := _current) is not None:
        _current = None
        file.close()
