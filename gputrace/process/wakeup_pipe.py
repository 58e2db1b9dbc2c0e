"""How a thread learns of a signal without the extension: through a pipe that is Python's wake-up descriptor."""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
from collections.abc import Callable
from typing import Any

from gputrace.process import logs, thread_ids, threads
from gputrace.process.descriptors import Descriptor

_set_wakeup_fd = signal.set_wakeup_fd
_read, _close = thread_ids.unpatched("os", "read"), thread_ids.unpatched("os", "close")
_HIGHEST = 4096  # the kernel's table of descriptors grows to the largest number


class WakeupPipe:
    """Calls `on_signal` on a thread of its own with each signal's number, while `is_wanted()`.

    Python writes to the descriptor without asking whose it is. So its number is one that a daemon will not soon get
    again, and once the daemon has closed it, the thread sees the pipe end and has it replaced.
    """

    def __init__(self, on_signal: Callable[[int], object], is_wanted: Callable[[], bool]) -> None:
        self._on_signal, self._is_wanted = on_signal, is_wanted
        self._ends: list[Descriptor] = []
        self._number = -1
        self._pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._update_on_main_thread)

    def update(self) -> None:
        """Make the pipe the wake-up descriptor if it is wanted, or stop it being so. An event loop's own stays."""
        try:
            current = _set_wakeup_fd(-1)
        except ValueError:  # only the main thread may
            ctypes.pythonapi.Py_AddPendingCall(self._pending_call, None)
            return
        with contextlib.suppress(OSError, ValueError):  # its owner has closed it, or there are no descriptors left
            if current in (-1, self._number):
                current = self._writer() if self._is_wanted() else -1
            _set_wakeup_fd(current, warn_on_full_buffer=False)

    def set_wakeup_fd(self, original: Callable[..., int], descriptor: int, /, **options: Any) -> int:
        """What the program calls in place of `signal.set_wakeup_fd`, which must not show it the pipe."""
        previous, ours = original(descriptor, **options), self._number
        if descriptor == -1:
            self.update()
        return -1 if previous == ours else previous

    def close(self) -> None:
        """Close the pipe. A forked child must, as its signals would wake the parent's thread."""
        while self._ends:
            self._ends.pop().close()

    def _update_on_main_thread(self, _: object) -> int:
        logs.guarded(self.update)
        return 0

    def _writer(self) -> int:
        if not (self._ends and all(end.is_open() for end in self._ends)):
            self.close()
            reader, writer = self._ends = [Descriptor(_moved_high(number)) for number in os.pipe()]
            os.set_blocking(writer.number, False)
            self._number = writer.number
            threads.spawn(lambda: self._watch(reader))
        return self._number

    def _watch(self, reader: Descriptor) -> None:
        with contextlib.suppress(OSError):
            while reader.is_open() and (numbers := _read(reader.number, 64)):
                for number in numbers:
                    self._on_signal(number)
        self.update()


def _moved_high(descriptor: int) -> int:
    lowest = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _HIGHEST) - 2
    with contextlib.suppress(OSError):
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
        _close(descriptor)
        return moved
    return descriptor
