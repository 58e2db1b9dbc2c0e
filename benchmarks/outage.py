"""What a destination's trouble costs: a 20 s outage at 1,000 tasks a second, and a receiver that never answers.

Each traced program runs in a process of its own, against a stub receiver in this one. Exits with 1 on a miss.
"""

import json
import logging
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gputrace

OUTAGE_S, MARGIN_S, RATE = 20, 2, 1000
STALL_TASKS, STALL_RATE, MOST_MB = 300_000, 20_000, 200


def serve(url, tasks, rate, patience_s):
    """The traced program: queued tasks of four models, with an attribute each, at a steady rate."""
    logging.basicConfig(format="    %(message)s")
    gputrace.configure(export=f"otlp:{url}", exit_timeout=0)
    started = time.monotonic()
    for number in range(tasks):
        with gputrace.enqueue(model=f"model{number % 4}", action="infer", attributes={"row": number}).exec():
            pass
        if number % 50 == 0:
            time.sleep(max(0, started + number / rate - time.monotonic()))
    gputrace.flush(patience_s)
    (figures,) = gputrace.stats()["destinations"].values()
    print(json.dumps(figures | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}))


def start(*arguments):
    return subprocess.Popen([sys.executable, __file__, json.dumps(arguments)], stdout=subprocess.PIPE)


def outage(receiver):
    def go_down():
        receiver.always = 503
        receiver.drop_connections()
        time.sleep(OUTAGE_S)
        receiver.always = None

    tasks = (OUTAGE_S + 2 * MARGIN_S) * RATE
    program = start(receiver.url, tasks, RATE, 30)
    threading.Timer(MARGIN_S, go_down).start()
    figures = json.loads(program.communicate()[0])
    arrived = len({span.span_id for span in receiver.tasks})
    print(f"{OUTAGE_S} s outage at {RATE:,} tasks/s: {arrived:,} of {tasks:,} arrived, {figures['dropped']} dropped")
    return arrived == figures["exported"] == tasks


def stall(receiver):
    receiver.always = "hang"
    figures = json.loads(start(receiver.url, STALL_TASKS, STALL_RATE, 0.1).communicate()[0])
    print(
        f"stalled receiver, {STALL_TASKS:,} tasks: {figures['waiting']:,} held and {figures['dropped']:,} dropped,"
        f" in {figures['peak_mb']:.0f} MB at most (target {MOST_MB})"
    )
    return figures["peak_mb"] < MOST_MB and figures["waiting"] + figures["dropped"] == STALL_TASKS


def main():
    from support.receivers import OtlpStub  # not in the traced programs, whose memory is measured

    met = True
    # A child's peak memory starts from its parent's, which grows when it decodes spans: so the stall goes first.
    for scenario in (stall, outage):
        with OtlpStub() as receiver:
            if not scenario(receiver):
                print("MISSED")
                met = False
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(serve(*json.loads(sys.argv[1])) if sys.argv[1:] else main())
