"""A workload whose every figure can be worked out by hand, as a whole and as sampling would leave it.

| model, action   | tasks | ms: queue, prepare, exec, async | ms: gpu_wait, gpu, share | batch | waited behind    |
| embed, infer    |  360  | 1.2, 0.1, 0.5, 0.6   =  2.4     | 0.2, 0.8, 0.1            | 8     |                  |
| embed, infer    |   40  | 40,  0.1, 0.5, 0.6   = 41.2     | 0.2, 0.8, 0.4            | 2     | rerank for 38 ms |
| rerank, infer   |  100  | 4,   1,   5,   30    = 40       | 2,   32,  32             |       | tokenize for 3   |
| (none), tokenize|   20  | exec 6, and 5 of them fail      |                          |       |                  |
"""

import dataclasses
import os

from gputrace.schema.record import Record

_KINDS = (
    (360, "embed", "infer", (1.2, 0.1, 0.5, 0.6, 0.2, 0.8, 0.1, None), {"batch_size": 8}),
    (40, "embed", "infer", (40, 0.1, 0.5, 0.6, 0.2, 0.8, 0.4, 38), {"batch_size": 2, "blocker_model": "rerank"}),
    (100, "rerank", "infer", (4, 1, 5, 30, 2, 32, 32, 3), {"blocker_action": "tokenize"}),
    (15, None, "tokenize", (None, None, 6), {}),
    (5, None, "tokenize", (None, None, 6), {"result": "failed"}),
)
_FIELDS = ("queue_ns", "prepare_ns", "exec_ns", "async_ns", "gpu_wait_ns", "gpu_ns", "gpu_share_ns", "blocker_ns")


def _ids():
    return {"trace_id": os.urandom(16).hex(), "span_id": os.urandom(8).hex()}


def every_task(service, start_ns):
    resource = {"service.name": service}
    tasks = []
    for count, model, action, times_ms, more in _KINDS:
        times = {field: round(ms * 1e6) for field, ms in zip(_FIELDS, times_ms, strict=False) if ms}
        end_ns = start_ns + sum(times.get(field, 0) for field in _FIELDS[:4])
        labels = {"model": model, "action": action, "device": "cuda:0" if model else None} | more
        labels |= {"blocker_action": "infer"} if "blocker_model" in more else {}
        shared = {"start_ns": start_ns, "end_ns": end_ns, "resource": resource, "weight": 1.0}
        tasks += [Record(**_ids(), **shared, **times, **labels) for _ in range(count)]
    return tasks


def sampled(service, start_ns):
    """One embed in 4 and one rerank in 2.5, among spans that no count may include. The last is the slowest task."""
    records = []
    for at, task in enumerate(every_task(service, start_ns)):
        weight, is_sampled = {"embed": (4.0, at % 4 == 0), "rerank": (2.5, at % 5 < 2), None: (1.0, True)}[task.model]
        if is_sampled:
            records.append(dataclasses.replace(task, weight=weight))
        elif task.blocker_model:
            records.append(dataclasses.replace(task, weight=0.0, kept="slow"))
    first = records[0]
    frame = {"start_ns": start_ns, "end_ns": start_ns + 10**10, "resource": first.resource}
    slowest = {"queue_ns": 900_000_000, "end_ns": start_ns + 901_200_000, "weight": 0.0, "kept": "slow"}
    return [
        *records,
        Record(**_ids(), **frame, kind="batch", model="embed", action="infer", exec_ns=10**10, batch_size=64),
        Record(**_ids(), **frame, kind="group", model="embed", action="infer"),
        Record(**_ids(), **frame, kind="loss", action="buffer", dropped=12),
        dataclasses.replace(first, **_ids(), **slowest),
    ]
