"""Notice edits to the settings file."""

import os
from collections.abc import Callable

from gputrace.process import threads
from gputrace.process.wakeup import Wakeup

_EVERY_S = 0.1


class FileWatcher:
    """Calls `changed`, on a thread of its own, once an edit has stood still: a file is empty while it is saved."""

    def __init__(self, path: str, changed: Callable[[], object]) -> None:
        self.path, self._changed = path, changed
        self._stop = Wakeup()
        self._applied: object = None  # so the file is read once more, in case it changed before we first looked
        threads.spawn(self._watch)

    def stop(self) -> None:
        self._stop.wake()

    def _signature(self) -> object:
        try:
            status = os.stat(self.path)
        except OSError:
            return "missing"
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _watch(self) -> None:
        previous = self._signature()
        while not self._stop.wait(_EVERY_S):
            current = self._signature()
            if current == previous != self._applied:
                self._applied = current
                self._changed()
            previous = current
