"""File descriptors that stay safe to use across a fork, and in a program that makes itself a daemon.

Such a program closes every descriptor, and its own files then get our numbers.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable
from typing import Any

from gputrace.process.fork import reset_in_child

_held: set["HeldFile"] = set()


class Descriptor:
    """A descriptor's number, and the file that it referred to when it was opened."""

    def __init__(self, number: int) -> None:
        self.number, self._status = number, os.fstat(number)

    def is_open(self) -> bool:
        """Return whether the number still refers to that file."""
        return self._is_at(os.fstat, self.number)

    def _is_at(self, stat: Callable[[Any], os.stat_result], place: int | str) -> bool:
        try:
            return os.path.samestat(stat(place), self._status)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_open():
            with contextlib.suppress(OSError):
                os.close(self.number)
        self.number = -1


class HeldFile(Descriptor):
    """A new file, locked so that other processes can tell that it is in use.

    It is unbuffered, so that a forked child has none of its parent's data to write.
    """

    def __init__(self, path: str, mode: int = 0o666) -> None:
        super().__init__(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, mode))
        self.path = path
        self.size = 0
        _held.add(self)
        with contextlib.suppress(OSError):  # a file system with no locks, where `is_held` always says yes
            fcntl.flock(self.number, fcntl.LOCK_EX)

    def in_place(self) -> bool:
        """Return whether the file is still open and under its name."""
        return self.is_open() and self._is_at(os.stat, self.path)

    def append(self, pieces: list[bytes]) -> None:
        """Write all of the pieces or, raising `OSError`, none."""
        size = sum(map(len, pieces))
        try:
            written = os.writev(self.number, pieces)
            while written < size:
                written += os.write(self.number, b"".join(pieces)[written:])
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self.number, self.size)
            raise
        self.size += size

    def close(self) -> None:
        super().close()
        _held.discard(self)


def is_held(path: str) -> bool:
    """Return whether a live process may be holding this file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


def _leave_to_parent() -> None:
    for file in list(_held):
        file.close()


reset_in_child(_leave_to_parent)
