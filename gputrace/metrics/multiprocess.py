"""The private directory through which the processes that share a port add up their figures.

Each process holds a shared lock on the directory, and an exclusive one on its own file. The kernel releases them
however the process ends. Whoever holds `port.lock` serves, and alone moves the files of the dead into the archive.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import stat
import struct
import sys
import tempfile
import time
from array import array
from typing import Any

from gputrace.metrics.totals import Key, LabelLimit, Series, add_to
from gputrace.process import threads
from gputrace.process.descriptors import Descriptor
from gputrace.schema.metrics import INSTRUMENTS

_LAYOUT = 1  # raise it with any change to these files
_ARCHIVE = "archive.json"
_SUFFIX = ".ledger"  # of a `SeriesFile`
_HEADER = struct.Struct("II")  # the bytes of the key, which is JSON; and the number of figures, which are doubles
_ENTRIES_A_SLICE = 200
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _private_directory(address: object) -> str:
    parent = os.path.join(tempfile.gettempdir(), f"gputrace-metrics-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(parent, 0o700)
    found = os.lstat(parent)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{parent} is not a directory that only this user can enter")
    # Hosts and containers may share a temporary directory without sharing their ports.
    network = os.stat("/proc/self/ns/net").st_ino if os.path.exists("/proc/self/ns/net") else None
    identity = repr((_LAYOUT, list(INSTRUMENTS.values()), os.uname().nodename, network, address))
    path = os.path.join(parent, hashlib.sha256(identity.encode()).hexdigest()[:16])
    os.makedirs(path, 0o700, exist_ok=True)
    return path


class SharedFigures:
    """This process's files and locks in the shared directory. One thread uses it at a time."""

    def __init__(self, address: object) -> None:
        self._path = _private_directory(address)
        self._held: list[Descriptor] = []
        try:
            self._join()
        except OSError:
            self.close_descriptors()
            raise

    def _join(self) -> None:
        program, self._is_worker = program_and_is_worker()
        self._directory = self._open(".", os.O_RDONLY)
        self.was_first = _try_lock(self._directory, fcntl.LOCK_EX)
        marker = os.path.join(self._path, f"{program}.program")
        if self.was_first and not (self._is_worker and os.path.exists(marker)):
            self._empty()
        deadline = time.monotonic() + 2
        while not _try_lock(self._directory, fcntl.LOCK_SH):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process keeps {self._path} locked")
            threads.pause(0.002)
        os.close(os.open(marker, os.O_CREAT, 0o600))
        self._port_lock = self._open("port.lock", os.O_RDWR | os.O_CREAT)
        # It gets its name only once it is locked, or it would be taken for a dead process's.
        name = os.path.join(self._path, os.urandom(8).hex())
        descriptor = self._open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.rename(name, name + _SUFFIX)
        self.own_file = SeriesFile(descriptor)

    def _open(self, name: str, flags: int) -> int:
        descriptor = os.open(os.path.join(self._path, name), flags, 0o600)
        self._held.append(Descriptor(descriptor))
        return descriptor

    def is_intact(self) -> bool:
        return all(descriptor.is_open() for descriptor in self._held)

    def _empty(self) -> None:
        for name in os.listdir(self._path):
            os.unlink(os.path.join(self._path, name))

    def claim_port(self) -> bool:
        # A process that dropped its privileges can still write its own figures, but could not serve the others'.
        readable = os.access(self._path, os.R_OK | os.W_OK, effective_ids=True)
        return readable and _try_lock(self._port_lock, fcntl.LOCK_EX)

    def total(self) -> Series:
        """Return the sum over every process, living or dead. Only the holder of the port may ask."""
        archive: dict[str, list[Any]] = {"pairs": [], "blockers": [], "absorbed": [], "series": []}
        with contextlib.suppress(FileNotFoundError), open(os.path.join(self._path, _ARCHIVE), "rb") as file:
            archive = json.load(file)
        limit = LabelLimit(archive["pairs"], archive["blockers"])
        past: Series = {tuple(key): figures for key, figures in archive["series"]}
        present: Series = {}
        dead = []
        for name in os.listdir(self._path):
            if not name.endswith(_SUFFIX):
                continue
            with open(os.path.join(self._path, name), "rb") as file:
                is_dead = _try_lock(file.fileno(), fcntl.LOCK_SH)
                series = {} if name in archive["absorbed"] else _read_series(file.read())
            if is_dead:
                dead.append(name)
            for at, (key, figures) in enumerate(series.items(), 1):
                gone = is_dead and INSTRUMENTS[key[0]].kind == "gauge"
                add_to(past if is_dead else present, limit.fold(key), [0] if gone else figures)
                if at % _ENTRIES_A_SLICE == 0:
                    threads.pause()
        if dead or (len(limit.pairs), len(limit.blockers)) != (len(archive["pairs"]), len(archive["blockers"])):
            with contextlib.suppress(OSError):  # on a full disk the files stay, and the sum is still right
                self._archive(past, limit, dead)
        for key, figures in past.items():
            add_to(present, key, figures)
        return present

    def _archive(self, past: Series, limit: LabelLimit, dead: list[str]) -> None:
        # The archive names the files that it holds, so that a kill before they are deleted counts none twice.
        content = {"pairs": [*limit.pairs], "blockers": [*limit.blockers], "absorbed": dead, "series": [*past.items()]}
        path = os.path.join(self._path, _ARCHIVE)
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(json.dumps(content))
        os.replace(f"{path}.new", path)
        for name in dead:
            os.unlink(os.path.join(self._path, name))

    def leave(self) -> None:
        for descriptor in self._held:
            fcntl.flock(descriptor.number, fcntl.LOCK_UN)  # a child that was just forked may still have a copy
        with contextlib.suppress(OSError):
            if not self._is_worker and _try_lock(self._directory, fcntl.LOCK_EX):
                self._empty()
        self.close_descriptors()

    def close_descriptors(self) -> None:
        while self._held:
            self._held.pop().close()


