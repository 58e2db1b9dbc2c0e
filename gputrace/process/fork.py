"""The one hook on `fork`. It makes a fork beside our threads as safe, and as quiet, as one without them."""

import contextlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

from gputrace.process import logs, thread_ids, threads

_IGNORE_THREADS = ("ignore", re.compile(r"This process \(pid=\d+\) is multi-threaded"), DeprecationWarning, None, 0)

_masks: dict[int, set[Any]] = {}
_resets: list[Callable[[], object]] = [threads.forget_threads, logs.forget_unsaid]
_restart: list[Callable[[], object]] = []


def reset_in_child(reset: Callable[[], object]) -> None:
    """Have `reset` called in every forked child, to forget what is the parent's."""
    _resets.append(reset)


def restart_in_child(restart: Callable[[], object]) -> None:
    """Have `restart` called in every forked child, after all the resets."""
    _restart.append(restart)


def _after_in_child() -> None:
    try:
        for step in (*_resets, *_restart):
            logs.guarded(step)
    finally:
        _restore_signals()


def _before() -> None:
    if not _restart:  # tracing has never been on
        return
    # Until the child has a wake-up pipe of its own, a SIGTERM for it would be taken for the parent's.
    _masks[thread_ids.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if sys.version_info >= (3, 12):
        _filter_thread_warning()


def _restore_signals() -> None:
    if (mask := _masks.pop(thread_ids.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _filter_thread_warning() -> None:
    """Silence Python's warning about a fork beside other threads, unless some of them are the program's own."""
    try:
        count = len(os.listdir("/proc/self/task"))
    except OSError:
        count = len(sys._current_frames())
    filters: Any = warnings.filters
    with contextlib.suppress(ValueError):
        filters.remove(_IGNORE_THREADS)
    if count - threads.thread_count() <= 1:
        filters.insert(0, _IGNORE_THREADS)


os.register_at_fork(before=_before, after_in_parent=_restore_signals, after_in_child=_after_in_child)
