"""Attach nvtx_tool.c to a program as its profiler, and read the ranges that it saw."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


class NvtxRange(NamedTuple):
    domain: str
    name: str
    payload: int
    start_ns: int
    end_ns: int
    thread: int
    end_thread: int

    @property
    def span_id(self):
        return self.payload.to_bytes(8, signed=True).hex()


def attached(directory):
    """The environment of a program whose ranges `ranges(directory)` then gives."""
    if not shutil.which("gcc"):
        pytest.skip("an NVTX injection library needs gcc")
    library = directory / "nvtx_tool.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return {"NVTX_INJECTION64_PATH": library, "NVTX_TOOL_LOG": directory / "nvtx.log"}


def ranges(directory):
    """The ranges in the order that they began. Each must have ended exactly once."""
    log, events = directory / "nvtx.log", {"start": {}, "end": {}}
    for line in log.read_text().splitlines() if log.exists() else ():
        event, pid, number, thread, time_ns, payload, domain, name = line.split(" ", 7)
        assert (pid, number) not in events[event], line
        events[event][pid, number] = domain, name, int(payload), int(time_ns), int(thread)
    starts, ends = events.values()
    assert starts.keys() == ends.keys()
    return [NvtxRange(*start[:4], ends[key][3], start[4], ends[key][4]) for key, start in starts.items()]
