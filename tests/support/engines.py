"""The steps of an engine loop, for tests to put in any order. Sleeps stand for a device."""

import time

import gputrace


def request(prompt=8, model="llm", **labels):
    return gputrace.enqueue(model=model, action="generate", size=prompt, **labels)


def step(tasks, seconds=0.0, sizes=None, tokens=None, **labels):
    """Run one iteration, after which `tokens`, or else all its tasks, produce one. Returns its length in ns."""
    began = time.monotonic_ns()
    with gputrace.iteration(tasks, sizes=sizes, **{"model": "llm", "action": "step"} | labels):
        if seconds:
            time.sleep(seconds)
    took = time.monotonic_ns() - began
    for task in tasks if tokens is None else tokens:
        task.token()
    return took


def decode(tasks, count, seconds=0.002):
    for _ in range(count):
        step(tasks, seconds)


def complete(*tasks):
    for task in tasks:
        task.complete()


def of_kind(records, kind):
    return [record for record in records if record.kind == kind]
