"""gputrace under load, on its default settings. Each case is a process of its own: python load.py [CASE]"""

import compileall
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import gputrace

RATE = 20_000
SUSTAINED_TASKS = 5_000_000


@gputrace.trace(model="resnet50", action="infer")
def task():
    pass


def memory_mb(field="VmRSS"):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024 / 1e6


def paced(work, tasks, rate):
    """Call `work(number)` at the rate, in bursts of a millisecond or two. Returns the rate reached."""
    started = time.perf_counter()
    for number in range(tasks):
        work(number)
        if not number % 20 and (early := started + number / rate - time.perf_counter()) > 0:
            time.sleep(early)
    return tasks / (time.perf_counter() - started)


def all_exported(tasks):
    delivered, stats = gputrace.flush(), gputrace.stats()
    return delivered and stats["exported"] == stats["processed"] == tasks


def burst(directory):
    gputrace.configure(export=f"file:{directory}")
    threads = [threading.Thread(target=lambda: [task() for _ in range(25_000)]) for _ in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    met = all_exported(200_000)
    return f"a burst of 200,000 from 8 threads: {gputrace.stats()['dropped']} dropped", met


def sustained(directory):
    """Half the tasks are plain, and half have a model name and a key that never recur."""
    gputrace.configure(export=f"file:{directory}", max_disk="off")
    phases = gputrace.phases(model=lambda number: f"model-{number}", key=lambda number: number)
    submit, run = phases.enqueue(lambda number: None), phases.exec(lambda number: None)
    samples = []

    def work(number):
        if number % 2:
            submit(number), run(number)
        else:
            task()
        if not number % 10_000:
            samples.append(memory_mb())

    rate = paced(work, SUSTAINED_TASKS, RATE)
    fifth = len(samples) // 5
    early, late = statistics.median(samples[fifth : 2 * fifth]), statistics.median(samples[-fifth:])
    met = all_exported(SUSTAINED_TASKS) and late < early + 10 and rate > 0.99 * RATE
    return (
        f"{SUSTAINED_TASKS:,} at {rate:,.0f} a second, endless names and keys: {gputrace.stats()['dropped']} dropped, "
        f"memory {early:.0f} MB in the second fifth and {late:.0f} MB in the last"
    ), met


def stalled(_):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        gputrace.configure(export=f"otlp:http://127.0.0.1:{silent.getsockname()[1]}", exit_timeout=0)
        paced(lambda _: task(), 500_000, RATE)
        stats, peak = gputrace.stats(), memory_mb("VmHWM")
    met = peak < 200 and stats["waiting"] + stats["dropped"] == 500_000
    return f"a stalled destination: peak {peak:.0f} MB, {stats['waiting']:,} waiting, {stats['dropped']:,} dropped", met


def slices(directory):
    """The CPU time of our threads between two of their waits. Writes release the GIL too, so this is an upper bound."""
    from gputrace.process import thread_ids, threads

    lengths, last = [], threading.local()

    def ending_a_slice(wait):
        def timed(*args):
            if hasattr(last, "ns") and thread_ids.on_own_thread():
                lengths.append(time.thread_time_ns() - last.ns)
            result = wait(*args)
            last.ns = time.thread_time_ns()
            return result

        return timed

    threads.pause, threads.Wakeup.wait = ending_a_slice(threads.pause), ending_a_slice(threads.Wakeup.wait)
    gputrace.configure(export=f"file:{directory}")
    paced(lambda _: task(), 200_000, 10_000)
    p99_ms = statistics.quantiles(lengths, n=100)[98] / 1e6
    return f"a slice of background work at 10,000 a second: p99 {p99_ms:.2f} ms", all_exported(200_000) and p99_ms < 1


def loop(directory):
    """Each task burns 1 ms of its own thread's CPU holding the GIL, so that all background work delays the loop."""

    def seconds(function, calls):
        started = time.perf_counter()
        for _ in range(calls):
            function()
        return time.perf_counter() - started

    def spin():
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass

    traced, slowdowns, calls = gputrace.trace(model="m")(spin), [], 2000
    for _ in range(7):
        untraced_s = seconds(spin, calls)
        gputrace.configure(export=f"file:{directory}")
        traced_s = seconds(traced, calls)
        flushing = time.perf_counter()
        if not all_exported(calls):
            return "a loop of 1 ms tasks lost some", False
        slowdowns.append((traced_s + time.perf_counter() - flushing) / untraced_s - 1)
        gputrace.shutdown()
    slowdown = statistics.median(slowdowns)
    return f"a loop of 1 ms tasks, export included: {slowdown:.2%} slower", slowdown < 0.01


def importing(_):
    def milliseconds(module):
        source = f"import time; at = time.perf_counter(); import {module}; print(time.perf_counter() - at)"
        return 1e3 * float(subprocess.check_output([sys.executable, "-c", source]))

    compileall.compile_dir(gputrace.__path__[0], quiet=1)  # as pip did for the SDK
    pairs = [(milliseconds("gputrace"), milliseconds("opentelemetry.sdk.trace")) for _ in range(11)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return f"import gputrace: {ours:.0f} ms, against {theirs:.0f} ms for opentelemetry.sdk.trace", ours < theirs


CASES = {case.__name__: case for case in (importing, burst, slices, loop, stalled, sustained)}

if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(max(subprocess.run([sys.executable, __file__, name]).returncode for name in CASES))
    with tempfile.TemporaryDirectory() as scratch:
        figure, target_met = CASES[sys.argv[1]](scratch)
        gputrace.shutdown()
    print(figure + ("" if target_met else "  MISSED"))
    sys.exit(not target_met)
