"""File descriptors that stay safe to use across a fork, and in a program that makes itself a daemon.

Such a program closes every descriptor, and its own files then get our numbers.
"""

import contextlib
import fcntl
import functools
import os
import re
from collections.abc import Callable
from stat import S_ISDIR, S_ISREG
from typing import Any

from gputrace import native
from gputrace.process.fork import reset_in_child

_REMOTE_KINDS = re.compile(r"nfs|fuse|cifs|smb|ceph|lustre|gpfs|beegfs|weka|9p|virtiofs|afs")

_held: set["HeldFile"] = set()
_append_natively = getattr(native.extension(), "append_if_in_place", None)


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


class OwnedFile(Descriptor):
    """A file or directory that is opened with `O_NONBLOCK`, which changes nothing but tells it from the program's.

    The inode alone cannot. A new file may get that of a deleted one, and the program may take the number at once.
    """

    def __init__(self, path: str, flags: int, mode: int = 0o600) -> None:
        super().__init__(os.open(path, flags | os.O_NONBLOCK, mode))

    def is_open(self) -> bool:
        is_file = S_ISREG(self._status.st_mode) or S_ISDIR(self._status.st_mode)
        with contextlib.suppress(OSError):
            return is_file and not os.get_blocking(self.number) and super().is_open()
        return False


class HeldFile(OwnedFile):
    """A new file, locked so that other processes can tell that it is in use.

    It is unbuffered, so that a forked child has none of its parent's data to write.
    """

    def __init__(self, path: str, mode: int = 0o644) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, mode)
        self.path = path
        self.size = 0
        self.may_hang = _is_remote(self._status.st_dev)
        _held.add(self)
        with contextlib.suppress(OSError):  # a file system with no locks, where `is_held` always says yes
            fcntl.flock(self.number, fcntl.LOCK_EX)

    def in_place(self) -> bool:
        """Return whether the file is still open and under its name."""
        return self.is_open() and self._is_at(os.stat, self.path)

    def append(self, pieces: list[bytes]) -> bool:
        """Write all of the pieces or, raising `OSError`, none. Return false if the file is no longer in place."""
        size, written = sum(map(len, pieces)), 0
        try:
            while written < size:
                if (count := self._write([b"".join(pieces)[written:]] if written else pieces)) < 0:
                    return False
                written += count
        except OSError:
            with contextlib.suppress(OSError):
                if self.is_open():
                    os.ftruncate(self.number, self.size)
            raise
        self.size += size
        return True

    def _write(self, pieces: list[bytes]) -> int:
        if _append_natively is None:
            in_place = self._is_at(os.stat, self.path) and self._is_at(os.fstat, self.number)
            return os.writev(self.number, pieces) if in_place else -1
        status, path = self._status, os.fsencode(self.path)
        return int(_append_natively(self.number, status.st_dev, status.st_ino, path, tuple(pieces)))

    def close(self) -> None:
        if self.may_hang and self.is_open():
            with contextlib.suppress(OSError):
                fcntl.flock(self.number, fcntl.LOCK_UN)  # for forked children too, which keep such a file open
        super().close()
        _held.discard(self)


def make_directories(path: str, mode: int = 0o775) -> None:
    """Like `os.makedirs`, but the mode also applies to the parents that it makes, whatever the umask."""
    if (parent := os.path.dirname(path)) not in ("", path) and not os.path.exists(parent):
        make_directories(parent, mode)
    os.makedirs(path, mode, exist_ok=True)


@functools.cache
def _is_remote(device: int) -> bool:
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        kinds = [line.partition(" - ")[2] for line in mounts if f" {os.major(device)}:{os.minor(device)} " in line]
        return any(map(_REMOTE_KINDS.match, kinds))
    return False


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
    while _held:
        if not (file := _held.pop()).may_hang:  # closing a file on a server that hangs would stop the child too
            file.close()


reset_in_child(_leave_to_parent)
