"""Take tasks of many shapes through the writer and the encoders, and print what grew: python leaks.py TASKS"""

import contextlib
import gc
import itertools
import json
import sys
from pathlib import Path

import gputrace
from gputrace.exporters.encoding.document import Documents
from gputrace.exporters.encoding.otlp_json import JsonSpans
from gputrace.exporters.encoding.otlp_protobuf import ProtobufSpans
from gputrace.exporting import Exporter, Outcome

MODEL, TENANT = "a model", "a tenant"
SHARED = {"None": None, "True": True, "the model": MODEL, "the tenant": TENANT}


class Discarding(Exporter):
    """It encodes in each format by turns."""

    encoders = itertools.cycle([kind(phase_spans=True) for kind in (ProtobufSpans, JsonSpans, Documents)])

    def __init__(self, address, settings):
        pass

    def encode(self, records):
        return next(self.encoders).encode(records)

    def send(self, items):
        return Outcome()


@gputrace.trace(model=MODEL)
def plain():
    pass


@gputrace.trace(model=MODEL, action="outer")
def nested():
    for _ in range(10):
        plain()


def one_of_each(number):
    """1,000 tasks."""
    for _ in range(967):
        plain()
    nested()
    with gputrace.trace(model=MODEL, action_id=number) as task:
        task.set(tenant=TENANT, rows=number, share=number / 7, shape=(1, number))
        task.mark("halfway")
    with gputrace.batch([gputrace.enqueue(model=MODEL, size=2) for _ in range(4)]):
        plain()
    with gputrace.group(model=MODEL), contextlib.suppress(KeyError), gputrace.trace(model=MODEL):
        nested()
        raise KeyError(number)
    with gputrace.step():
        plain()
    tasks = [gputrace.enqueue(model=MODEL) for _ in range(3)]
    with gputrace.iteration(tasks):
        tasks[0].token()
    for task in tasks:
        task.complete()


def trace(tasks):
    gputrace.configure(export="discarding", stall_after="off")  # or its caches of frames fill by chance
    for number in range(tasks // 1000):
        one_of_each(number)
    assert gputrace.flush(120) and gputrace.stats()["exported"] == tasks
    gputrace.shutdown()


def held_after(tasks):
    trace(tasks)
    trace(0)  # a new pipeline, or what the last one keeps for blame, which is bounded, would hide a small leak
    gc.collect()
    (sys._clear_type_cache if sys.version_info < (3, 13) else sys._clear_internal_caches)()
    return {"blocks": sys.getallocatedblocks()} | {name: sys.getrefcount(each) for name, each in SHARED.items()}


Path("discarding-1.dist-info").mkdir()
Path("discarding-1.dist-info/METADATA").write_text("Name: discarding\n")
Path("discarding-1.dist-info/entry_points.txt").write_text("[gputrace.exporters]\ndiscarding = __main__:Discarding\n")
sys.path.append(".")
trace(40_000)  # which fills the caches, of the interpreter too
before, after = held_after(20_000), held_after(int(sys.argv[1]))
print(json.dumps({name: after[name] - before[name] for name in before}))
