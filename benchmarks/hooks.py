"""What each hook of `gputrace run` adds to a call, in CPU time of the whole process, writing to a file included.

It runs the same loops with and without the wrapper. There is no target: it exits with 1 only if a task was lost.
"""

import asyncio
import importlib.util
import json
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

CALLS, ROUNDS = 2000, 7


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


def loops():
    """Each loop's name, the loop, and the tasks that one call of it makes."""
    yield "--trace target", repeated(target), 1
    yield "queue.Queue, put and get, no work", through(queue.Queue()), 0
    yield "queue.SimpleQueue, put and get, no work", through(queue.SimpleQueue()), 0
    yield "asyncio.Queue, put and get, no work", through_asyncio, 0
    yield "queue.Queue into a target, by identity", through(queue.Queue(), target), 1
    yield "queue.Queue into a target, inferred", through(queue.Queue(), lambda item: target()), 1
    with ThreadPoolExecutor(1) as threads:
        yield "ThreadPoolExecutor", in_pool(threads), 1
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


def measure():
    flush = getattr(sys.modules.get("gputrace"), "flush", lambda: None)
    costs, tasks = {}, 0
    for name, loop, tasks_a_call in loops():
        rounds = []
        for _ in range(ROUNDS):
            started = time.process_time()
            loop()
            flush()
            rounds.append((time.process_time() - started) / CALLS * 1e6)
        costs[name] = min(rounds)
        tasks += round(tasks_a_call * CALLS * ROUNDS)
    print(json.dumps([costs, tasks]))


def main():
    import gputrace

    def measured(*wrapper):
        command = [*wrapper, sys.executable, __file__, "--measure"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    with tempfile.TemporaryDirectory() as directory:
        flags = ["-o", directory, "--cupy-kernels", "--trace", "__main__:target"]
        bare, _ = measured()
        traced, expected = measured(sys.executable, "-m", "gputrace", "run", *flags, "--")
        recorded = len(gputrace.load(directory))
    print(f"{'CPU a call, in µs':42} {'plain':>8} {'traced':>8} {'added':>8}")
    added = {name: traced[name] - bare[name] for name in bare}
    for name, cost in added.items():
        print(f"{name:42} {bare[name]:8.2f} {traced[name]:8.2f} {cost:8.2f}")
    if "CuPy kernel" not in bare:
        print("The CuPy kernel hook was not measured: it needs a GPU.")
    print(f"{recorded:,} of {expected:,} tasks were recorded.")
    return recorded != expected


if __name__ == "__main__":
    sys.exit(measure() if "--measure" in sys.argv else main())
