"""The temporary directory that takes everything a run writes, and the variables that keep programs inside it."""

import os
from dataclasses import dataclass
from pathlib import Path

KIT = Path(__file__).resolve().parents[1]

_REDIRECTED = {
    "HOME": "home",
    "TMPDIR": "tmp",
    "XDG_CACHE_HOME": "cache",
    "CUPY_CACHE_DIR": "cache/cupy",
    "CUDA_CACHE_PATH": "cache/cuda",
    "NUMBA_CACHE_DIR": "cache/numba",
    "TRITON_CACHE_DIR": "cache/triton",
    "TORCHINDUCTOR_CACHE_DIR": "cache/inductor",
    # With bytecode merely turned off, each test would compile a PyTorch that was installed without it.
    "PYTHONPYCACHEPREFIX": "cache/bytecode",
}


def _is_inherited(name: str) -> bool:
    if name == "GPUTRACE_NATIVE" or name.startswith("GPUTRACE_TEST_"):
        return True
    return not name.startswith(("GPUTRACE_", "OTEL_", "PYTHON", "PYTEST_"))


@dataclass(frozen=True)
class Scratch:
    """The layout of the directory. Commands run in `root`, which also gets a copy of the kit's tests and examples."""

    root: Path

    @property
    def venv(self) -> Path:
        return self.root / "venv"

    @property
    def recordings(self) -> Path:
        return self.root / "recordings"

    def create(self) -> None:
        self.recordings.mkdir()
        for folder in _REDIRECTED.values():
            (self.root / folder).mkdir(parents=True, exist_ok=True)

    def variables(self) -> dict[str, str]:
        return {
            **{name: value for name, value in os.environ.items() if _is_inherited(name)},
            **{name: str(self.root / folder) for name, folder in _REDIRECTED.items()},
            "PATH": os.pathsep.join([str(self.venv / "bin"), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",
            "PYTHONUTF8": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
