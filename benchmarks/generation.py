"""What an iteration of 256 tasks with a token for each adds to the whole process, and what a generation keeps.

The target for an iteration is in overhead.py. Run with no arguments. It starts itself again for each measurement.
"""

import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

TASKS, TOKENS, ROUNDS = 256, 512, 3


def engine(gputrace, iterations, tasks_at_once=TASKS, step_s=0.01, has_prompts=False):
    """Keep the batch full. With prompts, a task joins whenever one leaves, as in a real engine."""
    step = TOKENS // tasks_at_once
    tasks = [gputrace.enqueue(model="llm", action="generate", size=20) for _ in range(tasks_at_once)]
    for number in range(iterations):
        sizes = [1] * tasks_at_once
        if has_prompts and number % step == 0:
            tasks.pop(0).complete()
            tasks.append(gputrace.enqueue(model="llm", action="generate", size=20))
            sizes[-1] = 20
        with gputrace.iteration(tasks, sizes=sizes, model="llm", action="step"):
            time.sleep(step_s)
        for task in tasks:
            task.token()
    for task in tasks:
        task.complete()


class Untraced:
    """The same loop with calls that do nothing, whose cost is the program's own."""

    def enqueue(self, **_):
        return self

    def iteration(self, *_, **__):
        return self

    __enter__ = complete = lambda self: None
    __exit__ = lambda self, *_: None  # noqa: E731
    token = int


def cpu_us(case, directory):
    import gputrace

    iterations = TOKENS
    gputrace.configure(export=f"file:{directory}", phase_spans=False)
    traced = Untraced() if case == "untraced" else gputrace
    engine(traced, 100)
    gputrace.flush()
    process, thread = time.process_time(), time.thread_time()
    engine(traced, iterations, has_prompts=case == "joining")
    thread = time.thread_time() - thread
    assert gputrace.flush()
    process = time.process_time() - process
    if case != "untraced":
        tokens = sum(task.output_tokens or 0 for task in gputrace.load(directory))
        assert tokens == TASKS * (iterations + 100), tokens
    return [1e6 * seconds / iterations for seconds in (thread, process)]


def held_bytes(tokens, directory):
    """What one open generation holds once the writer has caught up."""
    import gputrace

    gputrace.configure(export=f"file:{directory}")
    tasks = [gputrace.enqueue(model="llm") for _ in range(64)]
    tracemalloc.start()
    for _ in range(int(tokens)):
        with gputrace.iteration(tasks):
            pass
        for task in tasks:
            task.token()
    gputrace.flush()
    before = tracemalloc.get_traced_memory()[0]
    while tasks:
        tasks.pop().complete()
    gputrace.flush()
    return (before - tracemalloc.get_traced_memory()[0]) / 64


def recorded_bytes(tasks, directory):
    import gputrace

    gputrace.configure(export=f"file:{directory}", phase_spans=False)
    engine(gputrace, 1000, int(tasks), 0.001)
    gputrace.shutdown()
    return sum(path.stat().st_size for path in Path(directory).iterdir())


def measure(function, argument):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, function.__name__, str(argument), directory]
        return json.loads(subprocess.check_output(command))


def main():
    cases = {"untraced": [], "decoding": [], "joining": []}
    for _ in range(ROUNDS):
        for case, results in cases.items():
            results.append(measure(cpu_us, case))
    least = {case: [min(column) for column in zip(*results, strict=True)] for case, results in cases.items()}
    added = {case: [a - b for a, b in zip(us, least["untraced"], strict=True)] for case, us in least.items()}
    print(f"CPU that an iteration of {TASKS} tasks adds, in µs    engine's thread  whole process")
    for case, title in (("decoding", "all decoding"), ("joining", "a prompt joins every other iteration")):
        print(f"{title:<50}{added[case][0]:>16.0f}{added[case][1]:>15.0f}")
    short, long = (measure(held_bytes, tokens) for tokens in (100, 10_000))
    print(f"Ending a generation frees {short:,.0f} bytes after 100 tokens, and {long:,.0f} after 10,000.")
    few, many = (measure(recorded_bytes, tasks) for tasks in (1, TASKS))
    print(f"1,000 iterations take {few:,} bytes on disk with one task, and {many:,} with {TASKS}.")
    sys.exit(many > 3 * few)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))) if sys.argv[1:] else main()
