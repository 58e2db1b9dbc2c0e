"""Read the runs of a Triton server. A run is a trace file and the files that were rolled from it.

Triton stamps with its host's monotonic clock, so each run needs an offset to wall time. The options `triton_boot_ns`
(when that clock read 0) and `triton_start_ns` (when the first request was queued) give it, or else the files' times do.
"""

import functools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from gputrace.pipeline.resource import from_variables
from gputrace.readers.context import ReadContext
from gputrace.readers.files import File
from gputrace.readers.json_scanner import Scanner
from gputrace.readers.triton.records import TritonServer
from gputrace.readers.triton.trace_file import TraceFile
from gputrace.schema.record import Attributes, AttributeValue, Record

_MARKER = re.compile(
    r'"timestamps"\s*:\s*\[\s*\{\s*"n(?:ame|s)"|"id"\s*:\s*\d+\s*,\s*"model_name"|"activity"\s*:\s*"TENSOR_'
)
_ROLLED = re.compile(r"(\.[0-9]+)?(\.gz)?$")
_STAMP = re.compile(r'"ns"\s*:\s*"?(\d{1,18})"?\s*[,}]', re.ASCII)


BY_FILE_TIMES = (
    "Triton records no wall clock, so its last request is assumed to have ended when its file was last modified. "
    "Durations are exact. After a copy, give --triton-start or --triton-boot."
)


def detect(head: str) -> re.Match[str] | None:
    return _MARKER.search(head) if head.startswith(("{", "[")) else None


def read(files: list[File], context: ReadContext) -> Iterator[list[Record]]:
    runs: dict[str, list[File]] = {}
    for file in files:
        runs.setdefault(run_name(file.path), []).append(file)
    for name, rolled in runs.items():
        described = resource(context, instance=name if len(runs) > 1 else None)
        server = TritonServer(described, anchor(rolled, context), context)
        yield from context.read_each(rolled, functools.partial(_read_file, server=server, context=context))
        yield server.take(everything=True)


def run_name(path: Path) -> str:
    """The name of a file's run: `trace.json`, for `trace.json.12` as well."""
    return _ROLLED.sub("", str(path), count=1)


def is_rolled(path: Path) -> bool:
    return run_name(path) != str(path).removesuffix(".gz")


def resource(context: ReadContext, *, instance: str | None = None, host: str | None = None) -> Attributes:
    """The resource of a run. Its files name no service or host, so OpenTelemetry's variables may."""
    known = {"service.name": "triton", "service.instance.id": instance, "host.name": host}
    known |= from_variables()
    attributes: dict[str, AttributeValue] = {
        key: value.encode(errors="replace").decode() for key, value in known.items() if value
    }
    return context.resource(attributes)


def _read_file(text: Iterable[str], server: TritonServer, context: ReadContext) -> Iterator[list[Record]]:
    """Read one file. Batches may straddle files, so its last records stay in `server` until all are asked for."""
    for family in TraceFile(Scanner(text), context).families():
        for entry in family:
            server.add(entry.request)
        yield server.take()


def offset_by_file_time(file: File) -> int | None:
    """The offset that puts a file's latest stamp at its time of modification. That stamp is among its last ones."""
    try:
        last = deque((piece for piece in file.text() if '"ns"' in piece), maxlen=2)
    except FileNotFoundError:
        return None
    stamps = _STAMP.findall("".join(last))
    return max(0, file.modified_ns - max(map(int, stamps))) if stamps else None


def _given_offset(files: Iterable[File], context: ReadContext) -> int | None:
    start_ns: int | None = context.options.get("triton_start_ns")
    if start_ns is None:
        return context.options.get("triton_boot_ns")
    firsts = [first for file in files if (first := _first_arrival(file)) is not None]
    return start_ns - min(firsts, default=0)


def _first_arrival(file: File) -> int | None:
    arrivals = []
    for family in TraceFile(Scanner(file.text()), ReadContext()).families():
        arrivals += [time_ns for entry in family if (time_ns := entry.request.enqueued_ns) is not None]
        if len(arrivals) > 2000:
            break
    return min(arrivals, default=None)


def anchor(files: list[File], context: ReadContext) -> int:
    """The offset to wall time for the files of one run. A note says how it was found."""
    if (offset_ns := _given_offset(files, context)) is not None:
        context.note(f"Triton's clock was anchored as given: its zero is {_show(offset_ns)}.")
        return offset_ns
    context.note(BY_FILE_TIMES)
    # A file is written after its last stamp, so the smallest difference is the nearest to the truth.
    return min((offset for offset in map(offset_by_file_time, files) if offset is not None), default=0)


def _show(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns // 10**9, UTC):%Y-%m-%dT%H:%M:%SZ}"
