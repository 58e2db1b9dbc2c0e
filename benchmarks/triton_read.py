"""Memory and time to read a large Triton trace file, alone and through `gputrace report`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from gputrace.settings.units import byte_size

from support.triton_traces import US, pipeline, request

MOST_MB = 500  # for a file of 1 GB; a report's table grows with the tasks beyond that

COUNT_TASKS = """
import json, sys
from gputrace.readers.recording import Recording
print(json.dumps({"tasks": sum(record.kind == "task" for record in Recording(sys.argv[1:]))}))
"""


def write_trace(path: Path, size: int) -> int:
    """Batches of four, single requests and ensembles, with no closing bracket. Returns how many tasks it holds."""
    rounds = written = 0
    with path.open("w") as file:
        while written < size:
            first, at_ns = 1 + 11 * rounds, 10**12 + rounds * 4000 * US
            requests = [
                *(request(first + n, at_ns + n * US, "embed", queue_ns=(100 - n) * US) for n in range(4)),
                *(request(first + 4 + n, at_ns + n * 700 * US, request_id=f"r-{first + n}") for n in range(4)),
                pipeline(first + 8, at_ns),
            ]
            written += file.write(("," if rounds else "[") + ",".join(",".join(each) for each in requests))
            rounds += 1
    return 10 * rounds


def measure(title: str, command: list[str], tasks: int, most_mb: float) -> bool:
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status or json.loads(output)["tasks"] != tasks:
        sys.exit(f"{title} failed, or miscounted the tasks.")
    peak_mb, cpu_s = usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime
    verdict = "ok  " if peak_mb < most_mb else "MISS"
    print(f"{verdict} {title}: {peak_mb:.0f} MB, against {most_mb:.0f}; {cpu_s:.1f} s of CPU", flush=True)
    return peak_mb < most_mb


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", type=byte_size, default="1GB", help="of the trace file [1GB]")
    size = parser.parse_args().size
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        tasks = write_trace(path, size)
        print(f"{size / 1e6:,.0f} MB, {tasks:,} tasks", flush=True)
        read = measure("reading", ["-c", COUNT_TASKS, str(path)], tasks, MOST_MB)
        report = ["-m", "gputrace", "report", str(path), "--json"]
        return int(not (measure("gputrace report", report, tasks, MOST_MB * max(1, size / 1e9)) and read))


if __name__ == "__main__":
    sys.exit(main())
