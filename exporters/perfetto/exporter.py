"""`perfetto:FILE`: a timeline for ui.perfetto.dev, written whole when the destination is closed."""

import errno
import gzip
import itertools
import os
import sqlite3
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gputrace.errors import ConfigError
from gputrace.exporting import Exporter, Outcome
from gputrace.schema.record import Record
from gputrace.settings.table import Settings

from .slices import Drawing, Slicer
from .timeline import TimelineWriter

_EVENTS_PER_WRITE = 4096


class PerfettoExporter(Exporter[Drawing]):
    """The exporter of timelines, for `gputrace export`. FILE is replaced only once the new timeline is whole."""

    def __init__(self, address: str, settings: Settings) -> None:
        self.name = f"perfetto:{address}"
        self._path = Path(address)
        try:
            if self._path.is_dir():
                raise ConfigError(f"{self.name} is a directory. Name a file, as in perfetto:timeline.json.")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._is_pipe():
                tempfile.TemporaryFile(dir=self._path.resolve().parent).close()
        except OSError as error:
            raise ConfigError(f"{self.name} cannot be written: {error.strerror}.") from None
        self._slicer = Slicer()
        self._timeline: TimelineWriter | None = TimelineWriter()

    def encode(self, records: Sequence[Record]) -> list[Drawing]:
        return [self._slicer.draw(record) for record in records]

    def send(self, items: Sequence[Drawing]) -> Outcome:
        if self._timeline is None:
            return Outcome(rejected=range(len(items)), reason="the timeline has already been written")
        try:
            self._timeline.add(items)
        except sqlite3.Error as error:
            return Outcome(rejected=range(len(items)), reason=f"the temporary file failed: {error}")
        return Outcome()

    def close(self) -> None:
        timeline, self._timeline = self._timeline, None
        if timeline is None:
            return
        try:
            if self._is_pipe():
                self._write(timeline, self._path)
            else:
                self._save(timeline)
        except sqlite3.Error as error:
            raise OSError(errno.EIO, f"the temporary file failed: {error}", str(self._path)) from None
        finally:
            timeline.close()

    def _is_pipe(self) -> bool:
        return self._path.exists() and not self._path.is_file()

    def _save(self, timeline: TimelineWriter) -> None:
        target = self._path.resolve()
        partial = target.with_name(f".gputrace-{os.urandom(8).hex()}.part")
        try:
            self._write(timeline, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _write(self, timeline: TimelineWriter, path: Path) -> None:
        with gzip.open(path, "wb", compresslevel=3) if self._path.suffix == ".gz" else path.open("wb") as file:
            pieces = timeline.json(self._slicer.tracks)
            while text := "".join(itertools.islice(pieces, _EVENTS_PER_WRITE)):
                file.write(text.encode())
