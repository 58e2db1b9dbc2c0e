"""Serves 200 tasks, hangs its only worker with 19 waiting, and then obeys a line of standard input at a time."""

import ctypes
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gputrace


def load():
    time.sleep(600)


def serve(number):
    with gputrace.trace(model="embed\x1b[2J", action="[red]"):
        time.sleep(0.05 if number % 50 == 0 else 0.001)
        if number % 40 == 1:
            raise ValueError


for number in range(200):
    try:
        serve(number)
    except ValueError:
        continue
ThreadPoolExecutor(1, "gpu").submit(gputrace.trace(model="loader")(load))
waiting = [gputrace.enqueue(model="rerank") for _ in range(19)]
print("ready", flush=True)
for line in sys.stdin:
    if line == "hold the GIL\n":
        print("holding", flush=True)
        ctypes.PyDLL(None).sleep(600)
    elif line == "become a daemon\n":
        os.closerange(3, 100)
        own = [open(f"own-{number}", "w") for number in range(20)]  # noqa: SIM115
        print("closed", flush=True)
os._exit(0)
