"""What timing costs on a real GPU: CuPy kernels untraced, under gputrace, and with an event pair and a synchronise.

Exits with 1 if gputrace left a task untimed. Without CuPy or a GPU it says so, and measures nothing.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import gpu_busy_thread

import gputrace
import gputrace.testing

KERNEL_NS = (10_000, 100_000, 1_000_000, 10_000_000)
ROUNDS = 5
SPIN = r"""
extern "C" __global__ void spin(long long duration_ns) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); } while (now - start < duration_ns);
}
"""


def loop_us(task, stream, tasks, finish=lambda: True):
    """Wall time for a task, with the device's and the exporter's work included."""
    started = time.perf_counter()
    for _ in range(tasks):
        task()
    stream.synchronize()
    assert finish()
    return (time.perf_counter() - started) / tasks * 1e6


def measure_loop(cupy, spin, kernel_ns, tasks):
    stream = cupy.cuda.get_current_stream()
    arguments = (cupy.int64(kernel_ns),)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    synchronised_ms = []

    def untraced():
        spin((1,), (1,), arguments)

    def synchronised():
        start.record()
        untraced()
        end.record()
        end.synchronize()
        synchronised_ms.append(cupy.cuda.get_elapsed_time(start, end))

    traced = gputrace.trace(model="spin")(untraced)
    with gputrace.testing.capture() as records:
        loop_us(traced, stream, tasks, lambda: gputrace.flush(60))
    gpu_ns = [record.gpu_ns for record in records if record.gpu_ns is not None]
    if len(gpu_ns) != tasks:
        sys.exit(f"only {len(gpu_ns)} of {tasks} tasks were timed")

    rounds = [
        (
            loop_us(untraced, stream, tasks),
            loop_us(traced, stream, tasks, lambda: gputrace.flush(60)),
            loop_us(synchronised, stream, tasks),
        )
        for _ in range(ROUNDS)
    ]
    plain, ours, idiom = map(statistics.median, zip(*rounds, strict=True))
    our_gpu, their_gpu = statistics.median(gpu_ns) / 1e3, statistics.median(synchronised_ms) * 1e3
    print(
        f"{kernel_ns / 1e3:9.0f} {plain:10.1f} {ours:10.1f} {ours / plain - 1:+7.1%} {idiom:10.1f} "
        f"{idiom / plain - 1:+7.1%} {our_gpu:12.1f} {their_gpu:12.1f}"
    )
    figures = {"kernel": kernel_ns / 1e3, "untraced": plain, "traced": ours, "synchronised": idiom}
    return figures | {"traced_gpu": our_gpu, "synchronised_gpu": their_gpu}


def measure_calls(cupy, spin):
    def compare(name, pause_s, has_target):
        ours, theirs = gpu_busy_thread.costs_us(cupy, cupy.cuda.get_current_stream(), pause_s)
        missed = "MISSED" * (has_target and ours > theirs)
        print(f"{name}: a task takes {ours:.1f} µs, and two of CuPy's events by hand {theirs:.1f} µs {missed}")
        return {"traced": ours, "by_hand": theirs}

    figures = {"alone": compare("alone", 0, False)}
    with gpu_busy_thread.busy_thread():
        figures["busy"] = compare("beside a busy thread, back to back", 0, True)
        figures["busy_spaced"] = compare("beside a busy thread, 0.5 ms apart", 0.0005, True)
    lag_s = gpu_busy_thread.polling_lag_s(
        lambda: cupy.cuda.Stream(non_blocking=True),
        lambda stream, seconds: spin((1,), (1,), (cupy.int64(seconds * 1e9),), stream=stream),
    )
    missed = "MISSED" * (lag_s > gpu_busy_thread.LONGEST_LAG_S)
    print(
        f"beside a busy thread, polling ends {lag_s * 1e3:.0f} ms after {gpu_busy_thread.RATE} tasks a second {missed}"
    )
    return figures | {"polling_lag": lag_s * 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write the figures, in microseconds, to this file")
    options = parser.parse_args()
    try:
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except Exception as error:
        print(f"Skipped: this needs CuPy and a GPU ({type(error).__name__}).")
        return
    spin = cupy.RawKernel(SPIN, "spin")
    print(f"{name}; µs a task, the median of {ROUNDS} rounds")
    print(f"{'kernel':>9} {'untraced':>10} {'gputrace':>18} {'event+sync':>18} {'our gpu':>12} {'their gpu':>12}")
    with cupy.cuda.Stream(non_blocking=True), tempfile.TemporaryDirectory() as directory:
        spin((1,), (1,), (cupy.int64(0),))
        gputrace.configure(export=f"file:{directory}")
        loops = [measure_loop(cupy, spin, ns, min(5000, 300_000_000 // ns)) for ns in KERNEL_NS]
        figures = {"gpu": name, "unit": "us", "loops": loops, **measure_calls(cupy, spin)}
        untimed = gputrace.stats()["untimed"]
        gputrace.shutdown()
    if options.json:
        options.json.write_text(json.dumps(figures))
    if untimed:
        sys.exit(f"{untimed} tasks were not timed")


if __name__ == "__main__":
    main()
