"""`ndjson:DIR`: one document a line, in files that a shipper may read and delete once they are named `*.ndjson`."""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Sequence

from gputrace.process.descriptors import is_held
from gputrace.schema.record import Record
from gputrace.settings.table import Settings

from .encoding.document import Documents
from .encoding.templates import runs
from .transport.directory import DirectoryExporter
from .transport.disk_cap import our_files

_RESCUE_EVERY_S = 30.0
_READ_BYTES = 1 << 16


class NdjsonExporter(DirectoryExporter[str]):
    scheme = "ndjson"
    suffix = ".part"

    def __init__(self, address: str, settings: Settings) -> None:
        super().__init__(address, settings)
        self._documents = Documents(phase_spans=bool(settings.phase_spans))
        self._rescue_at = 0.0

    def encode(self, records: Sequence[Record]) -> list[str]:
        self._documents.phase_spans = bool(self.settings.phase_spans)
        return self._documents.encode(records)

    def lines(self, items: Sequence[str], longest: int) -> Iterable[tuple[int, bytes]]:
        return ((len(run), "".join(run).encode()) for run in runs(items, longest))

    def publish(self, path: str) -> None:
        os.rename(path, path.removesuffix(self.suffix) + ".ndjson")

    def tend(self) -> float:
        now = time.monotonic()
        if now >= self._rescue_at:
            self._rescue_at = now + _RESCUE_EVERY_S
            self._rescue_orphans()
        if self.file and (left_s := self.opened_at + self.settings.max_file_age - now) > 0:
            return left_s
        self.finish_file()
        return math.inf

    def flush(self) -> None:
        self.finish_file()

    def _rescue_orphans(self) -> None:
        """Publish the whole lines of the files whose process was killed."""
        for name in our_files(self.directory):
            path = os.path.join(self.directory, name)
            # An empty file may be one that its process is about to lock, so it is looked at before its lock is.
            with contextlib.suppress(OSError):
                if name.endswith(self.suffix) and os.path.getsize(path) and not is_held(path):
                    os.truncate(path, _end_of_last_line(path))
                    self.publish(path)


def _end_of_last_line(path: str) -> int:
    with open(path, "rb") as file:
        for start in reversed(range(0, os.path.getsize(path), _READ_BYTES)):
            file.seek(start)
            if length := file.read(_READ_BYTES).rfind(b"\n") + 1:
                return start + length
    return 0
