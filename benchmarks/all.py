"""Run each benchmark that needs no GPU, or those named. Exits with 1 if one missed a target."""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "overhead",
    "device",
    "hooks",
    "http_requests",
    "generation",
    "training",
    "metrics",
    "flow",
    "load",
    "outage",
    "kill_lag",
    "watchdog",
    "live_view",
    "report",
    "ranks",
    "triton_read",
    "views",
    "diff_noise",
    "libraries",
)

missed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
        missed.append(name)
sys.exit(f"\nA target was missed in: {', '.join(missed)}" if missed else None)
