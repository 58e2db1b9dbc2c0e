"""Find the files under the paths given, and read each as text, whatever its compression and encoding."""

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import stat
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gputrace.errors import InputError

_PIECE_BYTES = 1 << 18
_GZIP = b"\x1f\x8b"


class NotARecording(InputError):
    """A file holds none of the formats that we read."""

    def __init__(self, path: object, cause: str, *, may_grow: bool = False, known: bool = False) -> None:
        super().__init__(f"{path}: {cause}.")
        self.may_grow = may_grow  # its writer may only just have opened it
        self.known = known  # it is another tool's profile, and the message says what to do


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when found. Reading stops at `size`, so that two passes over a growing file agree."""

    path: Path
    size: int
    modified_ns: int
    inode: int

    @classmethod
    def at(cls, path: Path) -> "File":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino)

    def open(self) -> io.BufferedReader:
        try:
            return self.path.open("rb")
        except FileNotFoundError:  # a writer renames its file when it closes it
            for entry in list(os.scandir(self.path.parent)):
                if entry.inode() == self.inode and entry.name.startswith(self.path.stem):
                    return open(entry.path, "rb")
            raise

    def text(self, reached: Callable[[int], object] = lambda offset: None) -> Iterator[str]:
        """The text in pieces, small ones first. Invalid bytes become U+FFFD, and damaged gzip ends with a NUL."""
        with self.open() as file, io.BufferedReader(_Prefix(file, self.size)) as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
            try:
                encoding = _encoding(piece := stream.read(4))
                decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
                if encoding in ("utf-8-sig", "utf-16", "utf-32"):
                    yield "\ufeff"  # these codecs drop the byte-order mark, which a saved position counts
                while piece:
                    reached(file.tell())
                    yield decoder.decode(piece)
                    piece = stream.read1(_PIECE_BYTES)  # `read` would drop what it had inflated before an error
            except (EOFError, zlib.error, gzip.BadGzipFile):
                yield "\0"  # no format accepts this, so each counts the damage even if it fell between two records

    def utf8_from(self, offset: int) -> Iterator[bytes]:
        """The text as UTF-8, less its first `offset` bytes."""
        with self.open() as file:
            if not (head := file.read(4)).startswith(_GZIP) and _encoding(head).startswith("utf-8"):
                file.seek(offset)
                yield from iter(lambda: _Prefix(file, self.size).read(_PIECE_BYTES), b"")
                return
        for piece in map(str.encode, self.text()):
            yield piece[offset:].rstrip(b"\0")  # a gzip stream that is still being written is not damaged
            offset = max(0, offset - len(piece))


class _Prefix(io.RawIOBase):
    """An open file that ends at `size`."""

    def __init__(self, file: io.BufferedReader, size: int) -> None:
        self._file, self._size = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._size - self._file.tell())])


def _encoding(head: bytes) -> str:
    return json.detect_encoding(head.lstrip(b"\0") and head)  # a file that was truncated in use starts with zeros


def files_under(directory: Path, leave_out: Collection[Path] = ()) -> Iterator[File]:
    """The regular files, in natural order. Hidden names and links to directories are left alone."""
    for entry in sorted(os.scandir(directory), key=lambda entry: natural_order(entry.name)):
        path = Path(entry.path)
        if entry.name.startswith(".") or (leave_out and path.resolve() in leave_out):
            continue
        if entry.is_dir(follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # such as a volume's lost+found
                yield from files_under(path, leave_out)
            continue
        try:
            status = entry.stat()
        except OSError:  # a dangling link, or a file that has just been closed under its final name
            if path.suffix == ".part" and (closed := path.with_suffix("").with_suffix(".ndjson")).is_file():
                yield File.at(closed)
            continue
        if stat.S_ISREG(status.st_mode):
            yield File(path, status.st_size, status.st_mtime_ns, status.st_ino)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts `trace.2` before `trace.10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def in_natural_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: natural_order(str(file.path)))
