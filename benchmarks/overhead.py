"""What a task costs in gputrace, beside the OpenTelemetry SDK and others, with every span checked as delivered.

Each measurement is a new process, on the default settings but for `phase_spans=false`. Rounds alternate between the
tracers, and a figure is the least of its rounds, as other work on the machine can only add to it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from contestants import ACTION, BATCH, TOKENS, simulator_kind, warm_up_calls
from receiver import Receiver


class Run(NamedTuple):
    tracer: str  # `python` is gputrace without its extension
    shape: str = "decorator"
    destination: str = "otlp"
    rate: float = 1


class Case(NamedTuple):
    title: str
    ours: Run
    peer: Run
    targets: tuple[float | None, float | None]  # for the calling thread and for the process


def against_sdk(title, targets, shape="decorator", sdk_shape=None, **rest):
    return Case(title, Run("gputrace", shape, **rest), Run("sdk", sdk_shape or shape, **rest), targets)


def against_untraced(title, target, shape):
    return Case(title, Run("gputrace", shape), Run("untraced", shape), (None, target))


SDK_SPAN = Run("sdk")
# The targets are how many times less CPU than the peer.
TASKS = [
    against_sdk("@trace", (40, 20)),
    against_sdk("  nested, for each of the two", (40, 20), "nested"),
    against_sdk("  with PyTorch imported", (40, 20), "decorator with torch", "decorator"),
    against_sdk("  with device timing", (15, 8), "device", "decorator"),
    against_sdk("  to a file", (None, 12), destination="file"),
    against_sdk("  sampled at 1%", (None, 3), rate=0.01),
    against_sdk("Enqueue, dequeue and exec by hand", (25, 15), "by hand"),
    against_sdk("  through phases", (12.5, 7.5), "phases", "by hand"),
    against_sdk("A block with attributes", (None, 7), "block"),
    Case("Tracing off, against a bare wrapper", Run("gputrace", destination="off"), Run("wrapper"), (0.5, None)),
]
OTHERS = {
    "The floor: two clock reads, an append": Run("floor"),
    "viztracer's log_event, to a file": Run("viztracer", destination="file"),
    "torch.profiler.record_function, file": Run("record_function", destination="file"),
    "ddtrace, with three tags": Run("ddtrace"),
}
# The targets are the most that tracing may add: in percent, and in spans of the SDK.
LOOPS = [
    against_untraced("A loop of 1 ms tasks", 1.5, "loop"),
    against_untraced("  with device timing", 3, "device loop"),
]
ITERATION = against_untraced(f"An iteration of {BATCH} tasks, with tokens", 2, "iteration")

CALLS = {"gputrace": 50_000, "python": 10_000, "wrapper": 100_000, "floor": 100_000, "sdk": 3000}
CLOCKS = ("thread_us", "process_us")


def calls_in(run):
    if run.shape == "iteration":
        return TOKENS
    if run.shape.endswith("loop"):
        return 1000 if run.tracer == "gputrace" else 500
    if run.rate < 1 or run.destination == "off":
        return 20_000 if run.tracer == "sdk" else 100_000
    return CALLS.get(run.tracer, 10_000) // (2 if run.shape in ("nested", "device", "phases") else 1)


def delivered(run, directory, receiver):
    """How many spans arrived, and the sums of what a case is there to measure."""
    if run.tracer == "ddtrace":
        spans, receiver.agent_traces = receiver.agent_traces, 0
        return Counter(spans=spans)
    if run.destination == "file":
        marker = f'"name": ?"{ACTION}\\b'
        texts = [path.read_text() for path in directory.iterdir() if path.is_file()]
        return Counter(spans=sum(len(re.findall(marker, text)) for text in texts))
    spans = {span.span_id: span for span in receiver.take_spans()}
    found = Counter(spans=len(spans))
    for span in spans.values() if "device" in run.shape or run.shape == "iteration" else ():
        for attribute in span.attributes:
            found["timed"] += attribute.key == "gputrace.gpu_ns"
            found["tokens"] += attribute.value.int_value if attribute.key == "gputrace.output_tokens" else 0
    return found


def check_delivery(run, calls, found, figures):
    tasks = calls * (2 if run.shape == "nested" else 1)
    expected = Counter(spans=tasks, timed=tasks * ("device" in run.shape))
    if run.shape == "iteration":
        tasks = BATCH * -(-calls // TOKENS)
        expected = Counter(spans=calls + tasks, tokens=calls * BATCH)
    if run.rate < 1 and abs(found["spans"] - tasks * run.rate) < 0.3 * tasks * run.rate:
        expected["spans"] = found["spans"]
    counts = {"processed": tasks, "exported": found["spans"] if run.rate < 1 else tasks}
    if found != expected or any(figures.get(name, count) != count for name, count in counts.items()):
        sys.exit(f"{run} delivered {dict(+found)} and not {dict(+expected)}; it counted {figures}")


def measure(run, receiver):
    calls = calls_in(run)
    environment = os.environ | {"GPUTRACE_NATIVE": str(int(run.tracer != "python"))}
    with tempfile.TemporaryDirectory() as directory:
        target = {"file": f"file:{directory}", "otlp": f"otlp:{receiver.url}", "off": "off"}[run.destination]
        arguments = "gputrace" if run.tracer == "python" else run.tracer, run.shape, target, str(run.rate), str(calls)
        command = [sys.executable, Path(__file__).with_name("contestants.py"), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            sys.exit(done.stderr)
        figures = json.loads(done.stdout.splitlines()[-1])
        if run.tracer not in ("wrapper", "floor", "untraced") and run.destination != "off":
            check_delivery(run, calls + warm_up_calls(calls), delivered(run, Path(directory), receiver), figures)
    return [figures[clock] / (2 if run.shape == "nested" else 1) for clock in CLOCKS]


def in_python(run):
    return run._replace(tracer="python")


def ratios(peer_us, us):
    return "".join(f"{theirs / ours:7.1f}" for theirs, ours in zip(peer_us, us, strict=True))


def times(us):
    return "".join(f"{each:8.2f}" for each in us)


def show_tasks(cases, others, us):
    """Print the table, and return how many targets were missed."""
    print(
        f"CPU time a task, on the calling thread and in the process. Devices are on the {simulator_kind()} simulator."
    )
    print(f"{'':38}{'µs':>16}{'the SDK, µs':>16}{'times less':>14}{'target':>12}{'no extension':>14}")
    missed = 0
    for title, ours, peer, targets in cases:
        reached = [theirs / own for theirs, own in zip(us[peer], us[ours], strict=True)]
        missed += (miss := any(ratio < (target or 0) for ratio, target in zip(reached, targets, strict=True)))
        wanted = "".join(f"{target or '':>6}" for target in targets)
        both = ratios(us[peer], us[ours]) + wanted + ratios(us[peer], us[in_python(ours)])
        print(f"{title:38}{times(us[ours])}{times(us[peer])}{both}{'  MISSED' * miss}")
    for title, run in others.items():
        print(f"{title:38}{times(us[run])}{times(us[SDK_SPAN])}{ratios(us[SDK_SPAN], us[run])}")
    return missed


def show_added(cases, us):
    print(f"\n{'CPU time added to the process':38}{'µs':>8}{'which is':>18}{'target':>18}{'no extension':>18}")
    missed = 0
    for case in cases:
        added_us, python_us = (us[run][1] - us[case.peer][1] for run in (case.ours, in_python(case.ours)))
        unit_us, unit = (us[SDK_SPAN][1], " SDK spans") if case is ITERATION else (us[case.peer][1] / 100, "%")
        missed += (miss := added_us / unit_us >= case.targets[1])
        cells = f"{added_us / unit_us:.2f}{unit}", f"under {case.targets[1]}{unit}", f"{python_us / unit_us:.2f}{unit}"
        print(f"{case.title:38}{added_us:8.1f}{''.join(f'{cell:>18}' for cell in cells)}{'  MISSED' * miss}")
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="cases whose title has this in it")
    options = parser.parse_args()
    tasks, added = ([case for case in cases if options.only in case.title] for cases in (TASKS, [*LOOPS, ITERATION]))
    others = {title: run for title, run in OTHERS.items() if options.only in title}
    runs = [run for case in tasks + added for run in (case.peer, case.ours, in_python(case.ours))]
    results = {run: [] for run in [SDK_SPAN, *runs, *others.values()]}
    receiver = Receiver()
    for _ in range(options.rounds):
        for run, figures in results.items():
            figures.append(measure(run, receiver))
    us = {run: [min(column) for column in zip(*figures, strict=True)] for run, figures in results.items()}
    sys.exit(bool(show_tasks(tasks, others, us) + show_added(added, us)))


if __name__ == "__main__":
    main()
