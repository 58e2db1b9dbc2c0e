"""Threads, forks, a flapping collector and live changes of settings. Each task is accounted for, in flat memory.

It runs twice: freely, and under a CPU quota with bursts, where tasks are lost and must be in `loss` spans.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from load import memory_mb
from receiver import Receiver

import gputrace

SETTINGS = [
    'sample_rate = 1\nflush_interval = "200ms"',
    'sample_rate = "10%"\nkeep_slow = "p99"',
    'sample_rate = "embed=1/3,*=1"\nkeep_errors = false',
    "sample_rate = not valid",
]


def serve(stop, made):
    """Batches, groups, failures and abandoned tasks, at about 1,000 tasks a second."""
    for number in itertools.count():
        if stop():
            return
        with gputrace.group(model="request", action_id=number):
            tasks = [gputrace.enqueue(model="embed", size=1, attributes={"n": number}) for _ in range(3)]
        with contextlib.suppress(ValueError), gputrace.batch(tasks[: 2 if number % 50 == 0 else 3]):
            with gputrace.trace(model=f"layer-{number % 5000}"):
                time.sleep(0.004)
            if number % 30 == 0:
                raise ValueError(number)
        made[threading.get_ident()] += 4


def burst(made, count):
    call = gputrace.trace(model="burst")(lambda: None)
    for _ in range(count):
        call()
    made[threading.get_ident()] += count


def throttle(process, share):
    """Let the service and its children run for that share of every 100 ms, as a container's quota does."""
    with contextlib.suppress(ProcessLookupError):
        while process.returncode is None:
            os.killpg(process.pid, signal.SIGSTOP)
            time.sleep(0.1 * (1 - share))
            os.killpg(process.pid, signal.SIGCONT)
            time.sleep(0.1 * share)


def account(made, directory):
    gputrace.shutdown()
    (directory / f"{os.getpid()}.account").write_text(json.dumps({"made": made.total(), **gputrace.stats()}))


def service(directory, url, seconds, burst_size):
    directory, made, memory = Path(directory), Counter(), []
    settings = directory / "settings.toml"
    settings.write_text(SETTINGS[0])
    export = [f"file:{directory}/spans", f"otlp:{url}"]
    gputrace.configure(export=export, settings_file=settings, phase_spans=False, max_disk="off")
    until = time.monotonic() + float(seconds)
    threads = [threading.Thread(target=serve, args=(lambda: time.monotonic() > until, made)) for _ in range(4)]
    [thread.start() for thread in threads]
    for round_ in itertools.takewhile(lambda _: time.monotonic() < until, itertools.count()):
        settings.write_text(SETTINGS[round_ % len(SETTINGS)])
        if not (pid := os.fork()):
            own, child_until = Counter(), time.monotonic() + 0.5
            serve(lambda: time.monotonic() > child_until, own)  # noqa: B023 (it is called at once)
            burst(own, int(burst_size))
            account(own, directory)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        time.sleep(1)
        memory.append(memory_mb())
    [thread.join() for thread in threads]
    gputrace.flush(60)
    account(made, directory)
    print(json.dumps(memory))


def soak(seconds, quota):
    """Run the service on `quota` of the time, print the counts, and return whether they are right."""
    receiver, received = Receiver(), Counter()

    def collect():
        received.update(
            s.span_id for s in receiver.take_spans() if any(a.key == "gputrace.weight" for a in s.attributes)
        )

    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        command = [
            sys.executable,
            __file__,
            "service",
            scratch,
            receiver.url,
            str(seconds),
            "150000" if quota < 1 else "0",
        ]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, start_new_session=True)
        started = time.monotonic()
        if quota < 1:
            threading.Thread(target=throttle, args=(process, quota), daemon=True).start()
        while process.poll() is None:
            receiver.up = (time.monotonic() - started) % 15 < 10
            collect()
            time.sleep(0.1)
        collect()
        log.seek(0)
        if "Traceback" in (errors := log.read()) or process.returncode:
            sys.exit(errors)
        memory = json.loads(process.stdout.read())
        accounts = [json.loads(path.read_text()) for path in Path(scratch).glob("*.account")]
        on_disk = in_loss_spans = 0
        for content in map(Path.read_bytes, Path(scratch, "spans").glob("*.jsonl")):
            on_disk += content.count(b'"gputrace.weight"')
            in_loss_spans += sum(map(int, re.findall(rb'"gputrace.dropped","value":{"intValue":"(\d+)"', content)))

    made, totals = sum(each["made"] for each in accounts), {"file": Counter(), "otlp": Counter()}
    for each in accounts:
        for name, counts in each["destinations"].items():
            totals[name.partition(":")[0]].update(counts)
    print(f"{made:,} tasks in {len(accounts)} processes over {seconds:.0f} s, running {quota:.0%} of the time")
    print(f"file: {in_loss_spans:,} in loss spans")
    met = in_loss_spans == totals["file"]["dropped"]
    for name, found in (("file", on_disk), ("otlp", len(received))):
        counts = totals[name]
        met &= counts["exported"] == made - counts["sampled_out"] - counts["dropped"]
        # A collector may have taken a request whose answer exit could not wait for.
        met &= counts["exported"] <= found <= counts["exported"] + (counts["dropped"] if name == "otlp" else 0)
        print(f"{name}: {found:,} found; " + ", ".join(f"{count:,} {what}" for what, count in counts.items()))
    fifth = max(len(memory) // 5, 1)
    early, late = statistics.median(memory[fifth : 2 * fifth]), statistics.median(memory[-fifth:])
    print(f"memory: {early:.0f} MB in the second fifth, {late:.0f} MB in the last")
    return met and late < early + 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="for each run")
    parser.add_argument("--quota", type=float, nargs="+", default=[1, 0.1], help="the share of the time in each run")
    options = parser.parse_args()
    missed = [quota for quota in options.quota if not soak(options.seconds, quota)]
    sys.exit("MISSED" if missed else None)


if __name__ == "__main__":
    service(*sys.argv[2:]) if sys.argv[1:2] == ["service"] else main()
