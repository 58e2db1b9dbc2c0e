"""The threads that gputrace starts and the lines that it logs. Neither may disturb the traced program."""

import _thread
import contextlib
import logging
import math
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, TypeVarTuple

from gputrace.errors import printable
from gputrace.native.twins import bind
from gputrace.process import log_streams


def unpatched(module: str, name: str) -> Any:
    """Return a function of the standard library as it was before gevent replaced it. Call this at import.

    Our threads are real ones: as greenlets they would run only when the program yields, and would stop it to wait.
    """
    if "gevent.monkey" in sys.modules:
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(sys.modules[module], name)


get_ident: Callable[[], int] = unpatched("_thread", "get_ident")
new_lock: Callable[[], _thread.LockType] = unpatched("_thread", "allocate_lock")
_start_thread, _sleep = unpatched("_thread", "start_new_thread"), unpatched("time", "sleep")

_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")
_MOST_TOPICS = 1000
_LONGEST_WAIT_S = 3600.0
_LATE_WAKE_UP_S, _STARVED_FOR_S = 0.05, 3.0
_LONGEST_LINE = 3000  # a pipe that has room takes 4 KiB without blocking
_NO_THREAD = "no thread can be started, so until one can, tasks are delivered only by flush() and at exit"

logger = logging.getLogger("gputrace")
own_threads: set[int] = set()
_started: set[object] = set()  # also those that have yet to run their first line
_last_said: dict[Hashable, float] = {}
_late_wake_ups = deque([-math.inf] * 2, maxlen=2)  # one alone may be a collection
_unsaid: deque[tuple[logging.Logger, int, str]] = deque(maxlen=100)


class Wakeup:
    """A signal from one thread to another. Unlike `threading.Event`, a signal handler may set it at any moment."""

    def __init__(self) -> None:
        self._unset = new_lock()
        self._unset.acquire()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is set already
            self._unset.release()

    def wait(self, seconds: float) -> bool:
        """Return whether `wake` was called, since the last wait or within the time."""
        return self._unset.acquire(True, min(max(seconds, 0), _LONGEST_WAIT_S))


@contextlib.contextmanager
def locked(lock: _thread.RLock, deadline: float) -> Iterator[bool]:
    """Hold the lock for the block if it can be had by the `time.monotonic()` deadline, and yield whether it could."""
    acquired = lock.acquire(timeout=min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT_S))
    try:
        yield acquired
    finally:
        if acquired:
            lock.release()


def spawn(work: Callable[[], object]) -> bool:
    """Run `work` on a daemon thread, and return whether one could be started.

    `threading` does not list the thread, as some programs join or count every thread that it lists.
    """

    def run() -> None:
        own_threads.add(get_ident())
        try:
            guarded(work)
        finally:
            own_threads.discard(get_ident())
            _started.discard(run)

    # The thread inherits a mask that blocks signals. Otherwise one that the program blocks in order to wait for it
    # would end the process here, and so might the SIGPIPE of a peer that hangs up.
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        _started.add(run)
        _start_thread(run, ())
    except RuntimeError as error:
        _started.discard(run)
        if "shutdown" not in str(error):  # the interpreter's, when there is nothing to be done about it
            warn("no thread", f"{_NO_THREAD}. Check the limits on processes and on memory")
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True


def try_briefly(work: Callable[[], object], seconds: float = 0.5) -> None:
    """Do file work that may hang, and raise its `OSError` if it fails in time. After that it goes on unwatched."""
    done, failures = Wakeup(), []

    def run() -> None:
        try:
            work()
        except OSError as error:
            failures.append(error)
        finally:
            done.wake()

    if not spawn(run):
        run()
    if done.wait(seconds) and failures:
        raise failures[0]


def spawn_listed(work: Callable[[], object], name: str) -> threading.Thread | None:
    """Start an ordinary daemon thread, which `threading` lists, for the program's own code. `None` if it cannot."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # as in `spawn`
        return None
    return thread


def thread_count() -> int:
    return len(_started)


def forget_threads() -> None:
    """Forget our threads, and the lines that they have yet to log, in a forked child."""
    own_threads.clear()
    _started.clear()
    _unsaid.clear()


def on_own_thread() -> bool:
    return get_ident() in own_threads


def pause(seconds: float = 0) -> None:
    """Give the GIL back to the program, between two slices of background work, unless getting it again is slow."""
    if seconds or not is_starved():
        began = time.monotonic()
        _sleep(seconds)
        note_wake_up(began + seconds)


def note_wake_up(due_at: float) -> None:
    """Record that one of our threads runs again, which was due to at that `time.monotonic()`."""
    if (now := time.monotonic()) - due_at > _LATE_WAKE_UP_S:
        _late_wake_ups.append(now)


def is_starved() -> bool:
    """Return whether our threads keep waking late, as beside many busy ones. Each turn must then do all that it can."""
    return time.monotonic() - _late_wake_ups[0] < _STARVED_FOR_S


def log(level: int, message: str, *, to: logging.Logger = logger, exc_info: bool = False) -> None:
    """Log a line now or, if its stream is full, once `log_unsaid` finds room."""
    with contextlib.suppress(Exception):
        stack = f"\n{traceback.format_exc()[-_LONGEST_LINE:].rstrip()}" if exc_info else ""
        if to.isEnabledFor(level):
            _unsaid.append((to, level, printable(message)[:_LONGEST_LINE] + stack))
        log_unsaid()


def log_unsaid() -> None:
    with contextlib.suppress(Exception):
        while _unsaid and log_streams.have_room(_unsaid[0][0]):
            to, level, message = _unsaid.popleft()
            if to.hasHandlers() or level >= logging.WARNING or to is logger:
                to.log(level, "gputrace: %s", message)
            else:  # a line that was asked for, which `logging` would not show until it is set up
                sys.stderr.write(f"gputrace: {message}\n")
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


def _report_raised(error: BaseException) -> None:
    """`report_fault`, for an exception that the extension has caught."""
    try:
        raise error
    except BaseException:
        report_fault()


def guarded(work: Callable[[*_Args], _Result], *args: *_Args) -> _Result | None:
    """Return the result of `work(*args)`; or, if it raises, report the fault and return `None`."""
    try:
        return work(*args)
    except Exception:
        report_fault()
        return None


bind(report_raised=_report_raised)
