"""Tell a worker that replaces another from a new run of the program, when no traced process outlives the change."""

import os
import sys

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


def _status(pid: int) -> tuple[int, bool, str]:
    """A process's parent, whether it still runs its parent's program, and when it started."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[1]), bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), fields[19].decode()


def program_and_is_worker() -> tuple[str, bool]:
    """A name for this run of the program, the same in all its workers; and whether this process is such a worker."""
    pid = os.getpid()
    try:
        while True:
            parent, forked, started = _status(pid)
            if parent and (forked or _spawned(pid)):
                pid = parent
            else:
                return f"{pid}-{started}", pid != os.getpid()
    except (OSError, ValueError, IndexError):
        return str(os.getpid()), False


def _spawned(pid: int) -> bool:
    """Whether `multiprocessing` started the process as a new interpreter: a worker, or the server that forks them."""
    if pid == os.getpid():
        command = " ".join(sys.orig_argv)
    else:
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            command = file.read().replace("\0", " ")
    return " -c from multiprocessing." in command
