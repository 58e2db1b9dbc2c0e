"""Build simulated_nvml.c, and set the figures that it gives to the processes that a test starts."""

from pathlib import Path

import pytest

from support import simulated_cuda

SONAME = "libnvidia-ml.so.1"
GIB = 1 << 30
UUIDS = [f"GPU-00000000-0000-0000-0000-00000000000{number}" for number in (1, 2)]
HEALTHY = {
    "utilization": 97,
    "memory_used": 20 * GIB,
    "memory_total": 80 * GIB,
    "power": 400_000,
    "power_limit": 700_000,
    "clock": 1980,
    "clock_max": 1980,
    "reasons": 0,
    "processes": 1,
}


class SimulatedNvml:
    """A healthy GPU. A program that is given `env` finds both simulated libraries."""

    def __init__(self, directory):
        if reason := simulated_cuda.why_unavailable():
            pytest.skip(reason)
        self.directory = directory / "nvml"
        self.directory.mkdir()
        library = simulated_cuda.compiled(Path(__file__).with_suffix(".c"), SONAME)
        self.env = {
            "LD_LIBRARY_PATH": f"{library.parent}:{simulated_cuda.build().parent}",
            "SIMULATED_NVML": str(self.directory),
        }
        self.set(**HEALTHY)

    def set(self, **figures):
        """Change these figures. None makes one unsupported."""
        for name, value in figures.items():
            if value is None:
                (self.directory / name).unlink(missing_ok=True)
            else:
                (self.directory / "new").write_text(str(value))
                (self.directory / "new").replace(self.directory / name)
