"""Files that hold what a destination has not accepted, for this process or the next.

A service's processes share one directory for each destination. Each holds a file `OWNER.owner` while it lives, and
names its files `TIME-TASKS-OWNER.spool`. Another process takes over those of a dead owner by renaming them.
Each line of a file is packed records.
"""

import contextlib
import errno
import hashlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from gputrace.delivery.packing import VERSION, unpack
from gputrace.errors import ConfigError
from gputrace.process import threads
from gputrace.process.descriptors import HeldFile, is_held, make_directories
from gputrace.schema.record import Record

_NAME = re.compile(r"(?:(\d+)-(\d+)-)?([0-9a-f]{16})\.(spool|part|owner)")


class Spool:
    """One process's share of a destination's spool directory."""

    def __init__(self, root: str, service: object, destination: str) -> None:
        key = hashlib.sha256(f"{service}\n{destination}".encode(errors="replace")).hexdigest()[:24]
        self._root = root
        self.directory = os.path.join(root, f"v{VERSION}-{key}")
        self._owner = os.urandom(8).hex()
        self._claim: HeldFile | None = None
        self._measured = 0
        self._unmeasured: int | None = None  # bytes written since the directory was measured

    def check(self) -> None:
        """Raise `ConfigError` if the directory cannot be made. One that hangs passes."""
        try:
            threads.try_briefly(self._make_directory)
        except OSError as error:
            raise _unusable(self._root, error) from None

    def write(self, lines: Sequence[bytes], tasks: int) -> str:
        """Store packed records, whole or not at all, and return their path."""
        self._hold_claim()
        stem = os.path.join(self.directory, f"{time.time_ns()}-{tasks}-{self._owner}")
        file = HeldFile(f"{stem}.part", 0o600)
        try:
            if not file.append([b"".join(lines)]):
                raise OSError(errno.ENOENT, "a new file was removed at once")
            os.rename(file.path, f"{stem}.spool")
        except OSError:
            remove(file.path)
            raise
        finally:
            file.close()
        if self._unmeasured is not None:
            self._unmeasured += file.size
        return f"{stem}.spool"

    def excess(self, max_disk: int) -> int:
        """Return how many bytes the directory holds beyond the cap."""
        # Other processes write here too, so the running total is checked now and then.
        if self._unmeasured is None or self._unmeasured > min(max_disk // 32, max_disk - self._measured):
            self._measured = sum(size_of(os.path.join(self.directory, match[0])) for match in self._listing())
            self._unmeasured = 0
        return self._measured + self._unmeasured - max_disk

    def adopt(self) -> dict[str, int]:
        """Take over the files whose process has gone, and return the tasks at each path, oldest first."""
        adopted = {}
        alive = {self._owner: True}
        for match in self._listing():
            name, (written, tasks, owner, suffix) = match[0], match.groups()
            path = os.path.join(self.directory, name)
            if owner not in alive:
                alive[owner] = is_held(os.path.join(self.directory, f"{owner}.owner"))
            if alive[owner]:
                continue
            if suffix != "spool" or not tasks:
                remove(path)
                continue
            with contextlib.suppress(OSError):  # another process was quicker
                self._hold_claim()
                mine = os.path.join(self.directory, f"{written}-{tasks}-{self._owner}.spool")
                os.rename(path, mine)
                adopted[mine] = int(tasks)
        return adopted

    def close(self) -> None:
        """Leave the files to whichever process comes next."""
        if claim := self._claim:
            remove(claim.path)
            claim.close()

    def _listing(self) -> list[re.Match[str]]:
        try:
            return [match for name in sorted(os.listdir(self.directory)) if (match := _NAME.fullmatch(name))]
        except OSError:
            return []

    def _make_directory(self) -> None:
        make_directories(os.path.dirname(self._root))
        os.makedirs(self._root, 0o700, exist_ok=True)
        os.makedirs(self.directory, 0o700, exist_ok=True)
        os.chmod(self.directory, 0o700)

    def _hold_claim(self) -> None:
        if self._claim is None or not self._claim.in_place():
            self.close()
            self._make_directory()
            self._claim = HeldFile(os.path.join(self.directory, f"{self._owner}.owner"), 0o600)


def try_writing(root: str) -> None:
    """Raise `ConfigError` unless a spool can be kept there. Whoever asks may not be the service, so nothing is left."""
    missing = [path for path in (Path(root), *Path(root).parents) if not os.path.lexists(path)]
    spool = Spool(root, os.urandom(8).hex(), "")
    try:
        remove(spool.write([bytes(4096)], tasks=0))
    except OSError as error:
        raise _unusable(root, error) from None
    finally:
        spool.close()
        with contextlib.suppress(OSError):
            for directory in (Path(spool.directory), *missing):
                os.rmdir(directory)


def _unusable(root: str, error: OSError) -> ConfigError:
    cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
    return ConfigError(f"spool_dir {root} cannot be used: {cause}.")


def read(path: str) -> list[Record]:
    """Return the records in a spool file. Raises `OSError` or `ValueError` if it is gone or damaged."""
    with open(path, "rb") as file:
        return [record for line in file for record in unpack(line)]


def size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
