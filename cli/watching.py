"""What `gputrace top` watches: this user's processes, one process and its children, or a recording's directory."""

import contextlib
import os
import socket
import time
from dataclasses import replace
from pathlib import Path

from gputrace.analysis.live import Observed, Overview, Status, overview
from gputrace.analysis.recorded_states import RecordedSeconds
from gputrace.errors import InputError
from gputrace.probes import nvml
from gputrace.readers import live
from gputrace.readers.files import File, NotARecording, files_under
from gputrace.readers.recording import NothingRecorded, Recording
from gputrace.readers.unclosed import writer_pid
from gputrace.schema.live import WINDOW_NS, DeviceState, ProcessState

_ANSWER_S = 3.0  # longer than a process that is short of the GIL leaves between two polls


class Watched:
    def __init__(self, given: str | None) -> None:
        """A number is a pid, unless only a directory has that name."""
        self.pid: int | None = None
        self.directory: Path | None = None
        if given is not None and given.isdecimal() and (Path("/proc", given).exists() or not Path(given).exists()):
            self.pid = int(given)
        elif given is not None:
            self.directory = Path(given).resolve()
            if not self.directory.exists():
                raise InputError(f"{given} is neither a process id nor a recording.")
        self._files: dict[File, RecordedSeconds] = {}
        self._gpus: dict[str, nvml.GpuReader | None] = {}

    def check(self) -> None:
        """Refuse a pid that there will never be anything to show for."""
        if self.pid is None or live.with_descendants(live.traced_processes(), self.pid):
            return
        if not Path(f"/proc/{self.pid}").exists():
            raise InputError(f"There is no process {self.pid}.")
        if not os.access(f"/proc/{self.pid}/fd", os.R_OK):
            raise InputError(
                f"Process {self.pid} is another user's, or has changed its user, so only root can watch it."
            )
        raise InputError(
            f"Tracing is not on in process {self.pid} or its children. Start it with: gputrace run -- COMMAND"
        )

    def look(self) -> Overview:
        processes = live.traced_processes()
        if self.pid is not None:
            processes = live.with_descendants(processes, self.pid)
        files = [] if self.directory is None else self._recent_files(self.directory)
        if self.directory is not None:
            processes = [process for process in processes if process.has_worked]
        states = live.ask(processes, _ANSWER_S)
        observed = [Observed(each.pid, each.name, _status(each, state), state) for each, state in states.items()]
        observed = [each._replace(state=each.state and self._with_readings(each.state)) for each in observed]
        if self.directory is None:
            return overview(observed, time.time_ns())
        return self._with_recording(self.directory, observed, files)

    def _recent_files(self, directory: Path) -> list[File]:
        """A file that was last written over a minute before the newest has nothing of the last minute."""
        files = list(files_under(directory, ())) if directory.is_dir() else [File.at(directory)]
        since_ns = max((file.modified_ns for file in files), default=0) - WINDOW_NS
        return [file for file in files if file.modified_ns >= since_ns]

    def _with_recording(self, directory: Path, observed: list[Observed], files: list[File]) -> Overview:
        """Keep the processes that write there, and read the files of those that cannot be asked."""
        writers = set(map(writer_pid, files))
        observed = [it for it in observed if (_writes_to(it.state, directory) if it.state else it.pid in writers)]
        asked = {(it.state.host, it.state.pid) for it in observed if it.state}
        # Another host's process may have the same pid, so this shortcut is only for a directory that is all asked for.
        unread = files if not writers <= {pid for _, pid in asked} else []
        self._files = {file: self._files.get(file) or _read(file) for file in unread}
        recorded = RecordedSeconds()
        for each in self._files.values():
            recorded.merge(each)
        if not (observed or recorded.end_ns):
            raise InputError(f"No recording was found in {directory}, and no process of yours writes there.")
        until_ns = time.time_ns() if observed else recorded.end_ns
        silent = {(socket.gethostname(), it.pid): at for at, it in enumerate(observed) if it.state is None}
        for state in recorded.states(until_ns):
            if (at := silent.get((state.host or "", state.pid))) is not None:
                observed[at] = observed[at]._replace(state=state)
            elif (state.host, state.pid) not in asked:
                observed.append(Observed(state.pid, state.service, "recorded", state))
        return overview(observed, until_ns)

    def _with_readings(self, state: ProcessState) -> ProcessState:
        return replace(state, devices=[self._read_device(device) for device in state.devices])

    def _read_device(self, device: DeviceState) -> DeviceState:
        """Read a device here if its process cannot, as when its environment has no bindings for NVML."""
        if device.memory_used_bytes is not None:
            return device
        if device.device_uuid not in self._gpus:
            self._gpus[device.device_uuid] = None
            with contextlib.suppress(nvml.NvmlUnavailable):
                self._gpus[device.device_uuid] = nvml.GpuReader(device.device_uuid, device.device or "", {})
        reading = (reader := self._gpus[device.device_uuid]) and reader.read()
        return DeviceState.of(reading) if reading else device


def _status(process: live.TracedProcess, state: ProcessState | None) -> Status:
    if state is not None:
        return "running"
    return "stopped" if process.is_stopped else "not answering" if process.has_worked else "no work yet"


def _writes_to(state: ProcessState, directory: Path) -> bool:
    return any(Path(each).resolve().is_relative_to(directory) for each in state.recordings)


def _read(file: File) -> RecordedSeconds:
    try:
        return RecordedSeconds(Recording([file.path]))
    except (NotARecording, NothingRecorded):
        return RecordedSeconds()
    except InputError:
        if file.path.exists():
            raise
        return RecordedSeconds()  # its writer has just renamed or deleted it
