"""Find the files under the paths given, and tell each one's format from its content."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

from gputrace.errors import InputError
from gputrace.readers import text

Format: TypeAlias = Literal["spans", "triton", "kineto"]

_HEAD = 1 << 20
_SPANS = r'"(?:resourceSpans|resource_spans|resourceMetrics|resourceLogs|gputrace)"\s*:\s*[\[{]'
_MARKERS = re.compile(
    rf"(?P<spans>{_SPANS})"
    r'|(?P<triton>"timestamps"\s*:\s*\[\s*\{\s*"n(?:ame|s)"|"id"\s*:\s*\d+\s*,\s*"model_name"|"activity"\s*:\s*"TENSOR_)'
    r'|(?P<kineto>"(?:deviceProperties|baseTimeNanoseconds)"\s*:'
    r'|"cat"\s*:\s*"(?:cpu_op|user_annotation|cuda_runtime|cuda_driver|kernel|gpu_mem\w+|Kernel|Runtime|Operator|Trace)")'
)
_AFTER_TORN_LINES = re.compile(rf'(?:.*\n){{1,5}}?\{{(?:"@timestamp".*?)?{_SPANS}')
_DEEP = re.compile(r"\A(?:[^\[\]{}]*+[\[{]){200}")
_OTHER_PACKINGS = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}


class NotARecording(InputError):
    """A file holds none of the formats that we read."""

    def __init__(self, path: object, cause: str, *, may_grow: bool = False) -> None:
        super().__init__(f"{path}: {cause}.")
        self.may_grow = may_grow  # its writer may only just have opened it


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

    def open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except FileNotFoundError:  # a writer renames its file when it closes it
            for entry in list(os.scandir(self.path.parent)):
                if entry.inode() == self.inode and entry.name.startswith(self.path.stem):
                    return open(entry.path, "rb")
            raise

    def text(self, advance: Callable[[int], object] | None = None) -> Iterator[str]:
        with self.open() as file:
            yield from text.decode(text.read_bytes(file, self.size, advance))

    def utf8_from(self, offset: int) -> Iterator[bytes]:
        """The text as UTF-8, less its first `offset` bytes."""
        with self.open() as file:
            if text.is_plain(file.read(4)):
                file.seek(offset)
                yield from text.read_bytes(file, self.size - offset)
                return
        for piece in map(str.encode, self.text()):
            yield piece[offset:].rstrip(b"\0")  # a gzip stream that is still being written is not damaged
            offset = max(0, offset - len(piece))


def files_under(directory: Path, leave_out: Collection[Path] = ()) -> Iterator[File]:
    """The regular files, with `trace.2` before `trace.10`. Hidden names and links to directories are left alone."""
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
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def in_natural_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: natural_order(str(file.path)))


def detect(file: File) -> Format:
    """The format of a file, from its first megabyte at most."""
    head = ""
    for piece in file.text():
        head = (head + piece).lstrip("\ufeff \t\r\n")
        if '"gputrace_timeline"' in head[:100]:
            raise NotARecording(file.path, "it is a timeline for Perfetto, which gputrace writes but does not read")
        if head.startswith(("{", "[")) and (marker := _MARKERS.search(head)):
            return "spans" if marker["spans"] else "triton" if marker["triton"] else "kineto"
        if len(head) >= _HEAD:
            break
    if _AFTER_TORN_LINES.match(head):
        return "spans"
    if not head.strip("[] \t\r\n\0") and len(head) < 100:
        raise NotARecording(file.path, "it is empty", may_grow=True)
    raise NotARecording(file.path, _what_else(file, head), may_grow=len(head) < 100 and head.startswith(("{", "[")))


def _what_else(file: File, head: str) -> str:
    with file.open() as raw:
        magic = raw.read(8)
    for start, packing in _OTHER_PACKINGS.items():
        if magic.startswith(start):
            return f"it is compressed with {packing}; unpack it, or use gzip"
    if head[257:262] == "ustar":
        return "it is a tar archive; unpack it"
    if _DEEP.search(head):
        return "its JSON is nested too deeply to be a recording"
    if head.startswith("{") and '"traceEvents"' in head:
        return "it is a timeline, but not one from the PyTorch profiler"
    return "it is not a recording (gputrace's OTLP/JSON or ndjson, a Triton trace, or a PyTorch profiler trace)"
