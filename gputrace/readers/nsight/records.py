"""Read SQLite exports of Nsight Systems, and give their processes ranks."""

import re
import sqlite3
from collections.abc import Iterator

import numpy as np

from gputrace.readers.context import ReadContext
from gputrace.readers.files import File
from gputrace.readers.nsight.database import Database, Unreadable, opened
from gputrace.readers.nsight.events import RANGES, Export
from gputrace.readers.profiles.events import WORK_WIDTH, Events, rows
from gputrace.readers.profiles.lost_times import drop_lost_times
from gputrace.readers.profiles.records import no_kernel_records, records, role, short_name
from gputrace.schema.kernels import COLLECTIVE
from gputrace.schema.record import Record

_MARKER = re.compile("SQLite format 3\0")
_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_.]?([0-9]{1,9})", re.IGNORECASE)


def detect(head: str) -> re.Match[str] | None:
    return _MARKER.match(head)


def read(files: list[File], context: ReadContext) -> Iterator[list[Record]]:
    # Ranks may have to be numbered across files. A copy of a file has the same key, and counts once.
    found: dict[object, Events] = {}

    def read_file(_: object) -> list[list[Record]]:
        assert context.file
        processes = _processes(context.file, context)
        context.found += len(processes)
        for events in processes:
            if len(processes) == 1 and events.rank is None and (match := _RANK_IN_NAME.search(context.file.path.name)):
                events.rank = int(match[1])
            if len(files) > 1 and not events.host:
                events.instance = str(context.file.path).encode(errors="replace").decode()
            found.setdefault((events.base_ns, events.pid, hash(events.work.tobytes())), events)
        context.progress(context.done + context.file.size)
        return []

    yield from context.read_each(files, read_file)
    _number_ranks(list(found.values()), context)
    for key in list(found):
        yield from records(found.pop(key), context)


def _processes(file: File, context: ReadContext) -> list[Events]:
    """The processes that have work, in the order of their devices. With none, `context.problem` says why."""
    try:
        with opened(file, context) as database:
            if problem := _other_database(database):
                context.problem = problem
                return []
            export = Export(database, context)
    except Unreadable as error:
        context.problem = str(error)
        return []
    except (sqlite3.Error, UnicodeDecodeError) as error:
        cause = (
            "one of its values is too large" if isinstance(error, sqlite3.DataError) else "it is damaged or cut short"
        )
        context.problem = f"this SQLite database cannot be read, as {cause}; export it again"
        return []
    for events in export.processes.values():
        drop_lost_times(events, context)
    if not (export.processes or context.problem):
        context.problem = (
            no_kernel_records("this Nsight Systems export", export.launch_count)
            if export.launch_count
            else "this Nsight Systems export has no kernels or copies. Record with nsys profile --trace=cuda,nvtx"
        )
    working = [events for events in export.processes.values() if events.work]
    return sorted(working, key=lambda events: (int(events.devices()[0]), events.pid or 0))


def _other_database(database: Database) -> str | None:
    names = [name for name in database.tables if isinstance(name, str)]
    if "StringTable" in names:
        return "it is a profile from nvprof, which gputrace does not read. Record with Nsight Systems"
    if any(name.startswith("rocpd_") for name in names):
        return "it is a database from rocprof, which gputrace does not read. On ROCm, record with PyTorch's profiler"
    if not any(name in ("StringIds", RANGES) or name.startswith("CUPTI_ACTIVITY_KIND_") for name in names):
        return "it is an SQLite database, but not an export of Nsight Systems"
    return None


def _number_ranks(processes: list[Events], context: ReadContext) -> None:
    """Where none has a rank, number the processes that run collectives."""
    if all(events.rank is None for events in processes) and len(peers := list(filter(_communicates, processes))) > 1:
        context.note("Nsight Systems did not record ranks, so processes are numbered by file and then by device.")
        for rank, events in enumerate(peers):
            events.rank = rank


def _communicates(events: Events) -> bool:
    names, used = list(events.names), np.unique(rows(events.work, WORK_WIDTH)[:, 4]).tolist()
    return any(role("kernel", short_name(names[name])) == COLLECTIVE for name in used)
