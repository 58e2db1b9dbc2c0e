"""Device timing on a simulated driver: its accuracy, its driver calls, and its cost to a loop of 1 ms tasks.

It uses the strict simulator where that is present, and the tests' small one otherwise. Exits with 1 on a miss.
"""

import importlib.util
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gpu_busy_thread

import gputrace

from support import simulated_cuda
from support.device_checks import calls_for_one_task, run_task, timed_tasks

ROUNDS, TASKS = 9, 1000


def report(name, figure, target, is_met):
    print(f"{name:44} {figure:>10}   target {target:14} {'' if is_met else 'MISSED'}")
    return is_met


def accuracy(stream, state, backlog_s):
    with timed_tasks() as records:
        truths = {}
        for number in range(200):
            stream.launch(backlog_s)
            truths[str(number)] = run_task(stream, 0.002, model=str(number))
            stream.synchronize()
    errors = {"gpu": [], "gpu_wait": [], "the span's end": []}
    for task in records:
        entered, start, end = truths[task.model]
        errors["gpu"].append(task.gpu_ns - (end - start))
        errors["gpu_wait"].append(task.gpu_wait_ns - (start - entered))
        errors["the span's end"].append(task.total_ns - (end - entered))
    medians = {name: statistics.median(map(abs, values)) / 1e3 for name, values in errors.items()}
    return [
        report(f"{state}: median error of {name}", f"{us:.1f} µs", "200 µs", us <= 200) for name, us in medians.items()
    ]


def one_ms_loop(simulator, stream):
    """Each task waits for its own kernel, so nothing that tracing costs can hide behind the device's work."""

    def task():
        _, end_ns = stream.launch(0.001)
        while time.monotonic_ns() < end_ns:  # holding the GIL, which is the worst case for background work
            pass

    def seconds(work):
        started = time.perf_counter()
        for _ in range(TASKS):
            work()
        assert gputrace.flush(60)
        return time.perf_counter() - started

    traced = gputrace.trace(model="m", stream=stream)(task)
    seconds(traced)
    created, recorded = simulator.counter("cuEventCreate"), simulator.counter("cuEventRecord")
    plain, ours = zip(*((seconds(task), seconds(traced)) for _ in range(ROUNDS)), strict=True)
    created = simulator.counter("cuEventCreate") - created
    assert simulator.counter("cuEventRecord") - recorded >= 2 * ROUNDS * TASKS
    slowdown = statistics.median(ours) / statistics.median(plain) - 1
    return [
        report("events created once warm", created, "0", created == 0),
        report("a loop of 1 ms tasks, export included", f"{slowdown:+.2%}", "under 3%", slowdown < 0.03),
    ]


def beside_a_busy_thread(simulator, kind):
    lag_s = gpu_busy_thread.polling_lag_s(simulator.stream, lambda stream, seconds: stream.launch(seconds))
    is_met = lag_s <= gpu_busy_thread.LONGEST_LAG_S
    met = [report("busy thread: polling's lag at 2,000 a second", f"{lag_s * 1e3:.0f} ms", "150 ms", is_met)]
    if kind != "strict" or not importlib.util.find_spec("cupy"):
        print("Skipped: the comparison with CuPy's events needs CuPy and the strict simulator.")
        return met
    cupy = simulated_cuda.strict_module("cupy_on_sim").install(simulator)
    with gpu_busy_thread.busy_thread():
        for name, pause_s in (("back to back", 0), ("0.5 ms apart", 0.0005)):
            ours, theirs = gpu_busy_thread.costs_us(cupy, cupy.cuda.Stream(non_blocking=True), pause_s)
            met.append(
                report(f"busy thread: a task, {name}", f"{ours:.0f} µs", f"CuPy's {theirs:.0f} µs", ours <= theirs)
            )
    return met


def main():
    kind = "small" if simulated_cuda.why_unavailable("strict") else "strict"
    if reason := simulated_cuda.why_unavailable(kind):
        print(f"Skipped: {reason}.")
        return 0
    print(f"On the {kind} simulator, whose calls cost less than a real driver's")
    simulator = simulated_cuda.load(kind)
    stream = simulator.stream()
    met = accuracy(stream, "idle", 0) + accuracy(stream, "backlogged", 0.003)
    with tempfile.TemporaryDirectory() as directory:
        gputrace.configure(export=f"file:{directory}")
        calls = min(calls_for_one_task(simulator, stream) for _ in range(20))
        met.append(report("driver calls a task on the calling thread", calls, "at most 8", calls <= 8))
        met += one_ms_loop(simulator, stream)
        met += beside_a_busy_thread(simulator, kind)
        gputrace.shutdown()
    harm = simulator.counter("syncs") + simulator.counter("violations")
    met.append(report("synchronising or unsafe calls", harm, "0", harm == 0))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
