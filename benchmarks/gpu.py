"""What timing costs on a real GPU: CuPy kernels untraced, under gputrace, and with an event pair and a synchronise.

Exits with 1 if gputrace left a task untimed. Without CuPy or a GPU it says so, and measures nothing.
"""

import statistics
import sys
import tempfile
import threading
import time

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


def measure(cupy, spin, kernel_ns, tasks, directory):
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

    gputrace.configure(export=f"file:{directory}")
    rounds = [
        (
            loop_us(untraced, stream, tasks),
            loop_us(traced, stream, tasks, lambda: gputrace.flush(60)),
            loop_us(synchronised, stream, tasks),
        )
        for _ in range(ROUNDS)
    ]
    gputrace.shutdown()
    plain, ours, idiom = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{kernel_ns / 1e3:9.0f} {plain:10.1f} {ours:10.1f} {ours / plain - 1:+7.1%} {idiom:10.1f} "
        f"{idiom / plain - 1:+7.1%} {statistics.median(gpu_ns) / 1e3:12.1f} "
        f"{statistics.median(synchronised_ms) * 1e3:12.1f}"
    )


def keep_busy(stop):
    while not stop.is_set():
        pass


def main():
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
        for kernel_ns in KERNEL_NS:
            measure(cupy, spin, kernel_ns, min(5000, 500_000_000 // kernel_ns), directory)
        print("beside a busy Python thread")
        stop = threading.Event()
        threading.Thread(target=keep_busy, args=[stop], daemon=True).start()
        measure(cupy, spin, 1_000_000, 50, directory)
        stop.set()


if __name__ == "__main__":
    main()
