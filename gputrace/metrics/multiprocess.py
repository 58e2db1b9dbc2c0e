"""The private directory through which the processes that share a port add up their figures.

Each process holds a shared lock on the directory, and an exclusive one on its own file. The kernel releases them
however the process ends. Whoever holds `port.lock` serves, and alone moves the files of the dead into the archive.

A process whose descriptors were closed looks dead. It joins again with a new file, for what it has counted since.
"""

import contextlib
import errno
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
from collections.abc import Iterator
from typing import Any

from gputrace.metrics.exemplars import Exemplars, move_from_series, to_series
from gputrace.metrics.totals import Key, LabelLimit, Series, add_to
from gputrace.process import threads
from gputrace.process.descriptors import Descriptor, OwnedFile
from gputrace.schema.metrics import INSTRUMENTS

_LAYOUT = 4  # raise it with any change to these files
_ARCHIVE = "archive.json"
_GENERATION = "generation"  # a file whose first bytes are new each time that the directory is emptied
_SUFFIX = ".ledger"  # of a `SeriesFile`
_HEADER = struct.Struct("II")  # the bytes of the key, which is JSON; and the number of figures, which are doubles
_ENTRIES_A_SLICE = 200
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


def _checked(descriptor: Descriptor) -> int:
    if not descriptor.is_open():
        raise OSError(errno.EBADF, "the program closed the file's descriptor")
    return descriptor.number


@contextlib.contextmanager
def _opened(path: str, flags: int = os.O_RDONLY) -> Iterator[Descriptor]:
    """Open a file for the block. A file object would close its number, whoever had it by then."""
    with contextlib.closing(OwnedFile(path, flags)) as descriptor:
        yield descriptor


def _read_all(descriptor: Descriptor) -> bytes:
    return b"".join(iter(lambda: os.read(_checked(descriptor), 1 << 16), b""))


def _read_file(path: str) -> bytes:
    with _opened(path) as descriptor:
        return _read_all(descriptor)


def _write_all(descriptor: Descriptor, content: bytes | bytearray) -> None:
    done = 0
    while done < len(content):  # a write cut short by a full disk raises when it is continued
        done += os.pwrite(_checked(descriptor), content[done:], done)


