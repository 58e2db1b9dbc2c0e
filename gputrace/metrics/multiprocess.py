"""The private directory through which the processes that share a port add up their figures.

Each process holds a shared lock on the directory, and an exclusive one on its own ledger. The kernel lets go of them
however the process ends. Whoever holds `port.lock` serves, and alone moves the ledgers of the dead into the archive.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import stat
import tempfile
import time
from typing import Any

from gputrace.metrics import ledger
from gputrace.metrics.lineage import program_and_is_worker
from gputrace.metrics.series import LabelLimit, Series, add_to
from gputrace.process import threads
from gputrace.process.descriptors import identity
from gputrace.schema.metrics import INSTRUMENTS

_LAYOUT = 1  # raise it with any change to these files
_ARCHIVE = "archive.json"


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
    """This process's membership. One thread uses it at a time."""

    def __init__(self, address: object) -> None:
        self._path = _private_directory(address)
        self._held: dict[int, object] = {}
        try:
            self._join()
        except OSError:
            self.forget()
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
        os.rename(name, f"{name}.ledger")
        self._ledger = ledger.Ledger(descriptor)

    def _open(self, name: str, flags: int) -> int:
        descriptor = os.open(os.path.join(self._path, name), flags, 0o600)
        self._held[descriptor] = identity(descriptor)
        return descriptor

    def is_intact(self) -> bool:
        return all(identity(descriptor) == ours for descriptor, ours in self._held.items())

    def _empty(self) -> None:
        for name in os.listdir(self._path):
            os.unlink(os.path.join(self._path, name))

    def claim_port(self) -> bool:
        # A process that dropped its privileges can still write its own figures, but could not serve the others'.
        readable = os.access(self._path, os.R_OK | os.W_OK, effective_ids=True)
        return readable and _try_lock(self._port_lock, fcntl.LOCK_EX)

    def publish(self, series: Series) -> None:
        self._ledger.write(series)

    def total(self) -> Series:
        """The sum over every process, living or dead. Only the holder of the port may ask."""
        archive: dict[str, list[Any]] = {"pairs": [], "blockers": [], "absorbed": [], "series": []}
        with contextlib.suppress(FileNotFoundError), open(os.path.join(self._path, _ARCHIVE), "rb") as file:
            archive = json.load(file)
        limit = LabelLimit(archive["pairs"], archive["blockers"])
        past: Series = {tuple(key): figures for key, figures in archive["series"]}
        present: Series = {}
        dead = []
        for name in os.listdir(self._path):
            if not name.endswith(".ledger"):
                continue
            with open(os.path.join(self._path, name), "rb") as file:
                is_dead = _try_lock(file.fileno(), fcntl.LOCK_SH)
                series = {} if name in archive["absorbed"] else ledger.read(file.read())
            if is_dead:
                dead.append(name)
            for at, (key, figures) in enumerate(series.items(), 1):
                gone = is_dead and INSTRUMENTS[key[0]].kind == "gauge"
                add_to(past if is_dead else present, limit.fold(key), [0] if gone else figures)
                if at % 200 == 0:
                    threads.pause()
        if dead or (len(limit.pairs), len(limit.blockers)) != (len(archive["pairs"]), len(archive["blockers"])):
            with contextlib.suppress(OSError):  # on a full disk the ledgers stay, and the sum is still right
                self._archive(past, limit, dead)
        for key, figures in past.items():
            add_to(present, key, figures)
        return present

    def _archive(self, past: Series, limit: LabelLimit, dead: list[str]) -> None:
        # The archive names the ledgers that it holds, so that a kill before they are deleted counts none twice.
        content = {"pairs": [*limit.pairs], "blockers": [*limit.blockers], "absorbed": dead, "series": [*past.items()]}
        path = os.path.join(self._path, _ARCHIVE)
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(json.dumps(content))
        os.replace(f"{path}.new", path)
        for name in dead:
            os.unlink(os.path.join(self._path, name))

    def leave(self) -> None:
        for descriptor in self._held:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was just forked may still have a copy
        with contextlib.suppress(OSError):
            if not self._is_worker and _try_lock(self._directory, fcntl.LOCK_EX):
                self._empty()
        self.forget()

    def forget(self) -> None:
        while self._held:
            descriptor, ours = self._held.popitem()
            if identity(descriptor) == ours:
                os.close(descriptor)
