"""CPU time for a step of `gputrace.flow`, beside a standard pool's; and what tracing adds to a Dask task."""

import importlib.util
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import gputrace
from gputrace.flow import Executor, push_next

CALLS, ROUNDS = 5000, 5


def cost_us(work):
    def once():
        started = time.process_time()
        work()
        gputrace.flush()
        return (time.process_time() - started) / CALLS * 1e6

    return min(once() for _ in range(ROUNDS))


def submit_all(kind):
    with kind(1) as executor:
        for _ in range(CALLS):
            executor.submit(int)


def chain():
    def step(left):
        if left > 1:
            push_next(step, left - 1)

    with Executor(1) as executor:
        executor.submit(step, CALLS)


def graph():
    with Executor(1) as executor:
        future = executor.submit(int)
        for _ in range(CALLS - 1):
            future = executor.after(future).submit(int)


def main():
    cases = {"flow submit": lambda: submit_all(Executor), "flow push_next": chain, "flow after": graph}
    print(f"{'':24}{'off':>10}{'on, to a file':>16}")
    print(f"{'ThreadPoolExecutor':24}{cost_us(lambda: submit_all(ThreadPoolExecutor)):7.1f} µs")
    if importlib.util.find_spec("dask") is not None:
        import dask.local

        tasks = {f"task-{number}": (int,) for number in range(CALLS)}
        cases["Dask, synchronous"] = lambda: dask.local.get_sync(tasks, list(tasks))
    off = {name: cost_us(work) for name, work in cases.items()}
    with tempfile.TemporaryDirectory() as directory:
        gputrace.configure(export=f"file:{directory}", instrument="dask")
        for name, work in cases.items():
            print(f"{name:24}{off[name]:7.1f} µs{cost_us(work):13.1f} µs")
        exported = gputrace.stats()["exported"]
        gputrace.shutdown()
    if exported != CALLS * ROUNDS * len(cases):
        raise SystemExit(f"{exported:,} tasks were written, not {CALLS * ROUNDS * len(cases):,}")


if __name__ == "__main__":
    main()
