"""The table of the formats that gputrace reads, and how a file's format is told from its content."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gputrace.readers.context import ReadContext
from gputrace.readers.files import File, NotARecording
from gputrace.readers.follow_state import FollowState, FormatFollower
from gputrace.readers.kineto import records as kineto
from gputrace.readers.nsight import records as nsight
from gputrace.readers.other_formats import lookalike, other_format
from gputrace.readers.span_columns import Chunk
from gputrace.readers.spans import follower, lines
from gputrace.readers.triton import run

_HEAD = 1 << 20
_DEEP = re.compile(r"\A(?:[^\[\]{}]*+[\[{]){200}")
_OTHER_PACKINGS = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}


class Format(NamedTuple):
    """One kind of recording."""

    title: str  # for messages
    detect: Callable[[str], re.Match[str] | None]  # finds its marker in a file's head; the earliest marker wins
    read: Callable[[list[File], ReadContext], Iterator[Chunk]]  # is given all of a recording's files of it
    follow: Callable[[FollowState, ReadContext], FormatFollower] | None = None  # for `export --follow`
    divisible: bool = False  # its files may be shared out among several processes


# They are read in this order. The keys are stored in the state files of `gputrace export`.
FORMATS = {
    "spans": Format("gputrace's OTLP/JSON or ndjson", lines.detect, lines.read, follower.SpanFollower, divisible=True),
    "triton": Format("a Triton trace", run.detect, run.read, run.TritonFollower),
    "kineto": Format("a PyTorch profiler trace", kineto.detect, kineto.read),
    "nsight": Format("an SQLite export of Nsight Systems", nsight.detect, nsight.read),
}


def detect(file: File) -> str:
    """The key of a file's format, from its first megabyte at most."""
    head = ""
    for piece in file.text():
        head = (head + piece).lstrip("\ufeff \t\r\n")
        if '"gputrace_timeline"' in head[:100]:
            raise NotARecording(file.path, "it is a timeline for Perfetto, which gputrace writes but does not read")
        if markers := [(marker.start(), key) for key, row in FORMATS.items() if (marker := row.detect(head))]:
            if cause := lookalike(head):
                raise NotARecording(file.path, cause, known=True)
            return min(markers)[1]
        if len(head) >= _HEAD:
            break
    if not head.strip("[] \t\r\n\0") and len(head) < 100:
        raise NotARecording(file.path, "it is empty", may_grow=True)
    if cause := other_format(file.path, head):
        raise NotARecording(file.path, cause, known=True)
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
    *titles, last = (row.title for row in FORMATS.values())
    return f"it is not a recording ({', '.join(titles)}, or {last})"
