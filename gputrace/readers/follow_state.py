"""How far each followed file has been sent, kept in a state file across restarts."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import msgspec
from msgspec import Struct

from gputrace.errors import ConfigError, InputError
from gputrace.readers.files import File
from gputrace.schema.record import Record

STATE_VERSION = 1
QUIET_S = 2.0  # a file that has not changed for this long is not in the middle of a write

_HEAD = 4096
_LARGEST_STATE, _MOST_ITEMS = 48 << 20, 2_000_000  # enough for the positions of 100,000 files

Section = TypeVar("Section")


class Position(Struct, omit_defaults=True):
    """How far one file has been read. It is known by its first characters, as writers reuse names and rename files."""

    format: str  # a key of the table of formats
    head_length: int
    head_hash: str
    size: int = 0  # these two as they were when it was last read
    modified_ns: int = 0
    done: bool = False  # nothing more can be read unless it changes
    whole: bool = False  # it was read to a proper end
    flawed: bool = False  # something in it was skipped or rejected
    offset: int = 0  # for a format that resumes at a byte of UTF-8
    bookmark: Any = None  # for a format that needs more to resume
    clock_ns: int | None = None  # the offset from the file's clock to wall time

    def starts(self, head: str) -> bool:
        return fingerprint(head[: self.head_length]) == self.head_hash

    def is_up_to(self, file: File) -> bool:
        return (self.size, self.modified_ns) == (file.size, file.modified_ns)


class FollowState:
    """The content of a state file: each file's position, and the sections that formats keep for themselves."""

    def __init__(self, path: Path, saved: dict[str, Any]) -> None:
        self.saved = saved
        self._path = path
        self._typed: set[str] = set()
        self.files = saved["files"] = self.checked(saved["files"], dict[str, Position])

    def section(self, key: str, kind: type[Section]) -> Section:
        """The list or dict that is saved under `key`. It starts empty, and is changed in place."""
        if key not in self._typed:
            self.saved[key] = self.checked(self.saved.get(key, kind()), kind)
            self._typed.add(key)
        return cast(Section, self.saved[key])

    def checked(self, value: object, kind: type[Section]) -> Section:
        """A part of the saved JSON as the type that its format expects. Raises `InputError`."""
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise _not_a_state(self._path) from None


class FileChange(NamedTuple):
    """A file that may hold something new."""

    file: File
    position: Position
    quiet: bool  # it is not in the middle of a write


class FollowStep(NamedTuple):
    """Records to send, and the files that they came from."""

    records: list[Record]
    positions: list[Position]


class FormatFollower(Protocol):
    """What follows the files of one format."""

    def steps(self, changes: list[FileChange], last: bool) -> Iterator[FollowStep]:
        """Read what is new, and move each position on. The `last` time, nothing is held back."""

    def is_finished(self, path: Path) -> bool:
        """Whether the file's writer will add no more to it."""


def head_of(file: File) -> str:
    head = ""
    for piece in file.text():
        if len(head := head + piece) >= _HEAD:
            break
    # The end of a growing file may be half a character, or a bracket that the next fragment replaces.
    return head[:_HEAD].rstrip("\0\ufffd] \t\r\n")


def fingerprint(head: str) -> str:
    return hashlib.blake2b(head.encode(), digest_size=12).hexdigest()


@contextlib.contextmanager
def open_state(path: Path) -> Iterator[FollowState]:
    """Load the saved state, and lock it against other processes meanwhile."""
    if path.is_dir():
        raise ConfigError(f"{path} is a directory. --state names a file, as in --state {path / 'export.json'}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f"{path.name}.lock").open("w")
    except OSError as error:
        cure = "Name a file in a writable directory with --state."
        raise ConfigError(f"The position cannot be kept in {path}: {error.strerror}. {cure}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another gputrace export is using {path}, and would send the same records.") from None
        except OSError:
            pass  # a file system with no locks
        yield _load(path)


def _load(path: Path) -> FollowState:
    saved = b""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        saved = file.read(_LARGEST_STATE + 1)
    if len(saved) > _LARGEST_STATE or sum(map(saved.count, b",[{")) > _MOST_ITEMS:
        raise _not_a_state(path, "too large to be ")
    try:
        content: Any = msgspec.json.decode(saved) if saved else {"version": STATE_VERSION, "files": {}}
        if content["version"] <= STATE_VERSION:
            return FollowState(path, content)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _not_a_state(path) from None
    raise InputError(f"{path} was written by a later gputrace. Upgrade, or delete it to send everything again.")


def _not_a_state(path: Path, how: str = "not ") -> InputError:
    cure = "Name another with --state, or delete it to send everything again."
    return InputError(f"{path} is {how}the state of a gputrace export. {cure}")


def save_state(path: Path, state: FollowState) -> None:
    """Write the state atomically, so that a crash leaves the old one or the new one."""
    draft = path.with_name(f"{path.name}.new")
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(state.saved))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
