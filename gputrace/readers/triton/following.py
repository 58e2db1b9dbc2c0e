"""Read what is new in the files of a Triton server that may still be running."""

import contextlib
import itertools
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from gputrace.readers.context import ReadContext
from gputrace.readers.follow_state import FileChange, FollowState, FollowStep
from gputrace.readers.json_scanner import Scanner
from gputrace.readers.triton import run
from gputrace.readers.triton.records import TritonServer
from gputrace.readers.triton.trace_file import Bookmark, TraceFile

_STEP_REQUESTS = 10_000
_PREVIEW_REQUESTS = 2_000

_SECOND = 10**9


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
            runs.setdefault(run.run_name(change.file.path), []).append(change)
        begun = {run.run_name(Path(name)) for name, known in self._state.files.items() if known.bookmark is not None}
        for name, files in runs.items():
            with contextlib.suppress(FileNotFoundError):  # the next look finds it under its new name, or finds it gone
                yield from _steps(name, files, self._state, self._context, named=len(begun | {*runs}) > 1)

    def is_finished(self, path: Path) -> bool:
        return run.is_rolled(path)


def _steps(
    name: str, changes: list[FileChange], state: FollowState, context: ReadContext, *, named: bool
) -> Iterator[FollowStep]:
    """Read one run in steps, several small files to a step. The next file is previewed, as a batch may go on in it."""
    _set_clocks(name, changes, state, context)
    # The newest file waits a moment for its successor.
    due = len(changes) - (not changes[-1].quiet and run.is_rolled(changes[-1].file.path))
    at, batches = 0, state.section("batches", dict[str, int])
    while at < due:
        clock_ns = changes[at].position.clock_ns or 0
        host = socket.gethostname() if abs(clock_ns - _this_hosts_offset()) < _SECOND else None
        resource = run.resource(context, instance=name if named else None, host=host)
        server, positions, room = TritonServer(resource, clock_ns, context, batches), [], _STEP_REQUESTS
        while at < due and room > 0 and (changes[at].position.clock_ns or 0) == clock_ns:
            positions.append(changes[at].position)
            count, more = _read(changes[at], server, context, room)
            room, at = 0 if more else room - count, at + (not more)
        if at < len(changes):
            _preview(changes[at], server)
        yield FollowStep(server.take(everything=True), positions)


def _read(change: FileChange, server: TritonServer, context: ReadContext, most: int) -> tuple[int, bool]:
    """Read one file into `server`, and return how many requests it gave and whether it has more."""
    file, position, quiet = change
    skipped, count, context.problem = context.skipped, 0, None
    trace = TraceFile(Scanner(file.text()), context, position.bookmark or Bookmark(), most=most, quiet=quiet)
    try:
        for entry in itertools.chain.from_iterable(trace.families()):
            server.add(entry.request)
            count += 1
    except FileNotFoundError:
        return 0, False
    if trace.closed and not count and position.bookmark is None and context.problem:
        context.note(f"Passed over a file of {run.run_name(file.path)}: {context.problem}.")
        position.flawed = True
    position.bookmark, position.size, position.modified_ns = trace.bookmark, file.size, file.modified_ns
    position.whole = trace.closed and not trace.has_more
    position.done = position.whole or (quiet and not trace.has_more)
    position.flawed |= context.skipped > skipped
    return count, trace.has_more


def _preview(change: FileChange, server: TritonServer) -> None:
    trace = TraceFile(
        Scanner(change.file.text()), ReadContext(), change.position.bookmark or Bookmark(), most=_PREVIEW_REQUESTS
    )
    try:
        for entry in itertools.chain.from_iterable(trace.families()):
            server.add(entry.request, preview=True)
    except FileNotFoundError:
        pass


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
            clocks_ns[key] = run.anchor([change.file for change in changes], context)
        for change in new:
            change.position.clock_ns = clocks_ns[key]
        return

    here = _this_hosts_offset()
    estimates = [run.offset_by_file_time(change.file) for change in new]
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
            context.note(run.BY_FILE_TIMES)
            kept = smallest
        change.position.clock_ns = clocks_ns[name] = kept or 0


def _this_hosts_offset() -> int:
    return time.time_ns() - time.monotonic_ns()
