"""Five minutes of three programs, whose every figure can be worked out by hand, whole and as sampling leaves them.

The host `web` has these in each interval of 10 s, except in its outage, after which it is another pod and version:

| model, action    | count | ms: queue, prepare, exec, async | ms: gpu_wait, gpu, share | batch | waited behind    |
| embed, infer     |  64   | 1.2, 0.1, 0.5, 0.6   =  2.4     | 0.2, 0.8, 0.1            | 8     |                  |
| embed, infer     |  16   | 40,  0.1, 0.5, 0.6   = 41.2     | 0.2, 0.8, 0.4            | 2     | rerank for 38 ms |
| rerank, infer    |  10   | 4,   1,   5,   30    = 40       | 2,   32,  32             |       | tokenize for 3   |
| (none), tokenize |  10   | exec 6                          |                          |       |                  |
| GET /embed       |  32   | 4, of which 3 are work and the rest unknown                                          |
| GET /embed       |   8   | 45, of which 38 are in a queue and 7 work                                            |

In each burst 20 more tokenize tasks and 20 more quick requests fail, and 12 tasks are lost. In the stall, the only
GET /tokenize waits 39.5 s for a compilation, and its task as long behind a loader, which is reported as stuck.

The host `llm` has, in every interval, 8 generations of 101 tokens, whose first takes 300 ms, and whose gaps are 20 ms
but for one of 900; and 20 iterations, half of 8 generations and half of 2. Two of its processes read its GPU each
second, which is hot for one interval. The host `trainer` has 20 steps of 400 ms on each of two ranks, and one of 4 s.
"""

import dataclasses
import os

from gputrace.schema import causes
from gputrace.schema.causes import Cause
from gputrace.schema.record import Record

INTERVAL_S, INTERVALS = 10, 30
OUTAGE, BURSTS, STALL = range(10, 20), (3, 25), 1  # the stall ends in interval 5
WHERE = "app.py:41 in rerank"
MS = 10**6
CHOICES = {  # of the filters
    "host": {"web", "llm", "trainer"},
    "pod": {"api-0", "api-1"},
    "version": {"1.0", "2.0"},
    "model": {"embed", "rerank", "llm"},
    "action": {"infer", "tokenize", "generate"},
}

_WEIGHTS = {"embed": 4, "rerank": 2.5, "llm": 2, "GET /embed": 4, "train": 2}
_TIMES = ("queue_ns", "prepare_ns", "exec_ns", "async_ns", "gpu_wait_ns", "gpu_ns", "gpu_share_ns", "blocker_ns")
_GAPS = f"[[],[[[],[[99,{99 * 20 * MS}]]],[[],[[1,{900 * MS}]]]]]"


def _records(count, total_ms, **fields):
    """Alike but for their ids. They start at 0, and have no resource yet."""
    ids = [os.urandom(24).hex() for _ in range(count)]
    return [Record(each[:32], each[32:], 0, round(total_ms * MS), **fields) for each in ids]


def _tasks(count, model, action, *times_ms, **more):
    times = {field: round(ms * MS) for field, ms in zip(_TIMES, times_ms, strict=False) if ms}
    device = {"device": "cuda:0", "device_uuid": "GPU-web"} if "gpu_ns" in times else {}
    return _records(count, sum(times_ms[:4]), model=model, action=action, **times, **device, **more)


def _units(count, kind, action, times_ms, **more):
    total_ms, largest = sum(times_ms.values()), max(times_ms, key=times_ms.get)
    if total_ms >= 20:
        more |= {"cause_kind": largest.kind, "cause_name": largest.name, "cause_where": largest.where}
        more |= {"cause_ns": times_ms[largest] * MS}
    text = causes.to_text({cause: ms * MS for cause, ms in times_ms.items()})
    return _records(count, total_ms, kind=kind, action=action, causes=text, **more)


