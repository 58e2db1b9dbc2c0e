"""Time and memory of `gputrace report` on a million batched GPU tasks, beside the first release on the same files.

CPU time covers the processes that help to read. Peak memory is the larger of the command's own peak and the sum over
all its processes, which is sampled. The two versions take turns, and each figure is the best of its rounds, but for
memory, which is the worst.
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

from first_release import first_release

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.saving import save
from support.scenes import gpu_server

MOST_SHARE, MOST_MB = 0.5, 500  # of the first release's time, and for a million tasks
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


def report(directory: Path, tasks: int, package: Path | None) -> Cost:
    """Run the report of the installed gputrace, or of the one in `package`."""
    start = time.perf_counter()
    command = [sys.executable, "-P", "-m", "gputrace", "report", str(directory), "--json"]
    environment = os.environ | {"PYTHONPATH": str(package or ""), "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile() as output:
        child, peak = subprocess.Popen(command, stdout=output, env=environment), 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            peak = max(peak, resident_bytes(child.pid))
            time.sleep(0.05)
        _, child.returncode, usage = ended
        wall_s = time.perf_counter() - start
        output.seek(0)
        if child.returncode or json.load(output)["tasks"] != tasks:
            sys.exit(f"The report on {tasks:,} tasks failed, or miscounted them.")
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss * 1024) / 1e6)


def measure(tasks: int, versions: dict[str, Path | None], rounds: int) -> dict[str, Cost]:
    """The recording has batches, a pool of two workers and a shared stream."""
    with tempfile.TemporaryDirectory() as name:
        directory = save(Path(name), gpu_server(tasks))
        size_mb = sum(file.stat().st_size for file in directory.iterdir()) / 1e6
        runs = [[report(directory, tasks, package) for package in versions.values()] for _ in range(rounds)]
    costs = {}
    for version, own in zip(versions, zip(*runs, strict=True), strict=True):
        walls, cpus, peaks = zip(*own, strict=True)
        cost = costs[version] = Cost(min(walls), min(cpus), max(peaks))
        figures = f"{cost.wall_s:>8.2f} {cost.cpu_s:>8.2f} {cost.peak_mb:>8.0f}"
        print(f"{version:<13} {tasks:>11,} {size_mb:>10,.0f} {figures}", flush=True)
    return costs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ten-million", action="store_true", help="also read ten million, from 19 GB of disk")
    parser.add_argument("--rounds", type=int, default=2, help="how often each version reads the million")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        first = first_release(Path(name))
        if not first:
            print("The first release is not compared, as this is no clone with its history.")
        versions: dict[str, Path | None] = {"today": None} | ({"first release": first} if first else {})
        print("version             tasks  files, MB  wall, s   CPU, s  peak MB")
        measure(10, versions, 2)  # which also compiles both
        costs = measure(1_000_000, versions, options.rounds)
    today = costs["today"]
    checks = {f"{today.peak_mb:.0f} MB, against {MOST_MB}": today.peak_mb < MOST_MB}

    def compare(cost: Cost, other: Cost, whose: str, most: float) -> None:
        for clock, ratio in (("wall", cost.wall_s / other.wall_s), ("CPU", cost.cpu_s / other.cpu_s)):
            checks[f"{ratio:.2f} times the {clock} time of {whose}, against {most}"] = ratio <= most

    if first:
        compare(today, costs["first release"], "the first release", MOST_SHARE)
    if options.ten_million:
        compare(measure(10_000_000, {"today": None}, 1)["today"], today, "a tenth of the tasks", MOST_GROWTH)
    for text, met in checks.items():
        print("ok  " if met else "MISS", text)
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
