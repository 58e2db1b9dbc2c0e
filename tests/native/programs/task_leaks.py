"""Make tasks in every way, and print what grew: python task_leaks.py TASKS"""

import gc
import json
import logging
import sys

from workload import Workload

import gputrace
from gputrace.core import sites

from support import simulated_cuda

logging.getLogger("gputrace").addHandler(logging.NullHandler())
stream = simulated_cuda.load().stream()
SHARED = {"None": None, "True": True, "False": False, "()": (), "0": 0, "task": sys.intern("task"), "stream": stream}
SETTINGS = {"instrument": "queues", "sample_rate": 0, "stall_after": "off", "stuck_after": "off"}  # they cache stacks
plain, timed = gputrace.trace(model="m")(int), gputrace.trace(model="m", stream=stream)(int)
nested = gputrace.trace(model="outer")(lambda: plain())


def held_after(tasks):
    gputrace.configure(**SETTINGS)
    stream.launch(0.3)
    for _ in range(3000):  # behind that kernel, so that the pool of events is as large as it will need to be
        timed()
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
    sites._sites.clear()  # which a longer run fills further
    sys._clear_type_cache()
    gc.collect()
    return {"blocks": sys.getallocatedblocks()} | {name: sys.getrefcount(each) for name, each in SHARED.items()}


before, after = held_after(50_000), held_after(int(sys.argv[1]))
print(json.dumps({name: after[name] - before[name] for name in before}))
