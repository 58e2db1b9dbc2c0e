"""Time, memory and length of `gputrace report` on a made-up job of 256 ranks, one of which is late."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.job_scenes import job, late
from support.saving import save

RANKS, STEPS, LATE = 256, 100, 137
MOST_SECONDS, MOST_LINES = 10, 40


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        # The ranks wait on their streams, as with NCCL, and each host's clock is a second ahead of the one before.
        directory = save(Path(name), job(RANKS, late(LATE), "backward", STEPS, skew=1000))
        start = time.perf_counter()
        command = [sys.executable, "-m", "gputrace", "report", str(directory)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            text = child.stdout.read()
            _, child.returncode, usage = os.wait4(child.pid, 0)
        wall_s = time.perf_counter() - start
    print(text)
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{RANKS} ranks of {STEPS} steps: {cpu_s:.1f} s of CPU, {usage.ru_maxrss / 1e3:.0f} MB")
    checks = {
        f"rank {LATE} is named": f"Rank {LATE} is the straggler" in text,
        f"{len(text.splitlines())} lines, against {MOST_LINES}": len(text.splitlines()) <= MOST_LINES,
        f"{wall_s:.1f} s, against {MOST_SECONDS}": wall_s < MOST_SECONDS,
    }
    for words, met in checks.items():
        print("ok  " if met else "MISS", words)
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
