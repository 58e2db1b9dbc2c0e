"""Make tasks in every way, and print what grew: python task_leaks.py TASKS"""

import gc
import json
import logging
import sys

from workload import Workload

import gputrace
from gputrace import native
from gputrace.core import sites
from gputrace.cuda.events import EventPool
from gputrace.probes import frames

from support import simulated_cuda

logging.getLogger("gputrace").addHandler(logging.NullHandler())
stream = simulated_cuda.load().stream()
SHARED = {"None": None, "True": True, "False": False, "task": sys.intern("task"), "stream": stream}
SETTINGS = {"instrument": "queues", "sample_rate": 0, "stall_after": "off", "stuck_after": "off"}  # they cache stacks
plain, timed = gputrace.trace(model="m")(int), gputrace.trace(model="m", stream=stream)(int)
nested = gputrace.trace(model="outer")(lambda: plain())


def held_after(tasks):
    gputrace.configure(**SETTINGS)
    workload = Workload(19, [stream])
    while gputrace.stats()["processed"] < tasks:
        for _ in range(100):
            workload.step()
            for call in (plain, nested) * 30 + (timed,) * 5:
                call()
            for _ in range(10):
                with gputrace.enqueue(model="m").exec():
                    pass
        assert gputrace.flush(60)
    del workload
    gputrace.shutdown()
    gputrace.configure(**SETTINGS)  # the last pipeline keeps some spans for blame
    plain()
    gputrace.shutdown()
    return count_held()


def count_held():
    """Bounded caches, which a longer run fills further, are left out. So are the events, which must all be back."""
    sites._sites.clear()
    for cached in gc.get_objects():
        if type(cached) is type(native.why_unused) and cached.__module__.startswith("gputrace.probes"):
            cached.cache_clear()
    for cell in [cell for each in vars(frames).values() for cell in getattr(each, "__closure__", None) or ()]:
        if type(cell.cell_contents) is dict:  # `gputrace top`, run by another test, may have had stacks read here
            cell.cell_contents.clear()
    [pool] = [each for each in gc.get_objects() if type(each) is EventPool]
    assert pool._created - len(pool._free) <= 3, "more are out than the clock keeps"
    sys._clear_type_cache()
    gc.collect()
    counts = {name: sys.getrefcount(each) for name, each in SHARED.items()}
    return counts | {"blocks": sys.getallocatedblocks() - pool._created}


before, after = held_after(50_000), held_after(int(sys.argv[1]))
print(json.dumps({name: after[name] - before[name] for name in before}))
