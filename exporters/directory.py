"""What `file:` and `ndjson:` share: a series of files of this process's own, in a directory that others may change."""

import contextlib
import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from gputrace.errors import ConfigError
from gputrace.exporting import Exporter, Item, Outcome
from gputrace.held_file import HeldFile
from gputrace.settings import Settings

from .disk_cap import Deleted, DiskCap

_WRITE_BYTES = 900_000
_FILES_UNDER_CAP = 8  # only closed files can be deleted, so a small cap needs small files
_LOSS_ONLY = ('{"key":"gputrace.kind","value":{"stringValue":"loss"}}', ',"gputrace":{"kind":"loss"')


class DirectoryExporter(Exporter[Item]):
    rejection = "write_failed"
    scheme: str
    suffix: str  # of a file that is being written

    def __init__(self, address: str, settings: Settings) -> None:
        if not address:
            raise ConfigError(f"{self.scheme} needs a path, as in {self.scheme}:traces.")
        self.directory = os.path.abspath(address)
        self.name = f"{self.scheme}:{self.directory}"
        self.settings = settings
        self.file: HeldFile | None = None
        self.opened_at = 0.0
        self._writer = f"{os.getpid()}-{os.urandom(4).hex()}"
        self._files_made = 0
        self._cap = DiskCap(self.directory, self._writer)
        try:
            os.makedirs(self.directory, exist_ok=True)
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigError(f"{self.name} cannot be used: {cause}.") from None

    @abstractmethod
    def lines(self, items: Sequence[Item], longest: int) -> Iterable[tuple[int, str]]:
        """ASCII text in whole lines, each piece with how many items it holds, and within `longest` if it can be."""

    def send(self, items: Sequence[Item]) -> Outcome:
        limit = self.settings.max_file_size
        if self.settings.max_disk:
            limit = min(limit, self.settings.max_disk // _FILES_UNDER_CAP)
        if self.file and not self.file.in_place():
            self.finish_file()
        done = written = 0
        reason = ""
        try:
            for count, text in self._writes(items, limit):
                (self.file or self._start_file()).append(text.encode())
                done += count
                written += len(text)
        except OSError as error:
            reason = error.strerror or type(error).__name__
            self.finish_file()
        deleted = Deleted()
        # Deleting to make room for a loss span would call for another loss span, without end.
        if written and self.settings.max_disk and not (len(items) == 1 and any(m in text for m in _LOSS_ONLY)):
            deleted = self._cap.enforce(self.settings.max_disk, written)
        rejected = range(done, len(items))
        return Outcome(rejected=rejected, reason=reason, deleted=deleted.tasks, deleted_own=deleted.own_tasks)

    def _writes(self, items: Sequence[Item], limit: int) -> Iterable[tuple[int, str]]:
        """Gather lines into large writes, and between two of them finish a file that is full."""
        texts: list[str] = []
        count = size = 0
        for more, text in self.lines(items, limit):
            full = (self.file.size if self.file else 0) + size + len(text) > limit
            if texts and (full or size > _WRITE_BYTES):
                yield count, "".join(texts)
                texts, count, size = [], 0, 0
            if full:
                self.finish_file()
            texts.append(text)
            count += more
            size += len(text)
        if texts:
            yield count, "".join(texts)

    def _start_file(self) -> HeldFile:
        os.makedirs(self.directory, exist_ok=True)
        self._files_made += 1
        name = f"gputrace-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{self._writer}-{self._files_made:06}"
        self.file = HeldFile(os.path.join(self.directory, name + self.suffix))
        self.opened_at = time.monotonic()
        return self.file

    def finish_file(self) -> None:
        if file := self.file:
            self.file = None
            with contextlib.suppress(OSError):
                if file.size:
                    self.publish(file.path)
                else:
                    os.unlink(file.path)
            file.close()

    def publish(self, path: str) -> None:
        """Hand over a file to which nothing more will be written."""

    def retune(self, settings: Settings) -> None:
        self.settings = settings

    def check(self) -> Outcome:
        path = os.path.join(self.directory, f".gputrace-check-{self._writer}")
        try:
            with contextlib.closing(HeldFile(path)) as file:
                os.unlink(path)
                file.append(bytes(4096))
        except OSError as error:
            return Outcome(rejected=(0,), reason=error.strerror or type(error).__name__)
        return Outcome()

    def close(self) -> None:
        self.finish_file()
