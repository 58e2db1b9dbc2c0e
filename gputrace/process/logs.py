"""The lines that gputrace logs, its own faults among them. None may block the traced program or raise into it."""

import contextlib
import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from typing import TypeVar, TypeVarTuple

from gputrace.errors import printable
from gputrace.native.twins import bind
from gputrace.process import log_streams
from gputrace.process.thread_ids import get_ident, on_own_thread

_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")
_MOST_TOPICS = 1000
_LONGEST_LINE = 3000  # a pipe that has room takes 4 KiB without blocking

logger = logging.getLogger("gputrace")
_last_said: dict[Hashable, float] = {}
_unsaid: deque[tuple[logging.Logger, int, str]] = deque(maxlen=100)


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


def forget_unsaid() -> None:
    """Forget the lines that the parent has yet to log, in a forked child."""
    _unsaid.clear()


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
