"""What `file:` and `ndjson:` share: a series of files of this process's own, in a directory that others may change."""

import contextlib
import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from gputrace.errors import ConfigError
from gputrace.exporting import Deleted, Exporter, Item, Outcome
from gputrace.process.descriptors import HeldFile
from gputrace.settings.table import Settings

from .disk_cap import DiskCap, is_loss

_PIECE_BYTES = 100_000  # malloc maps fresh pages for anything much larger, which costs more than filling them
_WRITE_BYTES, _MOST_PIECES = 1_000_000, 500
_FILES_UNDER_CAP = 8  # only closed files can be deleted, so a small cap needs small files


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
    def lines(self, items: Sequence[Item], longest: int) -> Iterable[tuple[int, bytes]]:
        """Pieces of whole lines, each with how many items it holds, and within `longest` if it can be."""

    def send(self, items: Sequence[Item]) -> Outcome:
        limit, max_disk = self.settings.max_file_size, self.settings.max_disk
        if max_disk:
            limit = min(limit, max_disk // _FILES_UNDER_CAP)
        if self.file and not self.file.in_place():
            self.finish_file()
        done, reason = 0, ""
        deleted: list[Deleted] = []
        try:
            for count, pieces in self._writes(items, limit):
                (self.file or self._start_file()).append(pieces)
                done += count
                # Deleting to make room for a loss span could call for another loss span, without end.
                if max_disk and not (count == 1 and is_loss(pieces[0])):
                    deleted += self._cap.enforce(max_disk, sum(map(len, pieces)))
        except OSError as error:
            reason = error.strerror or type(error).__name__
            self.finish_file()
        return Outcome(rejected=range(done, len(items)), reason=reason, deleted=deleted)

    def _writes(self, items: Sequence[Item], limit: int) -> Iterable[tuple[int, list[bytes]]]:
        """Gather lines into large writes, and between two of them finish a file that is full."""
        pieces: list[bytes] = []
        count = size = 0
        for more, piece in self.lines(items, min(limit, _PIECE_BYTES)):
            full = (self.file.size if self.file else 0) + size + len(piece) > limit
            if pieces and (full or size > _WRITE_BYTES or len(pieces) == _MOST_PIECES):
                yield count, pieces
                pieces, count, size = [], 0, 0
            if full:
                self.finish_file()
            pieces.append(piece)
            count += more
            size += len(piece)
        if pieces:
            yield count, pieces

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
                file.append([bytes(4096)])
        except OSError as error:
            return Outcome(rejected=(0,), reason=error.strerror or type(error).__name__)
        return Outcome()

    def close(self) -> None:
        self.finish_file()
