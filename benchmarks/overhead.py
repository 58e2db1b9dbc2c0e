"""What a task costs in gputrace, beside the OpenTelemetry SDK and others, with every span checked as delivered.

Each measurement is a new process. Rounds alternate between the tracers, and a figure is the least of its rounds,
as other work on the machine can only add to it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from contestants import WARM_UP
from receiver import Receiver

# The case, the peer, the shape of the code, the destination, the sample rate, the CPU time compared, the least ratio.
TARGETS = [
    ("@trace, calling thread", "sdk", "decorator", "file", 1, "thread_us", 20),
    ("the same, PyTorch imported", "sdk", "decorator with torch", "file", 1, "thread_us", 12),
    ("enqueue, dequeue, exec, calling thread", "sdk", "by hand", "file", 1, "thread_us", 12),
    ("@trace, whole process, to a file", "sdk", "decorator", "file", 1, "process_us", 12),
    ("@trace, whole process, to OTLP", "sdk", "decorator", "otlp", 1, "process_us", 12),
    ("block with attributes, process, file", "sdk", "block", "file", 1, "process_us", 7),
    ("block with attributes, process, OTLP", "sdk", "block", "otlp", 1, "process_us", 7),
    ("@trace at 1%, whole process, file", "sdk", "decorator", "file", 0.01, "process_us", 3),
    ("@trace at 1%, whole process, OTLP", "sdk", "decorator", "otlp", 0.01, "process_us", 3),
    ("tracing off, against an empty wrapper", "wrapper", "decorator", "off", 1, "thread_us", 0.5),
]
OTHERS = {
    "floor": "floor: two clock reads and an append",
    "viztracer": "viztracer's log_event",
    "record_function": "torch.profiler.record_function",
}
TASKS = {"gputrace": 100_000, "wrapper": 100_000, "floor": 100_000}  # the slower ones get fewer


def delivered(tracer, destination, directory, receiver):
    if destination == "otlp":
        return len({span.span_id for span in receiver.take_spans()})
    marker = b'"spanId"' if tracer == "gputrace" else b'"span_id"'
    return sum(path.read_bytes().count(marker) for path in directory.iterdir() if path.is_file())


def measure(tracer, shape, destination, rate, receiver):
    tasks = TASKS.get(tracer, 10_000) * (5 if destination == "off" or (rate < 1 and tracer == "sdk") else 1)
    with tempfile.TemporaryDirectory() as directory:
        target = {"file": f"file:{directory}", "otlp": f"otlp:{receiver.url}", "off": "off"}[destination]
        command = [sys.executable, Path(__file__).with_name("contestants.py"), tracer, shape, target, str(rate)]
        done = subprocess.run([*command, str(tasks)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        figures = json.loads(done.stdout.splitlines()[-1])
        if tracer in ("gputrace", "sdk") and destination != "off":
            spans, expected = delivered(tracer, destination, Path(directory), receiver), (tasks + WARM_UP) * rate
            exact = tracer == "sdk" or (figures["processed"], figures["exported"]) == (tasks + WARM_UP, spans)
            if not exact or abs(spans - expected) > (0 if rate == 1 else 0.2 * expected):
                sys.exit(f"{tracer} delivered {spans:,} spans of {expected:,.0f} to {destination}")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="cases whose name has this in it")
    options = parser.parse_args()
    targets = [target for target in TARGETS if options.only in target[0]]
    runs = {(tracer, *target[2:5]): [] for target in targets for tracer in ("gputrace", target[1])}
    others = {} if options.only else {(name, "decorator", "file", 1): title for name, title in OTHERS.items()}
    runs |= {key: [] for key in others}
    receiver = Receiver()
    for _ in range(options.rounds):
        for key, results in runs.items():
            results.append(measure(*key, receiver))

    def least(key, clock):
        return min(result[clock] for result in runs[key])

    print(f"{'CPU time a task, µs':42}{'gputrace':>9}{'peer':>9}{'ratio':>8}{'target':>8}")
    missed = 0
    for name, peer, *case, clock, target in targets:
        ours, theirs = least(("gputrace", *case), clock), least((peer, *case), clock)
        missed += (miss := theirs / ours < target)
        print(f"{name:42}{ours:9.2f}{theirs:9.2f}{theirs / ours:7.1f}×{target:7g}×{'  MISSED' * miss}")
    for key, title in others.items():
        print(f"{title:42}{'':9}{least(key, 'thread_us'):9.2f}  calling thread, {least(key, 'process_us'):.2f} process")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
