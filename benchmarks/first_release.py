"""The first release, for the benchmarks whose targets are a share of what it cost."""

import io
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMIT = "1b26580"


def first_release(directory: Path) -> Path | None:
    """Lay out its package in the directory, as installing it would. None where there is no git history."""
    subpackages = ("cli", "dashboards", "exporters")
    command = ["git", "-C", str(ROOT), "archive", COMMIT, "gputrace", *subpackages]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    for name in subpackages:
        (directory / name).rename(directory / "gputrace" / name)
    return directory