class SeriesFile:
    """The file in which one process keeps its figures for the others to read.

    It is rewritten in place, through a descriptor that stays open, so it still works after the process drops its
    privileges. Entries never move, and are made of aligned 8-byte words: a reader that meets a write half done, or a
    writer that was killed, gets for each figure either its old value or its new one.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._content = bytearray()
        self._offsets: dict[Key, int] = {}
        self._written: Series = {}

    def write(self, series: Series) -> None:
        changed = [(key, figures) for key, figures in series.items() if figures != self._written.get(key)]
        for at, (key, figures) in enumerate(changed, 1):
            if key not in self._offsets:
                name = json.dumps(key).encode()
                name += b" " * (-len(name) % 8)
                self._content += _HEADER.pack(len(name), len(figures)) + name
                self._offsets[key] = len(self._content)
            offset = self._offsets[key]
            self._content[offset : offset + 8 * len(figures)] = array("d", figures).tobytes()
            if at % _ENTRIES_A_SLICE == 0:
                threads.pause()
        done = 0
        while changed and done < len(self._content):  # a write cut short by a full disk raises when it is continued
            done += os.pwrite(self._descriptor, self._content[done:], done)
        self._written = series


def _read_series(content: bytes) -> Series:
    """Parse a `SeriesFile` into integers: sums of floats vary with their order, and any fall reads as a restart."""
    series: Series = {}
    at = 0
    while at + _HEADER.size <= len(content):
        key_size, count = _HEADER.unpack_from(content, at)
        key_at = at + _HEADER.size
        at = key_at + key_size + 8 * count
        if not key_size or at > len(content):
            break
        key = tuple(json.loads(content[key_at : key_at + key_size]))
        series[key] = list(map(int, array("d", content[key_at + key_size : at])))
        if len(series) % (_ENTRIES_A_SLICE // 2) == 0:
            threads.pause()
    return series


def program_and_is_worker() -> tuple[str, bool]:
    """Return a name for this run of the program, the same in all its workers, and whether this process is a worker.

    It tells a worker that replaces another from a new run, when no traced process outlives the change.
    """
    pid = os.getpid()
    try:
        while True:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            parent, flags, started = int(fields[1]), int(fields[6]), fields[19].decode()
            if not (parent and (flags & _FORKED_WITHOUT_EXEC or _spawned(pid))):
                return f"{pid}-{started}", pid != os.getpid()
            pid = parent
    except (OSError, ValueError, IndexError):
        return str(os.getpid()), False


def _spawned(pid: int) -> bool:
    """Return whether `multiprocessing` started the process as a new interpreter: a worker, or a fork server."""
    if pid == os.getpid():
        command = " ".join(sys.orig_argv)
    else:
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            command = file.read().replace("\0", " ")
    return " -c from multiprocessing." in command
