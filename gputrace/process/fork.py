"""Make a fork beside our threads as safe, and as quiet, as one without them."""

import contextlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

from gputrace.process import threads as background

_IGNORE_THREADS = ("ignore", re.compile(r"This process \(pid=\d+\) is multi-threaded"), DeprecationWarning, None, 0)

_masks: dict[int, set[Any]] = {}


def watch(in_child: Callable[[], object]) -> None:
    def after_in_child() -> None:
        background.forget_threads()
        try:
            in_child()
        finally:
            _restore_signals()

    os.register_at_fork(before=_before, after_in_parent=_restore_signals, after_in_child=after_in_child)


def _before() -> None:
    # Until the child has a wake-up pipe of its own, a SIGTERM for it would be taken for the parent's.
    _masks[background.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if sys.version_info >= (3, 12):
        _excuse_own_threads()


def _restore_signals() -> None:
    if (mask := _masks.pop(background.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _excuse_own_threads() -> None:
    """Python warns of a fork beside other threads. The program has earned that only if some are its own."""
    try:
        threads = len(os.listdir("/proc/self/task"))
    except OSError:
        threads = len(sys._current_frames())
    filters: Any = warnings.filters
    with contextlib.suppress(ValueError):
        filters.remove(_IGNORE_THREADS)
    if threads - background.thread_count() <= 1:
        filters.insert(0, _IGNORE_THREADS)
