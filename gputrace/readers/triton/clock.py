"""Triton stamps with its host's monotonic clock. Find the offset that moves a run to wall time."""

import re
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime

from gputrace.readers.context import Context
from gputrace.readers.files import File
from gputrace.readers.json_scanner import Scanner
from gputrace.readers.triton.trace_file import TraceFile

_STAMP = re.compile(r'"ns"\s*:\s*"?(\d{1,18})"?\s*[,}]', re.ASCII)


BY_FILE_TIMES = (
    "Triton records no wall clock, so its last request is assumed to have ended when its file was last modified. "
    "Durations are exact. After a copy, give --triton-start or --triton-boot."
)


def offset_by_file_time(file: File) -> int | None:
    """Requests are written as they end, so the latest stamp is among the last ones."""
    try:
        last = deque((piece for piece in file.text() if '"ns"' in piece), maxlen=2)
    except FileNotFoundError:
        return None
    stamps = _STAMP.findall("".join(last))
    return max(0, file.modified_ns - max(map(int, stamps))) if stamps else None


def _given_offset(files: Iterable[File], context: Context) -> int | None:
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
    if (offset_ns := _given_offset(files, context)) is not None:
        context.note(f"Triton's clock was anchored as given: its zero is {_show(offset_ns)}.")
        return offset_ns
    context.note(BY_FILE_TIMES)
    # A file is written after its last stamp, so the smallest difference is the nearest to the truth.
    return min((offset for offset in map(offset_by_file_time, files) if offset is not None), default=0)


def _show(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns // 10**9, UTC):%Y-%m-%dT%H:%M:%SZ}"
