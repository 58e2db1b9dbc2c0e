"""The base of `file:` and `ndjson:`: this process's series of files, in a shared directory kept under `max_disk`."""

import contextlib
import errno
import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from gputrace.errors import ConfigError
from gputrace.exporting import Deleted, Exporter, Item, Outcome
from gputrace.process import threads
from gputrace.process.descriptors import HeldFile, make_directories
from gputrace.settings.table import Settings

from .disk_cap import DiskCap, is_loss

_PIECE_BYTES = 100_000  # malloc maps fresh pages for anything much larger, which costs more than filling them
_WRITE_BYTES, _MOST_PIECES = 1_000_000, 500
_FILES_UNDER_CAP = 8  # only closed files can be deleted, so a small cap needs small files


class DirectoryExporter(Exporter[Item]):
    on_disk = True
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
        self._marks_size = 2 * len(self.mark(self._next_name(), "opened"))
        self._cap = DiskCap(self.directory, self._writer)
        try:
            threads.try_briefly(lambda: make_directories(self.directory))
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
        done, reason = 0, ""
        deleted: list[Deleted] = []
        try:
            for count, pieces in self._writes(items, limit):
                self._append(pieces)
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
        count, size, limit = 0, 0, limit - self._marks_size // 2
        for more, piece in self.lines(items, min(limit - self._marks_size // 2, _PIECE_BYTES)):
            full = (self.file.size if self.file else self._marks_size // 2) + size + len(piece) > limit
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

    def _append(self, pieces: list[bytes]) -> None:
        if self.file and self.file.append(pieces):
            return
        self.finish_file()
        make_directories(self.directory)
        name = self._next_name()
        self._files_made += 1
        self.file = HeldFile(os.path.join(self.directory, name + self.suffix))
        self.opened_at = time.monotonic()
        if not self.file.append([self.mark(name, "opened") if self.live else b"", *pieces]):
            raise OSError(errno.ENOENT, "the new file was removed at once")

    def _next_name(self) -> str:
        return f"gputrace-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{self._writer}-{self._files_made + 1:06}"

    def finish_file(self) -> None:
        if file := self.file:
            self.file = None
            with contextlib.suppress(OSError):
                if not file.size:
                    os.unlink(file.path)
                else:
                    self._mark_closed(file)
                    self.publish(file.path)
            file.close()

    def _mark_closed(self, file: HeldFile) -> None:
        mark = self.mark(os.path.basename(file.path).removesuffix(self.suffix), "closed")
        if not (mark and self.live) or file.append([mark]):
            return
        if file.is_open():  # it was moved
            os.write(file.number, mark)
        else:  # the program closed it
            with open(os.open(file.path, os.O_WRONLY | os.O_APPEND), "wb") as reopened:
                reopened.write(mark)

    def mark(self, name: str, state: str) -> bytes:
        """The line that says that a file was `opened` or `closed`, if the format has one."""
        return b""

    def publish(self, path: str) -> None:
        """Hand over a file to which nothing more will be written."""

    def retune(self, settings: Settings) -> None:
        self.settings = settings

    def check(self) -> Outcome:
        path = os.path.join(self.directory, f".gputrace-check-{self._writer}")
        try:
            with contextlib.closing(HeldFile(path)) as file:
                try:
                    file.append([bytes(4096)])
                finally:
                    os.unlink(path)
        except OSError as error:
            return Outcome(rejected=(0,), reason=error.strerror or type(error).__name__)
        return Outcome()

    def close(self) -> None:
        self.finish_file()
