"""Time and memory of `gputrace report` on a million tasks, and how they grow with the recording.

CPU time covers the processes that help to read. Peak memory is the larger of the command's own peak and the sum over
all its processes, which is sampled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.saving import save
from support.scenes import gpu_server

MOST_SECONDS, MOST_MB = 15, 500  # for each million tasks
MOST_GROWTH = 12  # for ten times the tasks


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def resident_bytes(pid: int | str) -> int:
    """Of a process and its descendants."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
    except OSError:  # it has just ended
        return 0
    return own + sum(map(resident_bytes, children))


def report(directory: Path, tasks: int) -> Cost:
    start = time.perf_counter()
    command = [sys.executable, "-m", "gputrace", "report", str(directory), "--json"]
    with tempfile.TemporaryFile() as output:
        child, peak = subprocess.Popen(command, stdout=output), 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            peak = max(peak, resident_bytes(child.pid))
            time.sleep(0.05)
        _, child.returncode, usage = ended
        wall_s = time.perf_counter() - start
        output.seek(0)
        if child.returncode or json.load(output)["tasks"] != tasks:
            sys.exit(f"The report on {tasks:,} tasks failed, or miscounted them.")
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss * 1024) / 1e6)


def measure(tasks: int, repeats: int) -> Cost:
    """The recording has batches, a pool of two workers and a shared stream."""
    with tempfile.TemporaryDirectory() as name:
        directory = save(Path(name), gpu_server(tasks))
        size_mb = sum(file.stat().st_size for file in directory.iterdir()) / 1e6
        cost = min(report(directory, tasks) for _ in range(repeats))
    print(f"{tasks:>11,} {size_mb:>10,.0f} {cost.wall_s:>8.2f} {cost.cpu_s:>8.2f} {cost.peak_mb:>8.0f}", flush=True)
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--millions", type=int, default=1, help="tasks in the largest recording; each needs 2 GB of disk"
    )
    millions = parser.parse_args().millions
    print("      tasks  files, MB  wall, s   CPU, s  peak MB")
    start_up, small, large = measure(10, 3), measure(millions * 100_000, 2), measure(millions * 1_000_000, 1)
    growth = (large.cpu_s - start_up.cpu_s) / (small.cpu_s - start_up.cpu_s)
    checks = {
        f"{large.wall_s:.1f} s, against {MOST_SECONDS * millions}": large.wall_s < MOST_SECONDS * millions,
        f"{large.peak_mb:.0f} MB, against {MOST_MB * millions}": large.peak_mb < MOST_MB * millions,
        f"{growth:.1f} times the CPU for 10 times the tasks, less start-up, against {MOST_GROWTH}": growth
        <= MOST_GROWTH,
    }
    for text, met in checks.items():
        print("ok  " if met else "MISS", text)
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
