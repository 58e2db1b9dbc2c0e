"""How far each followed file has been sent, kept in a state file across restarts."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, field

from gputrace.errors import ConfigError, InputError
from gputrace.readers.files import File, Format
from gputrace.readers.triton.otel import Piece
from gputrace.readers.triton.trace_file import Bookmark

STATE_VERSION = 1

_HEAD = 4096


class Position(Struct, omit_defaults=True):
    """A file is known by its first characters: Triton reuses names, and a finished file may be renamed."""

    format: Format
    head_length: int
    head_hash: str
    size: int = 0  # these two as they were when it was last read
    modified_ns: int = 0
    done: bool = False  # nothing more can be read unless it changes
    whole: bool = False  # it was read to a proper end
    flawed: bool = False  # something in it was skipped or rejected
    offset: int = 0  # in a file of spans: bytes of UTF-8
    bookmark: Bookmark | None = None  # in a Triton trace
    clock_ns: int | None = None

    def starts(self, head: str) -> bool:
        return fingerprint(head[: self.head_length]) == self.head_hash

    def is_up_to(self, file: File) -> bool:
        return (self.size, self.modified_ns) == (file.size, file.modified_ns)


class State(Struct):
    version: int
    files: dict[str, Position]
    clocks_ns: dict[str, int] = field(default_factory=dict)  # by Triton run
    batches: dict[str, int] = field(default_factory=dict)  # how many members of each recent Triton batch were sent
    triton_spans: list[Piece] = field(default_factory=list)


class _Versioned(Struct):
    version: int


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
def open_state(path: Path) -> Iterator[State]:
    """The saved state, which no other process may use meanwhile."""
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


def _load(path: Path) -> State:
    try:
        saved = path.read_bytes() if path.exists() else b""
        if not saved:
            return State(STATE_VERSION, {})
        if msgspec.json.decode(saved, type=_Versioned).version <= STATE_VERSION:
            return msgspec.json.decode(saved, type=State)
    except (ValueError, RecursionError):
        cure = "Name another with --state, or delete it to send everything again."
        raise InputError(f"{path} is not the state of a gputrace export. {cure}") from None
    raise InputError(f"{path} was written by a later gputrace. Upgrade, or delete it to send everything again.")


def save_state(path: Path, state: State) -> None:
    """A crash leaves the old state or the new one."""
    draft = path.with_name(f"{path.name}.new")
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(state))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