def _web(interval):
    quick, behind = {Cause("work"): 3, Cause("unknown"): 1}, {"blocker_model": "rerank", "blocker_action": "infer"}
    yield from _tasks(64, "embed", "infer", 1.2, 0.1, 0.5, 0.6, 0.2, 0.8, 0.1, batch_size=8)
    yield from _tasks(16, "embed", "infer", 40, 0.1, 0.5, 0.6, 0.2, 0.8, 0.4, 38, batch_size=2, **behind)
    yield from _tasks(10, "rerank", "infer", 4, 1, 5, 30, 2, 32, 32, 3, blocker_action="tokenize")
    yield from _tasks(10, None, "tokenize", 0, 0, 6)
    yield from _units(32, "request", "GET /embed", quick)
    yield from _units(8, "request", "GET /embed", {Cause("queue", "rerank/infer", WHERE): 38, Cause("work"): 7})
    if interval in BURSTS:
        yield from _tasks(20, None, "tokenize", 0, 0, 6, result="failed")
        yield from _units(20, "request", "GET /embed", quick, result="failed")
        yield from _records(1, 0, kind="loss", action="overflow", dropped=12)
    if interval == STALL:
        yield from _tasks(1, None, "tokenize", 39_500, 0, 6, 0, 0, 0, 0, 39_500, blocker_model="loader")
        yield from _units(1, "request", "GET /tokenize", {Cause("compile", "forward"): 39_500, Cause("work"): 6})
        for age_ms, waiting in ((5000, 1), (35_000, 19)):  # two reports of the same work
            stuck = {"model": "loader", "open_phase": "exec", "open_where": "app.py:7 in load", "stuck_on": "host"}
            yield Record("1" * 32, os.urandom(8).hex(), 0, age_ms * MS, kind="open", open_count=1, **stuck)
            queued = {"action": "tokenize", "open_phase": "queue", "open_count": waiting}
            yield Record("2" * 32, os.urandom(8).hex(), 0, age_ms * MS, kind="open", **queued)
    # No count may include these.
    yield from _records(1, 1000, kind="batch", model="embed", action="infer", exec_ns=1000 * MS, batch_size=64)
    yield from _records(1, 1000, kind="group", model="embed", action="infer")
    yield from _records(1, 0, kind="open", open_count=0)


def _llm(interval):
    tokens = {"output_tokens": 101, "first_token_ns": 300 * MS, "token_gap_max_ns": 900 * MS, "token_gaps": _GAPS}
    yield from _records(8, 3180, model="llm", action="generate", exec_ns=3180 * MS, **tokens)
    for size in (8, 2):
        yield from _records(10, 20, kind="iteration", model="llm", action="step", batch_size=size)
    reading = {"utilization_percent": 80, "memory_used_bytes": 30 * 10**9, "memory_total_bytes": 80 * 10**9}
    reading |= {"power_mw": 350_000, "clock_mhz": 1400, "device_processes": 2, "throttled_power_ns": 0}
    reading |= {"throttled_heat_ns": 250 * MS * (interval == STALL), "throttled_hardware_ns": 0}
    energy_mj = 10**12 + 340_000 * INTERVAL_S * interval
    yield from _records(20, 1000, kind="device", device_uuid="GPU-llm", energy_mj=energy_mj, **reading)


def _trainer(interval, rank):
    yield from _units(20, "step", "train", {Cause("data"): 300, Cause("forward"): 100}, step_number=1)
    if interval == STALL and rank == 1:
        yield from _units(1, "step", "train", {Cause("checkpoint", None, "train.py:9 in save"): 4000}, step_number=77)


def whole(service, start_ns):
    """Every record, with a weight of 1 where its kind has one."""
    records = []
    for interval in range(INTERVALS):
        pod = {"k8s.pod.name": f"api-{int(interval > OUTAGE[0])}", "service.version": f"{1 + (interval > OUTAGE[0])}.0"}
        programs = [({"host.name": "web"} | pod, _web(interval))] if interval not in OUTAGE else []
        programs += [({"host.name": "llm"}, _llm(interval))]
        programs += [({"host.name": "trainer", "gputrace.rank": rank}, _trainer(interval, rank)) for rank in (0, 1)]
        for resource, made in programs:
            resource["service.name"] = service
            for record in made:
                offset_ns = start_ns + (interval * INTERVAL_S + 1) * 10**9
                record.start_ns, record.end_ns, record.resource = offset_ns, offset_ns + record.end_ns, resource
                record.weight = 1.0 if record.kind in ("task", "request", "iteration", "step") else None
                records.append(record)
    return records


def sampled(records):
    """Exactly each model's share of what is alike, all failures and stalls, and the slow with a weight of 0."""
    found, credit = [], {}
    for record in records:
        weight = record.weight and _WEIGHTS.get(record.model or record.action)
        if not weight or record.result == "failed" or record.total_ns >= 4000 * MS:
            found.append(record)
            continue
        alike = (record.kind, record.model, record.total_ns, record.batch_size)
        credit[alike] = credit.get(alike, 0) + 1
        if credit[alike] >= weight:
            credit[alike] -= weight
            found.append(dataclasses.replace(record, weight=float(weight)))
        elif record.blocker_model or record.cause_kind == "queue":
            found.append(dataclasses.replace(record, weight=0.0, kept="slow"))
    return found
