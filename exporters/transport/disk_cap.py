"""Keep a directory of recordings under `max_disk`, and count the tasks in each file that is deleted."""

import contextlib
import os
import re

from gputrace.exporting import Deleted
from gputrace.process.descriptors import is_held

_OUR_NAME = re.compile(r"gputrace-\d{8}T\d{6}Z-\d+-[0-9a-f]{8}-\d{6,}\.(jsonl|ndjson|part)")

# Inside a JSON string each quote is escaped, so that no text of the user's can match.
_SPAN_TASK = b'{"key":"gputrace.kind","value":{"stringValue":"task"}}'
_SPAN_LOSS = re.compile(rb'\{"key":"gputrace\.dropped","value":\{"intValue":"(\d+)"')
_DOCUMENT_TASK = b',"gputrace":{"kind":"task"'
_DOCUMENT_LOSS = re.compile(rb',"gputrace":\{"kind":"loss",.*?"dropped":(\d+),"total_ns"')
_READ_BYTES = 1 << 19


class DiskCap:
    """The enforcer of `max_disk` on gputrace's files, of any process. `own` is in the names of this process's."""

    def __init__(self, directory: str, own: str) -> None:
        self._directory = directory
        self._own = own
        self._measured: int | None = None
        self._written = 0

    def enforce(self, max_disk: int, written: int) -> list[Deleted]:
        """Delete closed files, oldest first, if the bytes just written have passed the cap."""
        self._written += written
        # Some is left free for the span that will record the loss, and for what other processes write meanwhile.
        allowed = max_disk - max_disk // 32
        if self._measured is not None and self._written <= min(max_disk // 32, allowed - self._measured):
            return []
        files = self._files()
        total, deleted = sum(size for _, _, size in files), []
        for _, name, size in sorted(files):
            if total <= allowed:
                break
            path = os.path.join(self._directory, name)
            if name.endswith(".part") or is_held(path):
                continue
            try:
                tasks, recorded_losses = _contents(path)
                os.unlink(path)
                deleted.append(Deleted(tasks, recorded_losses, own=self._own in name))
            except FileNotFoundError:
                pass  # a shipper took it, or another process deleted it and counts the loss
            except OSError:
                continue
            total -= size
        self._measured, self._written = total, 0
        return deleted

    def _files(self) -> list[tuple[int, str, int]]:
        files = []
        for name in our_files(self._directory):
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(self._directory, name))
                files.append((status.st_mtime_ns, name, status.st_size))
        return files


def our_files(directory: str) -> list[str]:
    try:
        return [name for name in os.listdir(directory) if _OUR_NAME.fullmatch(name)]
    except OSError:
        return []


def is_loss(line: bytes) -> bool:
    return any(pattern.search(line) for pattern in (_SPAN_LOSS, _DOCUMENT_LOSS))


def _contents(path: str) -> tuple[int, int]:
    """The tasks in a file, and the sum of its `loss` spans."""
    task, loss = (_SPAN_TASK, _SPAN_LOSS) if path.endswith(".jsonl") else (_DOCUMENT_TASK, _DOCUMENT_LOSS)
    tasks = lost = 0
    with open(path, "rb") as file:
        while block := file.read(_READ_BYTES) + file.readline():
            tasks += block.count(task)
            if b'dropped"' in block:
                lost += sum(map(int, loss.findall(block)))
    return tasks, lost
