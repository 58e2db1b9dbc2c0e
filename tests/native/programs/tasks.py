"""Print the records of random programs, with numbers for their ids and without their times: python tasks.py STEPS"""

import dataclasses
import gc
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

from support import sanitizers

sanitizers.load_if_asked()

from workload import Workload

import gputrace
import gputrace.testing

from support import simulated_cuda

# These depend on how long things took.
TIMED = ("resource", "thread_id", "blocker_", "cause", "token_gap", "iteration_periods", "prefill", "time_", "stall")


def shown(record, number_of):
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    fields["links"] = [(number_of(link.trace_id), number_of(link.span_id), link.relation) for link in record.links]
    fields |= {name: number_of(fields[name]) for name in ("trace_id", "span_id", "parent_span_id", "stream")}
    if record.kind == "batch":  # which `capture` may be shown before its members have made it sampled
        del fields["trace_state"]
    present = {name: value for name, value in fields.items() if value is not None and not name.startswith(TIMED)}
    return {name: name.endswith("_ns") or value for name, value in present.items()}


gc.disable()  # so that a handle in a cycle is abandoned at the same point on both paths
logging.getLogger("gputrace").addHandler(logging.NullHandler())
simulator = simulated_cuda.load()
workload = Workload(19, [simulator.stream(), simulator.stream(), simulator.default_stream()])
gputrace.configure(instrument="queues,futures")
numbers = {None: None}
with gputrace.testing.capture() as records:
    for _ in range(int(sys.argv[1])):
        workload.step()
    with ThreadPoolExecutor(1) as pool:  # a second consumer of the queues, and functions that are tasks already
        for _ in range(int(sys.argv[1]) // 5):
            pool.submit(workload.random.choice([workload.by_queue, gputrace.trace(workload.body)])).exception()
    del workload
    gc.collect()
for record in sorted(records, key=lambda record: record.start_ns):
    print(shown(record, lambda digits: numbers.setdefault(digits, len(numbers))))
