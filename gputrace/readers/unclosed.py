"""Which of a recording's files their writers have not closed, and how a report says so."""

import re
from dataclasses import dataclass, field

from gputrace.process.descriptors import is_held
from gputrace.readers.files import File

# A pid alone does not tell processes apart: a container gets the same one at each restart.
_WRITER = re.compile(r"gputrace-\w+-((\d+)-\w+)-\d+")


def writer_pid(file: File) -> int | None:
    """The pid in the name that a destination gave the file."""
    return int(match[2]) if (match := _WRITER.match(file.path.name)) else None


@dataclass
class FileMarks:
    """The marks at the start and the end of each written file, by the name that they give it."""

    opened: dict[str, File] = field(default_factory=dict)  # with the file that it was read from
    closed: set[str] = field(default_factory=set)

    def add(self, name: str, state: object, found_in: File) -> None:
        if state == "opened":
            self.opened.setdefault(name, found_in)
        elif state == "closed":
            self.closed.add(name)

    def is_being_written(self) -> bool:
        return any(_is_being_written(self.opened[name]) for name in self.opened.keys() - self.closed)

    def remarks(self) -> list[str]:
        """A sentence on the processes that left a file open, and one on those that are still writing."""
        gone, writing = set[str](), set[str]()
        for name in self.opened.keys() - self.closed:
            writer = match[1] if (match := _WRITER.match(name)) else name
            (writing if _is_being_written(self.opened[name]) else gone).add(writer)
        remarks = []
        if count := len(gone):
            whose = (
                "1 process was not closed, so its" if count == 1 else f"{count:,} processes was not closed, so their"
            )
            remarks.append(f"The recording of {whose} last tasks may be missing.")
        if count := len(writing):
            who = "1 process is" if count == 1 else f"{count:,} processes are"
            remarks.append(f"The recording is still being written: {who} still recording.")
        return remarks


def _is_being_written(file: File) -> bool:
    """Whether it was when it was found. Its writer may since have added the last mark, or renamed it."""
    try:
        return is_held(str(file.path)) or file.path.stat().st_size != file.size
    except OSError:
        return True