def _try_lock(descriptor: Descriptor, mode: int) -> bool:
    try:
        fcntl.flock(_checked(descriptor), mode | fcntl.LOCK_NB)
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

    def __init__(self, address: object, lost: "SharedFigures | None" = None) -> None:
        """Join the directory. `lost` is this process's earlier share, if the program closed its descriptors."""
        if lost:
            lost.close_descriptors()
        self._path = _private_directory(address)
        self._held: list[Descriptor] = []
        try:
            self._join(lost)
        except OSError:
            self.close_descriptors()
            raise

    def _join(self, lost: "SharedFigures | None") -> None:
        program, self._is_worker = program_and_is_worker()
        self._directory = self._open(".", os.O_RDONLY)
        self.was_first = _try_lock(self._directory, fcntl.LOCK_EX)
        marker = os.path.join(self._path, f"{program}.program")
        if self.was_first and not lost and not (self._is_worker and os.path.exists(marker)):
            self._empty()
        deadline = time.monotonic() + 2
        while not _try_lock(self._directory, fcntl.LOCK_SH):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process keeps {self._path} locked")
            threads.pause(0.002)
        OwnedFile(marker, os.O_CREAT).close()
        self._generation: bytes = self._read_generation()
        self._port_lock = self._open("port.lock", os.O_RDWR | os.O_CREAT)
        # It gets its name only once it is locked, or it would be taken for a dead process's.
        name = os.path.join(self._path, os.urandom(8).hex())
        descriptor = self._open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        _try_lock(descriptor, fcntl.LOCK_EX)
        os.rename(name, name + _SUFFIX)
        counted = lost.own_file.published if lost and lost._generation == self._generation else {}
        self.own_file: SeriesFile = SeriesFile(descriptor, counted)

    def _read_generation(self) -> bytes:
        with _opened(os.path.join(self._path, _GENERATION), os.O_RDWR | os.O_CREAT | os.O_APPEND) as file:
            if not _read_all(file):
                os.write(_checked(file), os.urandom(8))  # of two that append at once, the first wins
            self.start_ns = os.fstat(_checked(file)).st_mtime_ns  # when the sum was last at zero
            return os.pread(_checked(file), 8, 0)

    def _open(self, name: str, flags: int) -> Descriptor:
        self._held.append(OwnedFile(os.path.join(self._path, name), flags))
        return self._held[-1]

    def is_intact(self) -> bool:
        return bool(self._held) and all(descriptor.is_open() for descriptor in self._held)

    def _empty(self) -> None:
        for name in os.listdir(self._path):
            os.unlink(os.path.join(self._path, name))

    def claim_port(self) -> bool:
        # A process that dropped its privileges can still write its own figures, but could not serve the others'.
        readable = os.access(self._path, os.R_OK | os.W_OK, effective_ids=True)
        return readable and _try_lock(self._port_lock, fcntl.LOCK_EX)

    def total(self, exemplars: Exemplars) -> Series:
        """Return the sum over every process, living or dead, and update `exemplars`. Only the port's holder may ask."""
        archive: dict[str, list[Any]] = {"labels": [], "absorbed": [], "series": []}
        with contextlib.suppress(FileNotFoundError):
            archive = json.loads(_read_file(os.path.join(self._path, _ARCHIVE)))
        limit = LabelLimit(*archive["labels"])
        past: Series = {tuple(key): figures for key, figures in archive["series"]}
        present: Series = {}
        dead = []
        for name in os.listdir(self._path):
            if not name.endswith(_SUFFIX):
                continue
            with _opened(os.path.join(self._path, name)) as file:
                is_dead, content = _try_lock(file, fcntl.LOCK_SH), _read_all(file)
            series = {} if name in archive["absorbed"] else _read_series(content)
            move_from_series(series, exemplars, limit.fold)
            if is_dead:
                dead.append(name)
            for at, (key, figures) in enumerate(series.items(), 1):
                gone = is_dead and INSTRUMENTS[key[0]].kind == "gauge"
                add_to(past if is_dead else present, limit.fold(key), [0] * len(figures) if gone else figures)
                if at % _ENTRIES_A_SLICE == 0:
                    threads.pause()
        if dead or sum(map(len, limit.admitted())) != sum(map(len, archive["labels"])):
            with contextlib.suppress(OSError):  # on a full disk the files stay, and the sum is still right
                self._archive(past, limit, dead)
        for key, figures in past.items():
            add_to(present, key, figures)
        return present

    def _archive(self, past: Series, limit: LabelLimit, dead: list[str]) -> None:
        # The archive names the files that it holds, so that a kill before they are deleted counts none twice.
        content = {"labels": limit.admitted(), "absorbed": dead, "series": [*past.items()]}
        path = os.path.join(self._path, _ARCHIVE)
        with _opened(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
            _write_all(file, json.dumps(content).encode())
        _checked(self._port_lock)  # without it, another process may be archiving too
        os.replace(f"{path}.new", path)
        for name in dead:
            os.unlink(os.path.join(self._path, name))

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            for descriptor in self._held:
                _try_lock(descriptor, fcntl.LOCK_UN)  # a child that was just forked may still have a copy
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

    def __init__(self, descriptor: Descriptor, counted: Series) -> None:
        """`counted` is what this process's earlier files hold."""
        self._descriptor = descriptor
        self._counted = self.published = counted
        self._content = bytearray()
        self._offsets: dict[Key, int] = {}
        self._written: Series = {}

    def write(self, series: Series, exemplars: Exemplars) -> None:
        changed = [(key, figures) for key, figures in series.items() if figures != self._written.get(key)]
        changed += to_series(exemplars).items()
        for at, (key, figures) in enumerate(changed, 1):
            if key not in self._offsets:
                name = json.dumps(key).encode()
                name += b" " * (-len(name) % 8)
                self._content += _HEADER.pack(len(name), len(figures)) + name
                self._offsets[key] = len(self._content)
            if key in self._counted and INSTRUMENTS[key[0]].kind != "gauge" and not INSTRUMENTS[key[0]].is_reading:
                figures = [now - before for now, before in zip(figures, self._counted[key], strict=True)]
            offset = self._offsets[key]
            self._content[offset : offset + 8 * len(figures)] = array("d", figures).tobytes()
            if at % _ENTRIES_A_SLICE == 0:
                threads.pause()
        if changed:
            _write_all(self._descriptor, self._content)
        self._written, self.published = series, self._counted | series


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
            fields = _read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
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
        command = _read_file(f"/proc/{pid}/cmdline").decode(errors="replace").replace("\0", " ")
    return " -c from multiprocessing." in command
