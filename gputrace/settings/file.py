"""The service that notices edits to the settings file."""

import os
from collections.abc import Callable

from gputrace.process.service import Service

_EVERY_S = 0.1


class FileWatcher(Service):
    """A poller that calls `changed` once an edit has lasted two polls, since a file is empty while it is saved."""

    def __init__(self, path: str, changed: Callable[[], object]) -> None:
        super().__init__()
        self.path, self._changed = path, changed
        self._previous: object = None
        self._applied: object = None  # so the file is read once more, in case it changed before we first looked
        self.start()

    def tick(self) -> float:
        try:
            status = os.stat(self.path)
            current: object = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            current = "missing"
        previous, self._previous = self._previous, current
        if current == previous != self._applied:
            self._applied = current
            self._changed()
        return _EVERY_S
