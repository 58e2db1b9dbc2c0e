"""The readings of GPUs that `gputrace run` takes for a program whose environment lacks NVIDIA's bindings."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gputrace.process.descriptors import is_held
from gputrace.process.service import Service
from gputrace.schema.record import READING_INTERVAL_S
from gputrace.settings import Settings, run_plan

if TYPE_CHECKING:
    from gputrace.exporting import Exporter
    from gputrace.probes.nvml import GpuReader

_LOOK_EVERY_S = 0.2
_FILES_UNDER_CAP = 32


class WrapperSampler(Service):
    """Reads each device that a process names in a note, in that process's name, until it lets go of the note."""

    def __init__(self, notes: str, directory: Path, settings: Settings) -> None:
        super().__init__()
        self._notes, self._target = notes, f"file:{directory.absolute()}"
        # The program enforces `max_disk`, as it counts the tasks that this loses. It can delete only closed files.
        file_size = min(settings.max_file_size, (settings.max_disk or sys.maxsize) // _FILES_UNDER_CAP)
        self._settings = dataclasses.replace(settings, max_disk=None, max_file_size=file_size)
        self._readers: dict[str, GpuReader] = {}
        self._exporter: Exporter[Any] | None = None
        self._due_at = 0.0

    def tick(self) -> float:
        with contextlib.suppress(OSError):  # the program may have emptied the temporary directory
            for name in os.listdir(self._notes):
                if name.startswith(run_plan.DEVICE) and (path := os.path.join(self._notes, name)) not in self._readers:
                    self._open(path)
        if self._readers and time.monotonic() >= self._due_at:
            self._read()
        return min(_LOOK_EVERY_S, self._due_at - time.monotonic()) if self._readers else _LOOK_EVERY_S

    def _open(self, path: str) -> None:
        from gputrace.probes import nvml

        try:
            request = json.loads(Path(path).read_bytes())
            self._readers[path] = nvml.GpuReader(request["uuid"], request["name"], request["resource"])
            self._due_at = 0.0
        except ValueError:  # it is still being written
            return
        except nvml.NvmlUnavailable:
            os.unlink(path)

    def _read(self) -> None:
        from gputrace.delivery.registry import open_exporter

        self._due_at = time.monotonic() + READING_INTERVAL_S
        if readings := [reading for reader in self._readers.values() if (reading := reader.read())]:
            self._exporter = self._exporter or open_exporter(self._target, self._settings)
            self._exporter.send(self._exporter.encode(readings))
        for path in [path for path in self._readers if not is_held(path)]:
            self._readers.pop(path).close()
            Path(path).unlink(missing_ok=True)

    def on_stop(self) -> None:
        if self._readers:
            self._read()
        if self._exporter:
            self._exporter.close()
