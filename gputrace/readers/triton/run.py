"""Read or follow the runs of a Triton server. A run is a trace file and the files that were rolled from it.

Triton stamps with its host's monotonic clock, so each run needs an offset to wall time. The options `triton_boot_ns`
(when that clock read 0) and `triton_start_ns` (when the first request was queued) give it, or else the files' times do.
"""

import contextlib
import functools
import itertools
import re
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from gputrace.pipeline.resource import from_variables
from gputrace.readers.context import ReadContext
from gputrace.readers.files import File
from gputrace.readers.follow_state import FileChange, FollowState, FollowStep
from gputrace.readers.triton.records import TritonServer
from gputrace.readers.triton.trace_file import Bookmark, TraceFile
from gputrace.schema.record import Attributes, AttributeValue, Record

_MARKER = re.compile(
    r'"timestamps"\s*:\s*\[\s*\{\s*"n(?:ame|s)"|"id"\s*:\s*\d+\s*,\s*"model_name"|"activity"\s*:\s*"TENSOR_'
)
_ROLLED = re.compile(r"(\.[0-9]+)?(\.gz)?$")
_STAMP = re.compile(r'"ns"\s*:\s*"?(\d{1,18}(?:\.\d{1,30})?(?:[eE]\+?\d{1,2})?)"?\s*[,}]', re.ASCII)
_STEP_REQUESTS = 10_000
_PREVIEW_REQUESTS = 2_000
_SECOND = 10**9
_BY_FILE_TIMES = (
    "Triton records no wall clock, so its last request is assumed to have ended when its file was last modified. "
    "Durations are exact. After a copy, give --triton-start or --triton-boot."
)


def detect(head: str) -> re.Match[str] | None:
    return _MARKER.search(head) if head.startswith(("{", "[")) else None


def read(files: list[File], context: ReadContext) -> Iterator[list[Record]]:
    runs: dict[str, list[File]] = {}
    for file in files:
        runs.setdefault(_run_name(file.path), []).append(file)
    for name, rolled in runs.items():
        described = _resource(context, instance=name if len(runs) > 1 else None)
        server = TritonServer(described, _anchor(rolled, context), context)
        yield from context.read_each(rolled, functools.partial(_read_file, server=server, context=context))
        yield server.take(everything=True)


def _run_name(path: Path) -> str:
    """The name of a file's run: `trace.json`, for `trace.json.12` as well."""
    return _ROLLED.sub("", str(path), count=1)


def _is_rolled(path: Path) -> bool:
    return _run_name(path) != str(path).removesuffix(".gz")


def _resource(context: ReadContext, *, instance: str | None = None, host: str | None = None) -> Attributes:
    """The resource of a run. Its files name no service or host, so OpenTelemetry's variables may."""
    known = {"service.name": "triton", "service.instance.id": instance, "host.name": host}
    known |= from_variables()
    attributes: dict[str, AttributeValue] = {
        key: value.encode(errors="replace").decode() for key, value in known.items() if value
    }
    return context.resource(attributes)


def _read_file(text: Iterable[str], server: TritonServer, context: ReadContext) -> Iterator[list[Record]]:
    """Read one file. Batches may straddle files, so its last records stay in `server` until all are asked for."""
    for family in TraceFile(text, context).families():
        for request in family:
            server.add(request)
        yield server.take()


def _offset_by_file_time(file: File) -> int | None:
    """The offset that puts a file's latest stamp at its time of modification. That stamp is among its last ones."""
    try:
        last = deque((piece for piece in file.text() if '"ns"' in piece), maxlen=2)
    except FileNotFoundError:
        return None
    stamps = _STAMP.findall("".join(last))
    return max(0, file.modified_ns - int(max(map(Decimal, stamps)))) if stamps else None


def _first_arrival(file: File) -> int | None:
    arrivals, context = [], ReadContext()
    for family in TraceFile(context.text(file), context).families():
        arrivals += [time_ns for request in family if (time_ns := request.enqueued_ns) is not None]
        if len(arrivals) > 2000:
            break
    return min(arrivals, default=None)


