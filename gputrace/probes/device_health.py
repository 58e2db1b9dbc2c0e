"""The service that reads the health of the GPUs that this process uses, once a second."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import deque
from typing import TYPE_CHECKING

from gputrace.cuda.context import devices_in_use
from gputrace.process.descriptors import HeldFile
from gputrace.process.fork import reset_in_child
from gputrace.process.service import Service
from gputrace.schema.live import DeviceState
from gputrace.schema.record import READING_INTERVAL_S, STALE_READING_NS, Attributes, Record
from gputrace.settings import run_plan

if TYPE_CHECKING:
    from gputrace.probes.nvml import GpuReader

_LAST_READING_S = 0.2  # the longest that an exit waits for one
_MOST_WAITING = 1000

_latest: dict[str, Record] = {}

reset_in_child(devices_in_use.clear)
reset_in_child(_latest.clear)


def latest() -> list[DeviceState]:
    """Each device in use, with its latest reading unless that is stale. Any thread may ask."""
    fresh = {uuid: it for uuid, it in _latest.copy().items() if time.time_ns() - it.end_ns < STALE_READING_NS}
    in_use = devices_in_use.copy().items()
    return [DeviceState.of(fresh[uuid]) if uuid in fresh else DeviceState(uuid, name) for uuid, name in in_use]


class DeviceSampler(Service):
    """Takes readings for the writer to pass on. It has no thread, and loads nothing, until a device is in use."""

    def __init__(self, resource: Attributes) -> None:
        super().__init__()
        self._resource = resource
        self._readers: dict[str, GpuReader | None] = {}
        self._requests: list[HeldFile] = []
        self._readings: deque[Record] = deque(maxlen=_MOST_WAITING)
        self._devices = 0

    def take(self) -> list[Record]:
        """The readings since the last call. The writer calls this often, which is also how a new device is noticed."""
        if len(devices_in_use) > self._devices:
            self._devices = len(devices_in_use)
            self.wake() if self.has_thread else self.start()
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def tick(self) -> float:
        for uuid, name in devices_in_use.copy().items():
            if uuid not in self._readers:
                self._readers[uuid] = None  # so that even a fault is met only once
                self._readers[uuid] = self._open(uuid, name)
            if (reader := self._readers[uuid]) and (reading := reader.read()):
                _latest[uuid] = reading
                self._readings.append(reading)
        return READING_INTERVAL_S

    def finish(self, deadline: float) -> bool:
        """Stop, with a last reading if that is quick, and return whether there is any to take."""
        self.stop(min(deadline, time.monotonic() + _LAST_READING_S))
        return bool(self._readings)

    def _open(self, uuid: str, name: str) -> GpuReader | None:
        try:
            from gputrace.probes import nvml
        except ImportError:  # `gputrace run` has lent gputrace alone to this environment
            self._ask_wrappers(uuid, name)
            return None
        with contextlib.suppress(nvml.NvmlUnavailable):  # `gputrace doctor` says why
            return nvml.GpuReader(uuid, name, self._resource)
        return None

    def _ask_wrappers(self, uuid: str, name: str) -> None:
        """Have each enclosing `run` read the device, for as long as this process holds the note."""
        request = json.dumps({"uuid": uuid, "name": name, "resource": dict(self._resource)}).encode()
        for directory in run_plan.note_directories():
            with contextlib.suppress(OSError):
                self._requests.append(HeldFile(os.path.join(directory, run_plan.DEVICE + os.urandom(8).hex())))
                self._requests[-1].append([request])

    def on_stop(self) -> None:
        for uuid, reader in self._readers.items():
            _latest.pop(uuid, None)
            if reader:
                self._readings.extend(filter(None, [reader.read()]))  # so that the run's last energy is counted
                reader.close()
        for request in self._requests:
            request.close()
