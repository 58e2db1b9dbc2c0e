"""What the readers of one pass share: the user's options, and the account of what was assumed or skipped."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from gputrace.errors import InputError
from gputrace.readers.files import File
from gputrace.readers.limits import MemoryLimit
from gputrace.readers.span_columns import ColumnsWanted
from gputrace.readers.unclosed import FileMarks
from gputrace.schema.record import Attributes

ReadOptions: TypeAlias = Mapping[str, Any]  # what the user gives that a format does not record, by name
Read = TypeVar("Read")

_LARGEST_RESOURCE = 1 << 16  # characters: an export may repeat it in every record


class NewerFormat(InputError):
    """A later release wrote the file, in a format that this one would misread."""


@dataclass
class ReadContext:
    """The state of one pass over a recording."""

    options: ReadOptions = field(default_factory=dict)
    progress: Callable[[int], object] = lambda done: None  # is told how many bytes have been read in all
    resources: dict[object, Attributes] = field(default_factory=dict)
    done: int = 0  # the bytes in the files that have been read
    found: int = 0  # records, or parts of them: each reader adds those that it finds
    skipped: int = 0
    notes: list[str] = field(default_factory=list)
    problem: str | None = None  # why the file being read may give no records, to follow "NAME: "
    passed_over: list[str] = field(default_factory=list)  # a sentence for each file that gave no records
    needs_whole: bool = False  # the parts of one record may lie in different files
    memory: MemoryLimit | None = field(default_factory=MemoryLimit)
    events: int = 0  # what a reader has to keep until the end of its file, beside records
    characters: int = 0  # read so far
    file: File | None = None  # the one being read
    marks: FileMarks = field(default_factory=FileMarks)
    columns: ColumnsWanted | None = None  # with this, a reader may yield `SpanColumns` in place of records

    def text(self, file: File) -> Iterator[str]:
        """A file's text in pieces. Raises `InputError` if what is kept of it takes too much memory."""
        for piece in file.text(lambda offset: self.progress(self.done + offset)):
            self.check_memory(file)
            self.characters += len(piece)
            yield piece

    def check_memory(self, file: File) -> None:
        if self.memory:
            self.memory.check(file.path, self.found + self.events)

    def read_each(self, files: Iterable[File], read: Callable[[Iterator[str]], Iterable[Read]]) -> Iterator[Read]:
        """Pass each file's text to `read`, and account for the files that fail or give nothing."""
        for file in files:
            self.file, self.problem, found = file, None, self.found
            try:
                yield from read(self.text(file))
            except NewerFormat as error:
                raise NewerFormat(f"{file.path}: {error}") from None
            except FileNotFoundError:
                self.problem = "it was deleted before it could be read"
            except OSError as error:
                raise InputError(f"{file.path}: {error.strerror}.") from None
            self.done += file.size
            if self.found == found:
                self.passed_over.append(f"{file.path}: {self.problem or 'it holds no records'}.")

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def skip(self, problem: str = "", count: int = 1) -> None:
        self.skipped += count
        self.problem = problem or self.problem or "every record in it is torn or corrupt"

    def resource(self, attributes: Attributes) -> Attributes:
        """The shared object for a resource with these attributes."""
        if (known := self.resources.get(frozenset(attributes.items()))) is not None:
            return known
        kept, room = {}, _LARGEST_RESOURCE
        for key, value in attributes.items():
            if (size := len(key) + len(str(value))) <= room:
                kept[key], room = value, room - size
            else:
                self.note(f"The attributes of a resource beyond {_LARGEST_RESOURCE >> 10} KiB were left out.")
        return self.resources.setdefault(frozenset(kept.items()), kept)
