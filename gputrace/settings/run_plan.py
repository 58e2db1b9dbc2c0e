"""What `gputrace run` asks of the processes under it, and the notes that they leave for it."""

import contextlib
import json
import os
import zlib
from typing import NamedTuple, Self

PLAN = "GPUTRACE_RUN_PLAN"
# The bootstrap reads these two as well, before it can import anything of ours.
NOTES = "GPUTRACE_RUN_NOTES"  # a directory for each enclosing `run`, joined as in PATH
METADATA = "GPUTRACE_RUN_METADATA"  # where the command's own package metadata is

BOOTSTRAP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "autotrace", "bootstrap")

STARTED, UNTRACED, OFF = "started", "untraced", "off"
DEVICE = "device-"  # begins the name of a note that asks the wrapper to read a GPU


class Plan(NamedTuple):
    """What `gputrace run` was told to trace."""

    targets: tuple[str, ...] = ()
    auto: bool = True
    cupy_kernels: bool = False

    @classmethod
    def from_environment(cls) -> Self:
        try:
            given = json.loads(os.environ[PLAN])
            return cls(tuple(map(str, given["targets"])), bool(given["auto"]), bool(given["cupy_kernels"]))
        except (KeyError, TypeError, ValueError):
            return cls()

    def to_json(self) -> str:
        return json.dumps(self._asdict())


def note_on(target: str, topic: str) -> str:
    """Return the name of a note about a target, which may itself be too long for a file's name."""
    return f"{topic}-{zlib.crc32(os.fsencode(target)):08x}"


def note_directories() -> list[str]:
    return [directory for directory in os.environ.get(NOTES, "").split(os.pathsep) if directory]


def leave_note(name: str, text: str = "") -> None:
    """Write a note for each enclosing `run`. A name has one file, however many processes leave that note."""
    for directory in note_directories():
        with contextlib.suppress(OSError), open(os.path.join(directory, name), "wb") as note:
            note.write(text.encode("utf-8", "backslashreplace"))


def read_note(directory: str, name: str) -> str | None:
    try:
        with open(os.path.join(directory, name), encoding="utf-8", errors="replace") as note:
            return note.read(2000)
    except OSError:
        return None
