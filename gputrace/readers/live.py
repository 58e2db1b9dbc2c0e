"""Find this user's traced processes, and ask them for their state. `process.live_file` is the other side."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from gputrace.schema.live import FILE_NAME, ProcessState

_LINK = re.compile(rf"/memfd:{FILE_NAME}(\d+) \(deleted\)")
_POLL_S = 0.02
_MOST_BYTES = 32 << 20
_decode = msgspec.json.Decoder(ProcessState).decode


class TracedProcess(NamedTuple):
    pid: int
    parent: int
    name: str  # of its script or module
    file: Path
    has_worked: bool  # false for a forked child that has traced nothing, which has no thread to answer with
    is_stopped: bool


def traced_processes() -> list[TracedProcess]:
    found: list[TracedProcess] = []
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if directory.name != str(os.getpid()) and os.geteuid() in (0, (directory / "fd").stat().st_uid):
                found += sorted(_in(directory), key=lambda process: not process.has_worked)[:1]
    return sorted(found)


def _in(directory: Path) -> Iterator[TracedProcess]:
    for entry in list(os.scandir(directory / "fd")):
        with contextlib.suppress(FileNotFoundError):
            if match := _LINK.fullmatch(os.readlink(entry.path)):
                text = (directory / "status").read_text(errors="replace")
                status = dict(re.findall(r"^(\w+):.*?(\S+)$", text, re.MULTILINE))
                has_worked = match[1] == status.get("NSpid", directory.name)  # the pid inside its container
                is_stopped = status["State"].endswith("stopped)")
                pids = int(directory.name), int(status["PPid"])
                yield TracedProcess(*pids, _name(directory), Path(entry.path), has_worked, is_stopped)


def _name(directory: Path) -> str:
    words = (directory / "cmdline").read_bytes().decode(errors="replace").split("\0")
    is_python = os.path.basename(words[0]).startswith("python") and "-c" not in words
    return os.path.basename(next((word for word in words[is_python:] if not word.startswith("-")), words[0]))


def with_descendants(processes: Iterable[TracedProcess], pid: int) -> list[TracedProcess]:
    """Those that are this process or were started by it, as a server's workers are."""

    def is_below(child: int) -> bool:
        while child not in (pid, 0):
            try:
                child = int(Path(f"/proc/{child}/stat").read_bytes().rpartition(b")")[2].split()[1])
            except OSError:
                return False
        return child == pid

    return [process for process in processes if is_below(process.pid)]


def ask(processes: Iterable[TracedProcess], timeout_s: float) -> dict[TracedProcess, ProcessState | None]:
    """Return the state of each process that still lives, or None where it gives none in time."""
    states: dict[TracedProcess, ProcessState | None] = {}
    with contextlib.ExitStack() as stack:
        waiting: dict[TracedProcess, int] = {}
        for process in processes:
            states[process] = None
            with contextlib.suppress(OSError):
                if process.has_worked and not process.is_stopped:
                    waiting[process] = _open(process.file, stack)
                    os.ftruncate(waiting[process], 0)
        deadline = time.monotonic() + timeout_s
        while waiting and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            for process, descriptor in list(waiting.items()):
                with contextlib.suppress(ValueError, RecursionError):  # it is empty, or half written
                    size = min(os.fstat(descriptor).st_size, _MOST_BYTES)
                    states[process] = _decode(os.pread(descriptor, size, 0))
                if states[process] is not None or not process.file.exists():
                    del waiting[process]
    return {process: state for process, state in states.items() if state is not None or process.file.exists()}


def _open(file: Path, stack: contextlib.ExitStack) -> int:
    """Open it only if it is still ours: the program may have closed it, and given its number to a file of its own."""
    stack.callback(os.close, handle := os.open(file, os.O_PATH))
    if not _LINK.fullmatch(os.readlink(pinned := f"/proc/self/fd/{handle}")):
        raise FileNotFoundError(file)
    stack.callback(os.close, descriptor := os.open(pinned, os.O_RDWR))
    return descriptor
