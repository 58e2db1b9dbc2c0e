"""A replacement for SIGTERM's default action, which delivers what is finished and then dies by the signal.

The program must not notice. Where it asks, it is told that the default action is set, and its own handler simply
replaces ours until it asks for the default again. So `_signal.signal` and `getsignal` are wrapped.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from gputrace import native
from gputrace.process import threads
from gputrace.process.patching import patch
from gputrace.process.wakeup_pipe import WakeupPipe

_set_handler, _get_handler = _signal.signal, _signal.getsignal
# The handler as the kernel has it. Any thread may set this one, and Python does not know of one that C code has set.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
_TERM, _DEFAULT = int(signal.SIGTERM), _signal.SIG_DFL


class SigtermFlusher:
    """The SIGTERM handler, and a thread that runs it too, for when the main thread runs no bytecode."""

    def __init__(self, finish: Callable[[], bool]) -> None:
        self._finish = finish  # returns false if the calling thread was itself finishing when it was interrupted
        self._extension: Any = native.extension()
        self._pipe = None if self._extension else WakeupPipe(self._on_signal, lambda: self._is_active)
        self._python_action = 0
        self._is_watched = self._is_suspended = False
        self.wanted = False
        self.received = False

    def install(self) -> bool:
        """Set the handler. Return false if this is not the main thread, which alone may do so."""
        if os.getpid() == 1:  # the kernel ignores the default action there, so there is nothing to replace
            return True
        try:
            _set_handler(signal.SIGKILL, _DEFAULT)  # which always fails, but first checks the thread
        except ValueError:
            return False
        except OSError:
            pass
        self._patch(_signal, "signal", self._signal)
        self._patch(_signal, "getsignal", self._getsignal)
        if self._pipe:
            self._patch(signal, "set_wakeup_fd", self._pipe.set_wakeup_fd)
        self.wanted = True
        if self._is_armed() or (_get_handler(_TERM) == _DEFAULT and not _get_action(_TERM)):
            self._arm()
        return True

    def remove(self) -> None:
        self.wanted = False
        with contextlib.suppress(ValueError):  # off the main thread it stays, and acts as the default action does
            if self._is_armed():
                self._disarm(_set_handler, _DEFAULT)

    def after_fork(self) -> None:
        """Leave a forked child the true default action, and no thread, until `resume`."""
        self.received, self._is_watched, self._is_suspended = False, False, True
        self.remove()
        if self._pipe:
            self._pipe.close()

    def resume(self) -> None:
        """Act on SIGTERM from now on. Any thread may call this."""
        was_suspended, self._is_suspended = self._is_suspended, False
        if was_suspended and self._is_armed() and not _get_action(_TERM):
            self._activate()

    @staticmethod
    def die() -> None:
        """End the process by SIGTERM."""
        _set_action(_TERM, None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_TERM])
        signal.raise_signal(_TERM)

    @property
    def _is_active(self) -> bool:
        return self._is_armed() and not self._is_suspended

    def _is_armed(self) -> bool:
        return bool(_get_handler(_TERM) == self._handle)

    def _arm(self) -> None:
        _set_handler(_TERM, self._handle)
        self._python_action = _get_action(_TERM)
        if self._is_suspended:
            _set_action(_TERM, None)
        else:
            self._activate()

    def _activate(self) -> None:
        if self._pipe:
            _set_action(_TERM, self._python_action)
            self._pipe.update()
        else:
            _set_action(_TERM, self._extension.relay_signal_to(self._python_action))
            self._is_watched = self._is_watched or threads.spawn(self._watch)

    def _disarm(self, set_handler: Callable[..., Any], handler: Any) -> None:
        set_handler(_TERM, handler)
        if self._pipe:
            self._pipe.update()

    def _watch(self) -> None:
        while True:
            self._extension.wait_for_signal()
            self._on_signal(_TERM)

    def _on_signal(self, number: int) -> None:
        if number == _TERM and self._is_armed():
            self._handle()

    def _handle(self, *_: object) -> None:
        self.received = True
        if self._finish():
            self.die()

    def _patch(self, module: Any, name: str, wrapper: Callable[..., Any]) -> None:
        def make(original: Callable[..., Any]) -> Callable[..., Any]:
            replacement = functools.wraps(original)(lambda *args, **options: wrapper(original, *args, **options))
            replacement.__module__ = module.__name__
            return replacement

        patch(module, name, make, keep_while=self._is_armed)  # a handler that `remove` had to leave must stay hidden

    def _signal(self, original: Callable[..., Any], number: int, handler: Any, /) -> Any:
        if number != _TERM or not (self.wanted or self._is_armed()):
            return original(number, handler)
        previous = self._getsignal(_get_handler, _TERM)
        if handler == _DEFAULT and self.wanted:
            self._arm()
        else:
            self._disarm(original, handler)
        return previous

    def _getsignal(self, original: Callable[..., Any], number: int, /) -> Any:
        handler = original(number)
        return _DEFAULT if handler == self._handle else handler
