"""One run of a server: a trace file, and the files that were rolled from it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gputrace.pipeline.resource import from_variables
from gputrace.readers.context import Context
from gputrace.readers.files import File
from gputrace.readers.json_scanner import Scanner
from gputrace.readers.triton.records import Server
from gputrace.readers.triton.trace_file import TraceFile
from gputrace.schema.record import Attributes, AttributeValue, Record

_ROLLED = re.compile(r"(\.[0-9]+)?(\.gz)?$")


def run_name(path: Path) -> str:
    """`trace.json`, for `trace.json.12` as well."""
    return _ROLLED.sub("", str(path), count=1)


def by_run(files: Iterable[File]) -> dict[str, list[File]]:
    runs: dict[str, list[File]] = {}
    for file in files:
        runs.setdefault(run_name(file.path), []).append(file)
    return runs


def is_rolled(path: Path) -> bool:
    return run_name(path) != str(path).removesuffix(".gz")


def resource(context: Context, *, instance: str | None = None, host: str | None = None) -> Attributes:
    """The file names no service or host, so OpenTelemetry's variables may."""
    known = {"service.name": "triton", "service.instance.id": instance, "host.name": host}
    known |= from_variables()
    attributes: dict[str, AttributeValue] = {
        key: value.encode(errors="replace").decode() for key, value in known.items() if value
    }
    return context.resource(attributes)


def read(text: Iterable[str], server: Server, context: Context) -> Iterator[list[Record]]:
    """Batches may straddle files, so the last records stay in `server` until it is asked for everything."""
    for family in TraceFile(Scanner(text), context).families():
        for entry in family:
            server.add(entry.request)
        yield server.take()
