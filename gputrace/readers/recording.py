"""A recording: any number of files and directories, in any format that we read, as one stream of records."""

import copy
import itertools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import cast

from gputrace.errors import InputError
from gputrace.readers.context import ReadContext, ReadOptions
from gputrace.readers.duplicates import SeenSpans
from gputrace.readers.files import File, NotARecording, files_under, in_natural_order
from gputrace.readers.formats import FORMATS, detect
from gputrace.readers.limits import MemoryLimit
from gputrace.readers.span_columns import Chunk, ColumnsWanted, SpanColumns
from gputrace.readers.unclosed import FileMarks
from gputrace.schema.record import Attributes, Record

_CHUNK, _CHUNK_CHARACTERS = 1000, 8 << 20
_MOST_NAMED = 3


class NothingRecorded(InputError):
    """The paths can be read, but hold no record."""


class Recording:
    """A recording's records. Iterating gives each record once, and may be repeated.

    The files are found, and their sizes fixed, on construction. `progress` gets the bytes done and the bytes in all.
    `skipped` (torn or corrupt records) and `notes` (sentences on what was assumed) are whole after a full pass.
    `unclosed` is those of the notes that are about files which their writers have not closed. A caller that keeps the
    records turns `bounded` off, as they would count against the limit on memory.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        options: ReadOptions | None = None,
        progress: Callable[[int, int], None] | None = None,
        *,
        leave_out: Collection[Path] = (),
        bounded: bool = True,
    ) -> None:
        self.paths = [Path(path) for path in paths]
        self.skipped = 0
        self.notes: list[str] = []
        self.unclosed: list[str] = []
        self.needs_whole = False  # a pass met requests whose spans may lie in different files
        self._found_at_ns = time.time_ns()
        self._bounded = bounded
        self._marks = FileMarks()
        self._open_parts: list[File] = []  # an `ndjson:` file has no marks, but is renamed when it is closed
        self._options = options or {}
        self.progress = progress
        self._resources: dict[object, Attributes] = {}
        self._copies: tempfile.TemporaryDirectory[str] | None = None
        self._passed_over: list[str] = []
        self._files: dict[File, str] = {}  # the key of each one's format
        for path in self.paths:
            named = not path.is_dir()
            for file in [self._named_file(path)] if named else files_under(path, leave_out):
                self._add(file, named=named)
        if not (self._files or self._open_parts):
            raise self._nothing(self._passed_over)

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.chunks())

    @property
    def size(self) -> int:
        """The bytes in its files."""
        return sum(file.size for file in self._files)

    @property
    def written_at_ns(self) -> int | None:
        """When its files were found, if a full pass has shown that some process is still writing them."""
        return self._found_at_ns if self._marks.is_being_written() else None

    def parts(self, least_bytes: int) -> list["Recording"]:
        """Runs of whole files that other processes can read, or none if a format must be read in one piece.

        A span that is in two parts comes out of both.
        """
        if not all(FORMATS[key].divisible for key in self._files.values()):
            return []
        parts: list[Recording] = []
        size = least_bytes
        for file in in_natural_order(self._files):
            if size >= least_bytes:
                part, size = copy.copy(self), 0
                part.progress, part._copies, part._resources, part._files = None, None, {}, {}
                part._passed_over = [] if parts else self._passed_over
                parts.append(part)
            parts[-1]._files[file] = self._files[file]
            size += file.size
        return parts

    def gather(self, parts: Sequence["Recording"]) -> None:
        """Take `skipped` and the notes from parts that have been read. A file's two marks may lie in two of them."""
        marks = FileMarks()
        for part in parts:
            marks.opened |= part._marks.opened
            marks.closed |= part._marks.closed
        self.skipped, self._marks, self.unclosed = sum(part.skipped for part in parts), marks, marks.remarks()
        others = dict.fromkeys(note for part in parts for note in part.notes if note not in part.unclosed)
        self.notes = [*self.unclosed, *others]

    def chunks(self) -> Iterator[list[Record]]:
        """The records, in lists of about a thousand, or fewer if they are large."""
        return cast(Iterator[list[Record]], self.chunks_or_columns(None))

    def chunks_or_columns(self, wanted: ColumnsWanted | None) -> Iterator[Chunk]:
        """The same, but with columns for the stretches that can be read so, which is several times as fast."""
        total = self.size
        context = ReadContext(self._options, lambda done: self.progress and self.progress(done, total), self._resources)
        context.memory, context.columns = MemoryLimit() if self._bounded else None, wanted
        for file in self._open_parts:
            context.marks.add(file.path.stem, "opened", file)
        seen, chunk, count, began = SeenSpans(), list[Record](), 0, 0
        for records in self._read(context):
            count += len(records)
            if isinstance(records, SpanColumns):
                if chunk:
                    yield seen.new_among(chunk)
                yield seen.new_in(records)
                chunk, began = [], context.characters
                continue
            chunk += records
            if len(chunk) >= _CHUNK or (chunk and context.characters - began > _CHUNK_CHARACTERS):
                yield seen.new_among(chunk)
                chunk, began = [], context.characters
        if chunk:
            yield seen.new_among(chunk)
        self.skipped, self._marks, self.unclosed = context.skipped, context.marks, context.marks.remarks()
        self.notes, self.needs_whole = self.unclosed + context.notes, context.needs_whole
        if not (count or context.marks.opened or context.marks.closed):
            raise self._nothing(context.passed_over or self._passed_over)
        problems = self._passed_over + context.passed_over
        self.notes += [f"Passed over {problem}" for problem in problems[:_MOST_NAMED]]
        if len(problems) > _MOST_NAMED:
            self.notes.append(f"Passed over {len(problems) - _MOST_NAMED} more files that hold no records.")

    def _named_file(self, path: Path) -> File:
        try:
            if str(path) != "-" and (path.is_file() or not path.exists()):
                return File.at(path)
            # A pipe can be read only once, and we may need it twice.
            self._copies = self._copies or tempfile.TemporaryDirectory(prefix="gputrace-")
            spooled = Path(tempfile.mkdtemp(dir=self._copies.name), "input")
            if path.is_char_device() and str(path) != "-":
                raise InputError(f"{path}: it is a device, not a recording.")
            with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as pipe, spooled.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            return File.at(spooled)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.") from None

    def _add(self, file: File, *, named: bool) -> None:
        if file.path.match("gputrace-*.part"):
            self._open_parts.append(file)
            if not file.size:
                return
        try:
            self._files[file] = detect(file)
        except NotARecording as problem:
            if named and not problem.may_grow:
                raise
            self._passed_over.insert(0 if problem.known else len(self._passed_over), str(problem))
        except OSError as error:
            if named:
                raise InputError(f"{file.path}: {error.strerror}.") from None
            self._passed_over.append(f"{file.path}: {error.strerror}.")

    def _read(self, context: ReadContext) -> Iterator[Chunk]:
        for key, row in FORMATS.items():
            if files := in_natural_order(file for file, found in self._files.items() if found == key):
                yield from row.read(files, context)

    def _nothing(self, problems: list[str]) -> NothingRecorded:
        if len(self.paths) == 1 and problems and not self.paths[0].is_dir():
            return NothingRecorded(problems[0])
        where = str(self.paths[0]) if len(self.paths) == 1 else f"the {len(self.paths)} paths given"
        return NothingRecorded(" ".join([f"No recording was found in {where}.", *problems[:1]]))
