"""Run a command as a child, passing on its signals and exit status as if nothing stood between it and our parent."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, NoReturn

from gputrace.errors import InputError

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")
_FORWARDED = {signal.Signals[f"SIG{name}"] for name in _NAMES}
# SIGINT is not one of these: Ctrl-C is how a person ends a server in order to see its summary.
_STOPS = {signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM}
_HEARTBEAT = signal.SIGURG  # which does nothing to a process that does not wait for it
_HEARTBEAT_CPU_S = 0.01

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


class Ending(NamedTuple):
    """How the command ended."""

    status: int  # or minus the signal that ended it
    was_stopped: bool  # somebody asked it to stop, and may be waiting for the wrapper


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


def supervise(
    words: Sequence[str], environment: Mapping[str, str], umask: int, started: Callable[[], object]
) -> Ending:
    """Run the command to its end. Our signals stay blocked afterwards, so that none can replace its status."""
    received = set[int]()
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # if it were ignored, there would be no status to collect
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    detector = _GroupSignalDetector()
    try:
        child = _spawn(words, environment, umask, mask)
        detector.tell(child)
        started()
        _release_descriptors()
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            received.add(number := signal.sigwait(awaited))
            if number != signal.SIGCHLD and not (detector.also_got(number) and _is_in_our_group(child)):
                with contextlib.suppress(OSError):
                    os.kill(child, number)
    except BaseException:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise
    finally:
        detector.close()
    for number in signal.sigpending() & awaited:  # they were meant for the command
        received.add(signal.sigwait([number]))
    status = os.waitstatus_to_exitcode(ended[1])
    return Ending(status, bool(received & _heeded(_STOPS)) or -status in _FORWARDED - {signal.SIGINT})


def _heeded(numbers: set[signal.Signals]) -> set[signal.Signals]:
    """Those of the signals that our parent did not have us ignore, as `nohup` does."""
    return {number for number in numbers if signal.getsignal(number) != signal.SIG_IGN}


def _spawn(words: Sequence[str], environment: Mapping[str, str], umask: int, mask: set[int | signal.Signals]) -> int:
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    own_umask = os.umask(umask)
    try:
        return os.posix_spawnp(words[0], list(words), environment, setsigmask=mask, setsigdef=ignored_by_python)
    except ValueError:
        raise InputError("The command to run is empty.") from None
    except OSError as error:
        cause = "command not found" if isinstance(error, FileNotFoundError) else error.strerror
        if words[0].endswith(".py"):
            cause = f"{cause}. To run a script, write: gputrace run -- python {words[0]}"
        raise InputError(f"{words[0]}: {cause}") from None
    finally:
        os.umask(own_umask)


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


def call_in_child(
    function: Callable[[], object], longest_s: float, idle_s: float
) -> Literal["done", "failed", "late", "interrupted"]:
    """Call a function in a forked child. Give up on it at a signal, or when it has used no CPU for `idle_s`."""
    awaited = {*_heeded(_FORWARDED - {signal.SIGWINCH}), signal.SIGCHLD, signal.SIGALRM, _HEARTBEAT}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    parent, deadline = os.getpid(), time.monotonic() + longest_s
    if not (child := os.fork()):
        _call_with_heartbeat(function, parent)
    number = signal.SIGCHLD
    try:
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if number not in (signal.SIGCHLD, _HEARTBEAT) or (left_s := deadline - time.monotonic()) <= 0:
                os.kill(child, signal.SIGKILL)  # and no waiting for it, as a hung disk can keep it alive
                return "late" if number in (signal.SIGALRM, signal.SIGCHLD, _HEARTBEAT) else "interrupted"
            signal.setitimer(signal.ITIMER_REAL, min(left_s, idle_s))
            number = signal.Signals(signal.sigwait(awaited))
        return "failed" if ended[1] else "done"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.SIGALRM in signal.sigpending():
            signal.sigwait([signal.SIGALRM])


def show_progress() -> None:
    """In a function given to `call_in_child`, count as busy though no CPU was used."""
    signal.raise_signal(signal.SIGPROF)


def _call_with_heartbeat(function: Callable[[], object], parent: int) -> NoReturn:
    def beat(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(1)
        os.kill(parent, _HEARTBEAT)

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the command's
        signal.signal(signal.SIGPROF, beat)
        signal.setitimer(signal.ITIMER_PROF, _HEARTBEAT_CPU_S, _HEARTBEAT_CPU_S)
        function()
        os._exit(0)
    finally:
        os._exit(1)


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
