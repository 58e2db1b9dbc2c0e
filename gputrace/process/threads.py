"""The threads that gputrace starts, and how they wait and yield so as not to disturb the traced program."""

import _thread
import contextlib
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from gputrace.process.logs import guarded, warn
from gputrace.process.thread_ids import get_ident, own_threads, unpatched

new_lock: Callable[[], _thread.LockType] = unpatched("_thread", "allocate_lock")
_start_thread, _sleep = unpatched("_thread", "start_new_thread"), unpatched("time", "sleep")

_LONGEST_WAIT_S = 3600.0
_LATE_WAKE_UP_S, _STARVED_FOR_S = 0.05, 3.0
_NO_THREAD = "no thread can be started, so until one can, tasks are delivered only by flush() and at exit"

_started: set[object] = set()  # also those that have yet to run their first line
_late_wake_ups = deque([-math.inf] * 2, maxlen=2)  # one alone may be a collection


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
    """Forget our threads, in a forked child."""
    own_threads.clear()
    _started.clear()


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
