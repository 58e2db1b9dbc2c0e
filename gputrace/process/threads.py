"""Threads of our own, and log lines, neither of which the program may trip over."""

import _thread
import contextlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from gputrace.escaping import printable


def unpatched(module: str, name: str) -> Any:
    """A function of the standard library as it was before gevent replaced it. Call it at import.

    Our threads are real ones: as greenlets they would run only when the program yields, and would stop it to wait.
    """
    if "gevent.monkey" in sys.modules:
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(sys.modules[module], name)


get_ident: Callable[[], int] = unpatched("_thread", "get_ident")
new_lock: Callable[[], _thread.LockType] = unpatched("_thread", "allocate_lock")
_start_thread, _sleep = unpatched("_thread", "start_new_thread"), unpatched("time", "sleep")

_MOST_TOPICS = 1000

logger = logging.getLogger("gputrace")
own_threads: set[int] = set()
_started: set[object] = set()  # also those that have yet to run their first line
_last_said: dict[Hashable, float] = {}


def spawn(work: Callable[[], object]) -> bool:
    """Run `work` on a daemon thread, and return whether one could be started.

    `threading` does not list the thread, as some programs join or count every thread that it lists.
    """

    def run() -> None:
        own_threads.add(get_ident())
        try:
            work()
        except Exception:
            report_fault()
        finally:
            own_threads.discard(get_ident())
            _started.discard(run)

    # It inherits a mask that blocks signals: one that the program blocks, to wait for it, would kill us all here.
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        _started.add(run)
        _start_thread(run, ())
    except RuntimeError:  # the interpreter is shutting down, or the process is out of threads
        _started.discard(run)
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True


def thread_count() -> int:
    return len(_started)


def forget_threads() -> None:
    """In a forked child, which has none of them."""
    own_threads.clear()
    _started.clear()


def on_own_thread() -> bool:
    return get_ident() in own_threads


def pause(seconds: float = 0) -> None:
    """Give the GIL back to the program, between two slices of background work."""
    _sleep(seconds)


def log(level: int, message: str, *, to: logging.Logger = logger, exc_info: bool = False) -> None:
    with contextlib.suppress(Exception):
        to.log(level, "gputrace: %s", printable(message), exc_info=exc_info)
        if on_own_thread():
            # `logging` asked for the current thread, which made `threading` list it.
            threading._active.pop(get_ident(), None)  # type: ignore[attr-defined]


def warn(topic: Hashable, message: str, *, every_s: float | None = None, exc_info: bool = False) -> None:
    """Log a warning once for each `topic`, or at most once in `every_s` seconds."""
    now, last = time.monotonic(), _last_said.get(topic)
    if last is None and len(_last_said) >= _MOST_TOPICS:
        return
    if last is None or (every_s is not None and now - last >= every_s):
        _last_said[topic] = now
        log(logging.WARNING, message, exc_info=exc_info)


def forget_warnings() -> None:
    """Let each warning be given again, when tracing starts afresh."""
    _last_said.clear()


def report_fault() -> None:
    """Log the exception being handled, which is a bug in gputrace, in place of raising it into the program."""
    warn("fault", "internal error; the program is unaffected", every_s=60, exc_info=True)
