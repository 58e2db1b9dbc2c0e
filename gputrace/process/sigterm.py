"""A replacement for SIGTERM's default action, which delivers what is finished and then dies by the signal.

The program must not notice. Where it asks, it is told that the default action is set, and its own handler simply
replaces ours until it asks for the default again. So `_signal.signal`, `getsignal` and `set_wakeup_fd` are wrapped.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import fcntl
import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from gputrace.process import threads
from gputrace.process.patching import patch

_set_handler, _get_handler, _set_wakeup_fd = _signal.signal, _signal.getsignal, _signal.set_wakeup_fd
_read, _close = threads.unpatched("os", "read"), threads.unpatched("os", "close")
# Python does not know of a handler that C code has set.
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_TERM, _DEFAULT = int(signal.SIGTERM), _signal.SIG_DFL
_HIGH_FD = 200  # a daemon that closes every descriptor is unlikely to get these numbers again for its own files


class SigtermFlusher:
    """The SIGTERM handler, and a thread that watches the wake-up pipe for when the main thread runs no bytecode."""

    def __init__(self, finish: Callable[[], bool]) -> None:
        self._finish = finish  # returns false if the calling thread was itself finishing when it was interrupted
        self._pipe: tuple[int, int] | None = None
        self.wanted = False
        self.received = False

    def install(self) -> bool:
        """Set the handler. Return false if this is not the main thread, which alone may do so."""
        try:
            self._swap_wakeup(-2, -2)
        except ValueError:
            return False
        if os.getpid() == 1:  # the kernel ignores the default action there, so there is nothing to replace
            return True
        self._patch(_signal, "signal", self._signal)
        self._patch(_signal, "getsignal", self._getsignal)
        self._patch(signal, "set_wakeup_fd", self._set_wakeup_fd)
        self.wanted = True
        if self._pipe is None:
            self._watch()
        if self._is_armed() or (_get_handler(_TERM) == _DEFAULT and not _native_handler(_TERM)):
            self._arm()
        return True

    def remove(self) -> None:
        self.wanted = False
        with contextlib.suppress(ValueError):  # off the main thread it stays, and acts as the default action does
            if self._is_armed():
                _set_handler(_TERM, _DEFAULT)
            self._swap_wakeup(self._wakeup_fd, -1)

    def after_fork(self) -> None:
        """Close a forked child's pipe: it leads to the parent's thread, which the child's signals must not wake."""
        if self._pipe is not None:
            self._swap_wakeup(self._wakeup_fd, -1)
            for descriptor in self._pipe:
                with contextlib.suppress(OSError):
                    _close(descriptor)
            self._pipe = None
        self.received = False
        self.remove()

    @property
    def _wakeup_fd(self) -> int:
        return self._pipe[1] if self._pipe else -1

    def _patch(self, module: object, name: str, wrapper: Callable[..., Any]) -> None:
        # A handler that `remove` had to leave must stay hidden from the program.
        patch(module, name, lambda original: functools.partial(wrapper, original), keep_while=self._is_armed)

    def _is_armed(self) -> bool:
        return bool(_get_handler(_TERM) == self._handle)

    def _arm(self) -> None:
        _set_handler(_TERM, self._handle)
        self._swap_wakeup(-1, self._wakeup_fd)

    @staticmethod
    def _swap_wakeup(expected: int, new: int) -> None:
        """Replace the wake-up descriptor only if it is `expected`: an event loop's own must stay."""
        current = _set_wakeup_fd(-1)
        with contextlib.suppress(OSError, ValueError):  # its owner has closed it
            _set_wakeup_fd(new if current == expected else current, warn_on_full_buffer=False)

    def _watch(self) -> None:
        reader, writer = (_moved_high(descriptor) for descriptor in os.pipe())
        os.set_blocking(writer, False)

        def watch() -> None:
            with contextlib.suppress(OSError):
                while numbers := _read(reader, 64):
                    if _TERM in numbers and self._is_armed():
                        self._handle()

        self._pipe = (reader, writer)
        threads.spawn(watch)

    def _handle(self, *_: object) -> None:
        self.received = True
        if self._finish():
            self.die()

    @staticmethod
    def die() -> None:
        """End the process by SIGTERM. Python lets only the main thread restore the default action; C lets any."""
        ctypes.pythonapi.PyOS_setsig(ctypes.c_int(_TERM), ctypes.c_void_p(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_TERM])
        signal.raise_signal(_TERM)

    def _signal(self, original: Callable[..., Any], number: int, handler: Any, /) -> Any:
        if number != _TERM or not (self.wanted or self._is_armed()):
            return original(number, handler)
        previous = self._getsignal(_get_handler, _TERM)
        if handler == _DEFAULT and self.wanted:
            self._arm()
        else:
            original(_TERM, handler)
            self._swap_wakeup(self._wakeup_fd, -1)
        return previous

    def _getsignal(self, original: Callable[..., Any], number: int, /) -> Any:
        handler = original(number)
        return _DEFAULT if handler == self._handle else handler

    def _set_wakeup_fd(self, original: Callable[..., int], descriptor: int, /, **options: Any) -> int:
        if descriptor == -1 and self._is_armed():
            descriptor, options = self._wakeup_fd, {"warn_on_full_buffer": False}
        previous = original(descriptor, **options)
        return -1 if previous == self._wakeup_fd else previous


def _moved_high(descriptor: int) -> int:
    with contextlib.suppress(OSError):
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_FD)
        _close(descriptor)
        return moved
    return descriptor
