"""`gputrace export`: send or convert a recording, once or as it grows."""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from gputrace.delivery.registry import open_exporter
from gputrace.errors import ConfigError, InputError
from gputrace.readers.context import ReadContext, ReadOptions
from gputrace.readers.files import File, NotARecording
from gputrace.readers.formats import detect
from gputrace.settings import sources, units
from gputrace.settings.table import TABLE, Settings, parse

from ..export_loop import ExportTarget, ResumableExport, StopSignal, say_notes
from ..messages import say
from ..options import given_settings, setting_flags
from ..reading import open_recording, read_flags

_SETTINGS = ("phase_spans", "max_file_size", "elasticsearch_api_key", "elasticsearch_ca_file")
_PATIENCE_S = 30.0


@click.command(short_help="Send or convert a recording.")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="PATH...")
@click.option("--to", multiple=True, required=True, metavar="DESTINATION", help="Where to send it; may be repeated")
@click.option("--follow", is_flag=True, help="Go on sending what is written, until SIGTERM or Ctrl-C")
@click.option("--state", type=click.Path(path_type=Path), metavar="FILE", help="Where to remember what was sent")
@click.option("--delete", is_flag=True, help="Delete each rolled file once all its records were accepted")
@click.option(
    "--timeout",
    type=units.positive_duration,
    metavar="DURATION",
    help="Give up on a destination that accepts nothing for this long [30s; never with --follow]",
)
@read_flags
@setting_flags(*_SETTINGS)
def command(
    paths: tuple[Path, ...],
    to: tuple[str, ...],
    follow: bool,
    state: Path | None,
    delete: bool,
    timeout: float | None,
    read_options: ReadOptions,
    **flags: object,
) -> int:
    """Send a recording to DESTINATION: otlp, otlp:URL, otlp-grpc:URL, elasticsearch:URL, file:DIR, ndjson:DIR or
    perfetto:FILE.

    PATH is a file or directory of gputrace's own spans, or of traces by Triton, PyTorch or Nsight. The status is
    0 only if every record was accepted.
    """
    targets = [str(target) for target in parse({"export": to})["export"]]
    if not targets:
        raise ConfigError("--to needs a destination, such as otlp or ndjson:DIR.")
    remembering = bool(follow or state or delete)
    outputs = _outputs(targets, paths, remembering=remembering)
    given = sources.from_environment(unless=TABLE.keys() - _SETTINGS) | given_settings(flags)
    settings = Settings(**given, max_disk=None)
    stop, patience_s = StopSignal(), timeout or (math.inf if follow else _PATIENCE_S)

    with stop.watching():
        if remembering:
            with _destinations(targets, settings, patience_s, stop) as destinations:
                state = state or _default_state(paths, destinations)
                export = ResumableExport(destinations, stop, ReadContext(read_options), delete=delete)
                finished = export.run(paths, state, outputs, follow=follow)
        else:
            with open_recording(paths, read_options, doing="Exporting", leave_out=outputs) as recording:
                chunks = recording.chunks()
                first = next(chunks, [])  # so that bad input leaves the destinations untouched
                with _destinations(targets, settings, patience_s, stop) as destinations:
                    for chunk in itertools.chain([first], chunks):
                        for destination in destinations:
                            destination.send(chunk)
                        if stop.signal:
                            break
            finished = not stop.signal
            say_notes(recording.notes, recording.skipped)

    for destination in destinations:
        say(destination.summary())
    if stop.signal and not finished:
        say("Stopped before the end." + (" The next start goes on from here." if remembering else ""))
        return 128 + stop.signal
    return 0 if finished and all(destination.has_all for destination in destinations) else 1


def _outputs(targets: Sequence[str], paths: Sequence[Path], *, remembering: bool) -> set[Path]:
    """Return the files and directories that will be written, which must not be read in turn."""
    if remembering and not paths:
        raise click.UsageError("--follow, --state and --delete need a PATH.")
    for path in paths if remembering else ():
        if not (path.is_dir() or path.is_file()):
            raise InputError(f"{path} is not a file or directory. To wait for files, give the directory they go in.")
    outputs = set()
    for scheme, _, address in (target.partition(":") for target in targets):
        if scheme not in ("file", "ndjson", "perfetto"):
            continue
        outputs.add(output := Path(address).resolve())
        if remembering and scheme == "perfetto":
            raise ConfigError("A timeline is written whole, so it cannot be used with --follow, --state or --delete.")
        if remembering and output in [path.resolve() for path in paths]:
            raise ConfigError(f"{address} would be both read and written. Give --to another directory.")
        if scheme == "perfetto" and output.is_file():
            with contextlib.suppress(NotARecording):
                detect(File.at(output))
                raise ConfigError(f"{address} is a recording, which the timeline would replace. Name another file.")
    return outputs


@contextlib.contextmanager
def _destinations(
    targets: Sequence[str], settings: Settings, patience_s: float, stop: StopSignal
) -> Iterator[list[ExportTarget]]:
    destinations = [ExportTarget(open_exporter(target, settings), patience_s, stop) for target in targets]
    try:
        yield destinations
    finally:
        for destination in destinations:
            destination.close()


def _default_state(paths: Sequence[Path], destinations: Sequence[ExportTarget]) -> Path:
    """Return a state file beside the input, named for the job so that two exports of one directory differ."""
    home = paths[0] if paths[0].is_dir() else paths[0].parent
    job = sorted(os.path.relpath(path, home) for path in paths), sorted(each.exporter.name for each in destinations)
    return home / f".gputrace-export-{hashlib.blake2b(ascii(job).encode(), digest_size=6).hexdigest()}.json"
