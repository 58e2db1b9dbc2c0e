"""How much tracing slows a loop of 10 ms steps, beside `torch.profiler` on the same loop."""

import json
import statistics
import subprocess
import sys
import tempfile

import gputrace
from gputrace.readers.recording import Recording

LOOP = """
import contextlib, json, sys, time, torch
torch.set_num_threads(1)

class Net(torch.nn.Sequential):
    def forward(self, x):
        until = time.perf_counter() + 0.009
        time.sleep(0.008)  # stands for a device; the rest keeps the sleep's lateness out of the step
        while time.perf_counter() < until:
            pass
        return super().forward(x)

net = Net(*[torch.nn.Linear(32, 32) for _ in range(4)])
optimizer, times = torch.optim.SGD(net.parameters(), lr=0.01), []
loader = torch.utils.data.DataLoader(torch.randn(8 * int(sys.argv[2]), 32), 8)
with torch.profiler.profile() if sys.argv[1] == "torch.profiler" else contextlib.nullcontext():
    for x in loader:
        net(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
print(json.dumps((times[-1] - times[100]) / (len(times) - 101)))
"""
STEPS, ROUNDS, TARGET = 600, 5, 0.01


def step_s(tracer):
    with tempfile.TemporaryDirectory() as directory:
        run = [sys.executable, "-m", "gputrace", "run", "-o", directory, "--"] * (tracer == "gputrace")
        command = [*run, sys.executable, "-c", LOOP, tracer, str(STEPS)]
        seconds = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        if run:
            assert (
                sum(record.kind == "step" for record in Recording([directory]))
                == len(gputrace.load(directory))
                == STEPS
            )
    return seconds


def main():
    results = {"untraced": [], "gputrace": [], "torch.profiler": []}
    for _ in range(ROUNDS):
        for tracer, seconds in results.items():
            seconds.append(step_s(tracer))
    usual = {tracer: statistics.median(seconds) for tracer, seconds in results.items()}
    for tracer, seconds in usual.items():
        print(f"{tracer:16}{seconds * 1e3:7.3f} ms a step {seconds / usual['untraced'] - 1:+8.2%}")
    missed = usual["gputrace"] / usual["untraced"] - 1 >= TARGET
    print(f"The target is under {TARGET:.0%}.{'  MISSED' * missed}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
