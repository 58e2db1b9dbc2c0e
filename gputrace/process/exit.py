"""Hooks on every way in which a process ends or is replaced, except by a signal."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any

from gputrace.process.patching import patch


class _ExitFinalizer:
    """A finalizer that runs after every `atexit` hook, since `atexit` frees the hooks' arguments only then."""

    def __init__(self, finish: Callable[[], object]) -> None:
        self._finish = finish
        self.exiting = False  # `atexit._clear()` frees it too

    def __del__(self) -> None:
        if self.exiting:
            self._finish()


def watch_atexit(begin: Callable[[], object], finish: Callable[[], object]) -> None:
    """Call `begin` as an `atexit` hook, and `finish` after all of them."""

    def hook(finalizer: _ExitFinalizer) -> None:
        finalizer.exiting = True
        begin()

    atexit.register(hook, _ExitFinalizer(finish))


def watch_os(finish: Callable[[], object], resume: Callable[[], object]) -> None:
    """Call `finish` before `os._exit`, which is how forked children end, and `os.exec*`; `resume` if that fails."""

    def wrap_exit(real_exit: Callable[[int], Any]) -> Callable[..., Any]:
        def finish_and_exit(status: int) -> Any:
            try:
                finish()
            finally:
                real_exit(status)

        return _in_place_of(real_exit, finish_and_exit)

    def wrap_exec(execute: Callable[..., Any]) -> Callable[..., Any]:
        def finish_and_exec(path: Any, *args: Any, **kwargs: Any) -> Any:
            # `execvp` tries each directory of PATH in turn.
            if isinstance(path, str | bytes | os.PathLike) and not os.access(path, os.X_OK):
                return execute(path, *args, **kwargs)
            finish()
            try:
                return execute(path, *args, **kwargs)
            finally:
                resume()

        return _in_place_of(execute, finish_and_exec)

    patch(os, "_exit", wrap_exit)
    patch(os, "execv", wrap_exec)
    patch(os, "execve", wrap_exec)


def _in_place_of(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    functools.update_wrapper(wrapper, original).__module__ = "os"  # where pickle must find it
    if original in os.supports_fd:
        os.supports_fd.add(wrapper)
    return wrapper
