"""Triton stamps with its host's monotonic clock. Find the offset that moves a run to wall time."""

import re
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime

from gputrace.readers.context import Context
from gputrace.readers.files import File
from gputrace.readers.scanner import Scanner
from gputrace.readers.triton.trace_file import TraceFile

_STAMP = re.compile(r'"ns"\s*:\s*"?(\d{1,18})"?\s*[,}]', re.ASCII)


def offset_by_file_times(files: Iterable[File]) -> int:
    """A file is written after its last stamp, so the smallest difference is the nearest to the truth."""
    offsets = [file.modified_ns - latest for file in files if (latest := latest_stamp(file)) is not None]
    return max(0, min(offsets, default=0))


def latest_stamp(file: File) -> int | None:
    """Requests are written as they end, so it is among the last ones."""
    try:
        last = deque((piece for piece in file.text() if '"ns"' in piece), maxlen=2)
    except FileNotFoundError:
        return None
    return max(map(int, _STAMP.findall("".join(last))), default=None)


def given_offset(files: Iterable[File], context: Context) -> int | None:
    """The offset that the user's options give, if they give one."""
    options = context.options
    if options.triton_start_ns is None:
        return options.triton_boot_ns
    firsts = [first for file in files if (first := _first_arrival(file)) is not None]
    return options.triton_start_ns - min(firsts, default=0)


def _first_arrival(file: File) -> int | None:
    arrivals = []
    for family in TraceFile(Scanner(file.text()), Context()).families():
        arrivals += [time_ns for entry in family if (time_ns := entry.request.enqueued_ns) is not None]
        if len(arrivals) > 2000:
            break
    return min(arrivals, default=None)


def anchor(files: list[File], context: Context) -> int:
    """The offset for the files of one run. It says which was used."""
    if (offset_ns := given_offset(files, context)) is not None:
        context.note(f"Triton's clock was anchored as given: its zero is {show(offset_ns)}.")
        return offset_ns
    context.note(
        "Triton records no wall clock, so its last request is assumed to have ended when its file was last modified. "
        "Durations are exact. After a copy, give --triton-start or --triton-boot."
    )
    return offset_by_file_times(files)


def show(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns // 10**9, UTC):%Y-%m-%dT%H:%M:%SZ}"
