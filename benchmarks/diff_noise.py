"""How often `gputrace diff` fails on identical runs of a real server, and on a model that is 30% slower.

The server's models sleep out a service time, as a host does while its device works. With --cpu they multiply
matrices instead, so the result then depends on how steady this machine's cores are.
"""

import argparse
import queue
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import gputrace

PAIRS, MOST_FALSE_ALARMS = 20, 1
SECONDS, RATE = 1.5, 150
SLOWDOWN = 1.3


def serve(directory: str, seed: int, slowdown: float, cpu: bool) -> None:
    """Each seed is another load: the same rates, with other arrivals and sizes."""
    gputrace.configure(export=f"file:{directory}")
    inbox: queue.SimpleQueue = queue.SimpleQueue()
    matrix = np.ones((48, 48), np.int64)  # integers stay on one thread

    def work() -> None:
        while item := inbox.get():
            task, service_ms = item
            with task.exec():
                if cpu:
                    for _ in range(round(service_ms * 10)):
                        matrix @ matrix
                else:
                    time.sleep(service_ms / 1000)

    worker = threading.Thread(target=work)
    worker.start()
    chance, end = random.Random(seed), time.monotonic() + SECONDS
    while time.monotonic() < end:
        time.sleep(chance.expovariate(RATE))
        heavy = chance.random() < 0.08
        service_ms = chance.choice((3, 4, 5, 6, 7, 40)) if heavy else 2 * slowdown
        inbox.put((gputrace.enqueue(model="rerank" if heavy else "embed", action="infer"), service_ms))
    inbox.put(None)
    worker.join()


def record(root: Path, seed: int, slowdown: float, cpu: bool) -> Path:
    directory = root / str(seed)
    call = f"import diff_noise; diff_noise.serve({str(directory)!r}, {seed}, {slowdown}, {cpu})"
    subprocess.run([sys.executable, "-B", "-c", call], cwd=Path(__file__).parent, check=True)
    return directory


def fails(before: Path, after: Path, flags: list[str]) -> bool:
    command = [sys.executable, "-m", "gputrace", "diff", before, after, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != ("Regression:" in done.stdout):
        sys.exit(done.stderr)
    return bool(done.returncode)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="compute in place of sleeping")
    parser.add_argument("--gate", help="passed to gputrace diff")
    arguments = parser.parse_args()
    cpu, flags = arguments.cpu, ["--gate", arguments.gate] if arguments.gate else []
    false_alarms = caught = 0
    with tempfile.TemporaryDirectory() as root:
        for pair in range(PAIRS):
            base, same, slow = (record(Path(root), 3 * pair + n, x, cpu) for n, x in enumerate((1, 1, SLOWDOWN)))
            false_alarms += fails(base, same, flags)
            caught += fails(base, slow, flags)
    print(f"identical runs: {false_alarms} of {PAIRS} pairs failed (at most {MOST_FALSE_ALARMS} may)")
    print(f"30% slower: {caught} of {PAIRS} caught (all must be)")
    return int(false_alarms > MOST_FALSE_ALARMS or caught < PAIRS)


if __name__ == "__main__":
    sys.exit(main())