def _anchor(files: list[File], context: ReadContext) -> int:
    """The offset to wall time for the files of one run. A note says how it was found."""
    offset_ns: int | None = context.options.get("triton_boot_ns")
    if (start_ns := context.options.get("triton_start_ns")) is not None:
        offset_ns = start_ns - min((first for first in map(_first_arrival, files) if first is not None), default=0)
    if offset_ns is not None:
        zero = datetime.fromtimestamp(offset_ns // _SECOND, UTC)
        context.note(f"Triton's clock was anchored as given: its zero is {zero:%Y-%m-%dT%H:%M:%SZ}.")
        return offset_ns
    context.note(_BY_FILE_TIMES)
    # A file is written after its last stamp, so the smallest difference is the nearest to the truth.
    return min((offset for offset in map(_offset_by_file_time, files) if offset is not None), default=0)


class TritonFollower:
    """Follows Triton's trace files, a run at a time."""

    def __init__(self, state: FollowState, context: ReadContext) -> None:
        self._state = state
        self._context = context

    def steps(self, changes: list[FileChange], last: bool) -> Iterator[FollowStep]:
        runs: dict[str, list[FileChange]] = {}
        for change in changes:
            if change.position.bookmark is not None:
                change.position.bookmark = self._state.checked(change.position.bookmark, Bookmark)
            runs.setdefault(_run_name(change.file.path), []).append(change)
        begun = {_run_name(Path(name)) for name, known in self._state.files.items() if known.bookmark is not None}
        for name, files in runs.items():
            with contextlib.suppress(FileNotFoundError):  # the next look finds it under its new name, or finds it gone
                yield from _steps(name, files, self._state, self._context, named=len(begun | {*runs}) > 1)

    def is_finished(self, path: Path) -> bool:
        return _is_rolled(path)


def _steps(
    name: str, changes: list[FileChange], state: FollowState, context: ReadContext, *, named: bool
) -> Iterator[FollowStep]:
    """Read one run in steps, several small files to a step. The next file is previewed, as a batch may go on in it."""
    _set_clocks(name, changes, state, context)
    # The newest file waits a moment for its successor.
    due = len(changes) - (not changes[-1].quiet and _is_rolled(changes[-1].file.path))
    at, batches = 0, state.section("batches", dict[str, int])
    while at < due:
        clock_ns = changes[at].position.clock_ns or 0
        host = socket.gethostname() if abs(clock_ns - _this_hosts_offset()) < _SECOND else None
        described = _resource(context, instance=name if named else None, host=host)
        server, positions, room = TritonServer(described, clock_ns, context, batches), [], _STEP_REQUESTS
        while at < due and room > 0 and (changes[at].position.clock_ns or 0) == clock_ns:
            positions.append(changes[at].position)
            count, more = _read_change(changes[at], server, context, room)
            room, at = 0 if more else room - count, at + (not more)
        if at < len(changes):
            _preview(changes[at], server)
        yield FollowStep(server.take(everything=True), positions)


def _read_change(change: FileChange, server: TritonServer, context: ReadContext, most: int) -> tuple[int, bool]:
    """Read one file into `server`, and return how many requests it gave and whether it has more."""
    file, position, quiet = change
    skipped, count, context.problem = context.skipped, 0, None
    trace = TraceFile(context.text(file), context, position.bookmark or Bookmark(), most=most, quiet=quiet)
    try:
        for request in itertools.chain.from_iterable(trace.families()):
            server.add(request)
            count += 1
    except FileNotFoundError:
        return 0, False
    if trace.closed and not count and position.bookmark is None and context.problem:
        context.note(f"Passed over a file of {_run_name(file.path)}: {context.problem}.")
        position.flawed = True
    position.bookmark, position.size, position.modified_ns = trace.bookmark, file.size, file.modified_ns
    position.whole = trace.closed and not trace.has_more
    position.done = position.whole or (quiet and not trace.has_more)
    position.flawed |= context.skipped > skipped
    return count, trace.has_more


def _preview(change: FileChange, server: TritonServer) -> None:
    context = ReadContext()
    trace = TraceFile(
        context.text(change.file), context, change.position.bookmark or Bookmark(), most=_PREVIEW_REQUESTS
    )
    with contextlib.suppress(FileNotFoundError):
        for request in itertools.chain.from_iterable(trace.families()):
            server.add(request, preview=True)


def _set_clocks(name: str, changes: list[FileChange], state: FollowState, context: ReadContext) -> None:
    """Give each new file an offset: the run's own, unless the host has plainly booted again."""
    if not (new := [change for change in changes if change.position.clock_ns is None]):
        return
    clocks_ns = state.section("clocks_ns", dict[str, int])  # by run
    start_ns, boot_ns = context.options.get("triton_start_ns"), context.options.get("triton_boot_ns")
    if start_ns is not None or boot_ns is not None:
        # The first request's file may be gone by the next start.
        key = f"{name} {start_ns} {boot_ns}"
        if key not in clocks_ns:
            clocks_ns[key] = _anchor([change.file for change in changes], context)
        for change in new:
            change.position.clock_ns = clocks_ns[key]
        return

    here = _this_hosts_offset()
    estimates = [_offset_by_file_time(change.file) for change in new]
    smallest = min((estimate for estimate in estimates if estimate is not None), default=None)
    for change, estimate in zip(new, estimates, strict=True):
        if estimate is None:  # it has no stamps yet
            continue
        kept = clocks_ns.get(name)
        was_here = kept is not None and abs(kept - here) < _SECOND
        # A file is written after its last stamp: at once if it is rolled, and any time later at a shutdown.
        if estimate > here - _SECOND and (was_here or estimate < here + 60 * _SECOND):
            context.note("Triton's files match this host's monotonic clock, which is used to give them wall time.")
            kept = kept if was_here else here
        elif kept is None or not -60 * _SECOND < min(estimate, smallest or estimate) - kept < 3600 * _SECOND:
            context.note(_BY_FILE_TIMES)
            kept = smallest
        change.position.clock_ns = clocks_ns[name] = kept or 0


def _this_hosts_offset() -> int:
    return time.time_ns() - time.monotonic_ns()
