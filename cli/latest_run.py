"""Where `gputrace run` records by default, and how `gputrace report` finds the latest run."""

import contextlib
import os
import stat
import tempfile
import time
from pathlib import Path

from gputrace.errors import InputError

_LOCAL = Path(".gputrace")
_POINTER = ".latest"


def new_run_directory() -> Path:
    """A new, empty directory under `.gputrace`, or a private temporary one where that cannot be written."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    try:
        directory = _local_home() / name
        directory.mkdir()
    except OSError:
        return Path(tempfile.mkdtemp(prefix=f"gputrace-{name}-"))
    return directory


def remember_run(directory: str | os.PathLike[str]) -> None:
    """Make this the latest run, as seen from the current directory."""
    target = Path(directory).absolute()
    for home in (_local_home, _private_home):
        with contextlib.suppress(OSError):
            pointer = home() / _POINTER
            # A relative path still holds after the project is moved, or is mounted elsewhere.
            shown = target.relative_to(Path.cwd()) if target.is_relative_to(Path.cwd()) else target
            draft = pointer.with_name(f"{_POINTER}-{os.getpid()}")
            draft.write_bytes(os.fsencode(shown))
            draft.replace(pointer)
            return


def latest_run() -> Path:
    pointers = [_LOCAL / _POINTER]
    with contextlib.suppress(OSError):
        pointers.append(_private_home(create=False) / _POINTER)
    if pointers := [pointer for pointer in pointers if pointer.is_file()]:
        directory = Path(os.fsdecode(max(pointers, key=lambda pointer: pointer.stat().st_mtime_ns).read_bytes()))
        if not directory.exists():
            raise InputError(f"The latest run, {directory}, is no longer there. Give the path of a recording.")
        return directory
    if runs := sorted(path for path in _LOCAL.glob("[0-9]*") if path.is_dir()):
        return runs[-1]
    raise InputError("Nothing has been run from this directory. Give a path, or start with: gputrace run -- COMMAND")


def _local_home() -> Path:
    _LOCAL.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError), (_LOCAL / ".gitignore").open("x") as ignore:
        ignore.write("*\n")
    return _LOCAL


def _private_home(*, create: bool = True) -> Path:
    """A private temporary directory that replaces `.gputrace` when the current directory is read-only."""
    parent = Path(tempfile.gettempdir(), f"gputrace-{os.getuid()}")
    if create:
        parent.mkdir(mode=0o700, exist_ok=True)
    status = parent.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(parent)
    here = os.stat(".")
    home = parent / f"{here.st_dev}-{here.st_ino}"
    if create:
        home.mkdir(exist_ok=True)
    return home
