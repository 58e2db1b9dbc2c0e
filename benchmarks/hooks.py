"""What each hook of `gputrace run` adds to a call, in CPU time of the whole process, writing to a file included.

It runs the same loops with and without the wrapper. Those with a target also run under the first release. Rounds
alternate between the versions, and a figure is the least of its rounds. It exits with 1 if a target was missed or a
task was lost.
"""

import asyncio
import importlib.util
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from first_release import first_release

CALLS, REPEATS, ROUNDS = 2000, 5, 5
COMPARED = ("queue.Queue into a target, by identity", "queue.Queue into a target, inferred", "ThreadPoolExecutor")
MOST_SHARE = 1 / 3  # of what the first release adds to those


class Request:
    def __init__(self):
        self.model, self.payload = "net", bytearray(8)


def target(request=None):
    pass


def plain():
    pass


def through(inbox, then=lambda item: None):
    def call():
        inbox.put_nowait(Request())
        then(inbox.get_nowait())

    return repeated(call)


def repeated(call):
    def loop():
        for _ in range(CALLS):
            call()

    return loop


def through_asyncio():
    async def main():
        inbox = asyncio.Queue()
        for _ in range(CALLS):
            await inbox.put(Request())
            await inbox.get()

    asyncio.run(main())


def in_pool(pool):
    return lambda: [future.result() for future in [pool.submit(plain) for _ in range(CALLS)]]


def compared_loops():
    """Each loop's name, the loop, and the tasks that one call of it makes."""
    yield COMPARED[0], through(queue.Queue(), target), 1
    yield COMPARED[1], through(queue.Queue(), lambda item: target()), 1
    with ThreadPoolExecutor(1) as threads:
        yield COMPARED[2], in_pool(threads), 1


def other_loops():
    yield "--trace target", repeated(target), 1
    yield "queue.Queue, put and get, no work", through(queue.Queue()), 0
    yield "queue.SimpleQueue, put and get, no work", through(queue.SimpleQueue()), 0
    yield "asyncio.Queue, put and get, no work", through_asyncio, 0
    with ProcessPoolExecutor(1) as processes:
        yield "ProcessPoolExecutor, in the submitter", in_pool(processes), 1
    if importlib.util.find_spec("torch"):
        import torch

        layer, x = torch.nn.Identity(), torch.ones(1, 4)
        layers = torch.nn.Sequential(*[layer] * CALLS)
        yield "torch.nn.Module, outermost", repeated(lambda: layer(x)), 1
        yield "torch.nn.Module, inside another", lambda: layers(x), 1 / CALLS
    if importlib.util.find_spec("cupy"):
        import cupy

        kernel = cupy.ElementwiseKernel("T x", "T y", "y = x", "copy")
        try:
            array = cupy.ones(1)
        except Exception:
            return
        yield "CuPy kernel", repeated(lambda: kernel(array)), 1


def measure(loops):
    flush = getattr(sys.modules.get("gputrace"), "flush", lambda: None)
    costs, tasks = {}, 0
    for name, loop, tasks_a_call in loops:
        rounds = []
        for _ in range(REPEATS):
            started = time.process_time()
            loop()
            flush()
            rounds.append((time.process_time() - started) / CALLS * 1e6)
        costs[name] = min(rounds)
        tasks += round(tasks_a_call * CALLS * REPEATS)
    print(json.dumps([costs, tasks]))


def measured(loops, wrapper=(), package=None):
    """The costs and the number of tasks, from a new process. It has the installed gputrace, or that in `package`."""
    environment = os.environ | {"PYTHONPATH": str(package or ""), "PYTHONDONTWRITEBYTECODE": ""}
    command = [*wrapper, sys.executable, __file__, loops]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout)


def traced(loops, package=None):
    import gputrace

    with tempfile.TemporaryDirectory() as directory:
        flags = ["-o", directory, "--trace", "__main__:target", *["--cupy-kernels"] * (loops == "others")]
        command = [sys.executable, "-P", "-m", "gputrace", "run", *flags, "--"]
        costs, expected = measured(loops, command, package)
        if (recorded := len(gputrace.load(directory))) != expected:
            sys.exit(f"Only {recorded:,} of {expected:,} tasks were recorded by {package or 'this version'}.")
    return costs


def main():
    with tempfile.TemporaryDirectory() as directory:
        package = first_release(Path(directory))
        rounds = [
            (measured("compared")[0], traced("compared"), traced("compared", package) if package else {})
            for _ in range(ROUNDS)
        ]
    bare, today, first = (
        {name: min(costs[name] for costs in own) for name in own[0]} for own in zip(*rounds, strict=True)
    )
    bare, today = bare | measured("others")[0], today | traced("others")
    shares = {name: (today[name] - bare[name]) / (first[name] - bare[name]) for name in first}
    print(
        f"{'CPU a call, in µs':42}{'plain':>8}{'traced':>8}{'added':>8}{'first release':>15}{'share':>7}{'target':>8}"
    )
    for name, cost in today.items():
        row = f"{name:42}{bare[name]:8.2f}{cost:8.2f}{cost - bare[name]:8.2f}"
        if name in shares:
            row += f"{first[name] - bare[name]:15.2f}{shares[name]:7.2f}{MOST_SHARE:8.2f}"
            row += "  MISSED" * (shares[name] > MOST_SHARE)
        print(row)
    if not package:
        print("The first release is not compared, as this is no clone with its history.")
    if "CuPy kernel" not in bare:
        print("The CuPy kernel hook was not measured: it needs a GPU.")
    print("Every task was recorded.")
    return any(share > MOST_SHARE for share in shares.values())


if __name__ == "__main__":
    sys.exit(measure({"compared": compared_loops, "others": other_loops}[sys.argv[1]]()) if sys.argv[1:] else main())
