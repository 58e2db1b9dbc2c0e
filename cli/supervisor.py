"""Run a command as a child, passing on its signals and exit status as if nothing stood between it and our parent."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from gputrace.errors import InputError

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")
_FORWARDED = {signal.Signals[f"SIG{name}"] for name in _NAMES}

# It inherits blocked signals, so they stay pending until it is asked. If we are killed, it kills the command too.
_DETECTOR = """
import os, _signal as signal, sys, time
child = int(sys.stdin.readline() or sys.exit())
for line in sys.stdin:
    number = int(line) or sys.exit()
    if number not in signal.sigpending():
        time.sleep(0.02)
    os.write(1, b"y" if number in signal.sigpending() and signal.sigwait([number]) else b"n")
os.kill(child, signal.SIGKILL)
"""


class _GroupSignalDetector:
    """A helper process in our process group. A signal that it got as well went to the group, and so to the command.

    Nothing in a signal tells Ctrl-C or `killpg` from a `kill` of this process alone, and only the last is passed on.
    """

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [os.path.realpath(sys.executable), "-I", "-S", "-c", _DETECTOR],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def tell(self, number: int) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"%d\n" % number)

    def also_got(self, number: int) -> bool:
        assert self._process.stdout is not None
        self.tell(number)
        return self._process.stdout.read(1) == b"y"

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def supervise(words: Sequence[str], environment: Mapping[str, str], started: Callable[[], object]) -> int:
    """Run the command, and return its exit status, or minus the signal that ended it."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # if it were ignored, there would be no status to collect
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    detector = _GroupSignalDetector()
    try:
        child = _spawn(words, environment, mask)
        detector.tell(child)
        started()
        _release_descriptors()
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            number = signal.sigwait(awaited)
            if number != signal.SIGCHLD and not (detector.also_got(number) and _is_in_our_group(child)):
                with contextlib.suppress(OSError):
                    os.kill(child, number)
        return os.waitstatus_to_exitcode(ended[1])
    finally:
        detector.close()
        for number in signal.sigpending() & awaited:  # they were meant for the command
            signal.sigwait([number])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _spawn(words: Sequence[str], environment: Mapping[str, str], mask: set[int | signal.Signals]) -> int:
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        return os.posix_spawnp(words[0], list(words), environment, setsigmask=mask, setsigdef=ignored_by_python)
    except ValueError:
        raise InputError("The command to run is empty.") from None
    except OSError as error:
        cause = "command not found" if isinstance(error, FileNotFoundError) else error.strerror
        if words[0].endswith(".py"):
            cause = f"{cause}. To run a script, write: gputrace run -- python {words[0]}"
        raise InputError(f"{words[0]}: {cause}") from None


def _is_in_our_group(child: int) -> bool:
    try:
        return os.getpgid(child) == os.getpgrp()
    except OSError:
        return False


def _release_descriptors() -> None:
    """Release the inherited descriptors but stderr, so that whoever waits for a pipe to close does not wait for us."""
    with contextlib.suppress(OSError), open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor)


def end_as(status: int) -> int:
    """Die by the signal that ended the command, if one did; otherwise return its status."""
    if status >= 0:
        return status
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the command's
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os.kill(os.getpid(), -status)
    return 128 - status  # as a container's first process, we outlive our own signal
