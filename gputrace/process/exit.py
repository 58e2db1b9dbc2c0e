"""Be told of every way in which a process ends or is replaced, short of a signal."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any


class _Last:
    """`atexit` lets go of its hooks' arguments after it has run them all, so this runs after even the earliest hook."""

    def __init__(self, finish: Callable[[], object]) -> None:
        self._finish = finish
        self.exiting = False  # `atexit._clear()` lets go of it too

    def __del__(self) -> None:
        if self.exiting:
            self._finish()


def watch_atexit(begin: Callable[[], object], finish: Callable[[], object]) -> None:
    """Call `begin` as an `atexit` hook, and `finish` after all of them."""

    def hook(last: _Last) -> None:
        last.exiting = True
        begin()

    atexit.register(hook, _Last(finish))


def watch_os(finish: Callable[[], object], resume: Callable[[], object]) -> None:
    """Call `finish` before `os._exit`, which is how forked children end, and `os.exec*`; `resume` if that fails."""
    real_exit = os._exit

    @functools.wraps(real_exit)
    def exit_after_finishing(status: int) -> Any:
        try:
            finish()
        finally:
            real_exit(status)

    def after_finishing(execute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(execute)
        def replace_process(path: Any, *args: Any, **kwargs: Any) -> Any:
            # `execvp` tries each directory of PATH in turn.
            if isinstance(path, str | bytes | os.PathLike) and not os.access(path, os.X_OK):
                return execute(path, *args, **kwargs)
            finish()
            try:
                return execute(path, *args, **kwargs)
            finally:
                resume()

        if execute in os.supports_fd:
            os.supports_fd.add(replace_process)
        return replace_process

    for wrapper in (exit_after_finishing, after_finishing(os.execv), after_finishing(os.execve)):
        wrapper.__module__ = "os"  # where pickle must find it
        setattr(os, wrapper.__name__, wrapper)
