"""A new file that other processes can tell is in use, and that neither a fork nor its deletion can confuse."""

import contextlib
import fcntl
import os

from gputrace.process.fork import reset_in_child

_held: set["HeldFile"] = set()


class HeldFile:
    """Unbuffered, so that a forked child has none of its parent's data to write."""

    def __init__(self, path: str, mode: int = 0o666) -> None:
        self.path = path
        self.size = 0
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, mode)
        self._status = os.fstat(self._descriptor)
        _held.add(self)
        with contextlib.suppress(OSError):  # a file system with no locks, where `is_held` always says yes
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def in_place(self) -> bool:
        """Whether the file is still open and under its name."""
        try:
            return self._still_open() and os.path.samestat(os.stat(self.path), self._status)
        except OSError:
            return False

    def append(self, pieces: list[bytes]) -> None:
        """Write all of the pieces or, raising `OSError`, none."""
        size = sum(map(len, pieces))
        try:
            written = os.writev(self._descriptor, pieces)
            while written < size:
                written += os.write(self._descriptor, b"".join(pieces)[written:])
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self.size)
            raise
        self.size += size

    def close(self) -> None:
        if self in _held and self._still_open():
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        _held.discard(self)

    def _still_open(self) -> bool:
        # A program that turns into a daemon closes every descriptor, and may then open another file under our number.
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._status)
        except OSError:
            return False


def is_held(path: str) -> bool:
    """Whether a live process may be holding this file."""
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
