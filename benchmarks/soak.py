"""Threads, forks, a flapping collector and live changes of settings. Each task is accounted for, in flat memory."""

import argparse
import contextlib
import itertools
import json
import os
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


def account(made, directory):
    gputrace.shutdown()
    (directory / f"{os.getpid()}.account").write_text(json.dumps({"made": made.total(), **gputrace.stats()}))


def service(directory, url, seconds):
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
            account(own, directory)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        time.sleep(1)
        memory.append(memory_mb())
    [thread.join() for thread in threads]
    gputrace.flush(60)
    account(made, directory)
    print(json.dumps(memory))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds, receiver, received = parser.parse_args().seconds, Receiver(), Counter()

    def collect():
        received.update(
            s.span_id for s in receiver.take_spans() if any(a.key == "gputrace.weight" for a in s.attributes)
        )

    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        command = [sys.executable, __file__, "service", scratch, receiver.url, str(seconds)]
        process, started = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log), time.monotonic()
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
        on_disk = sum(path.read_bytes().count(b'"gputrace.weight"') for path in Path(scratch, "spans").glob("*.jsonl"))

    made, totals = sum(each["made"] for each in accounts), {"file": Counter(), "otlp": Counter()}
    for each in accounts:
        for name, counts in each["destinations"].items():
            totals[name.partition(":")[0]].update(counts)
    print(f"{made:,} tasks in {len(accounts)} processes over {seconds:.0f} s")
    met = True
    for name, found in (("file", on_disk), ("otlp", len(received))):
        counts = totals[name]
        met &= found == counts["exported"] == made - counts["sampled_out"] - counts["dropped"]
        print(f"{name}: {found:,} found; " + ", ".join(f"{count:,} {what}" for what, count in counts.items()))
    fifth = len(memory) // 5
    early, late = statistics.median(memory[fifth : 2 * fifth]), statistics.median(memory[-fifth:])
    print(f"memory: {early:.0f} MB in the second fifth, {late:.0f} MB in the last")
    sys.exit(None if met and late < early + 10 else "MISSED")


if __name__ == "__main__":
    service(*sys.argv[2:]) if sys.argv[1:2] == ["service"] else main()
