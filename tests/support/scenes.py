"""Recordings made by hand or by a small simulation, for the timeline and the HTML report."""

import dataclasses
import itertools
import random

from gputrace.schema.causes import Cause, to_text
from gputrace.schema.record import Link, Record

EPOCH_NS = 1_790_000_000_123_456_789
US, MS = 1000, 1_000_000
_numbers = itertools.count(1)


def process(pid=100, host="node-a"):
    return {"service.name": "api", "host.name": host, "process.pid": pid}


_PROCESS = process()


def span(at, queue=None, run=None, tail=None, **fields):
    """A task enqueued `at` ns into the recording, with these queue, exec and async phases."""
    number = next(_numbers)
    ran = {"executor": "worker", "thread_id": 1, "holds_executor": True} if run is not None else {}
    total = (queue or 0) + (fields.get("prepare_ns") or 0) + (run or 0) + (tail or 0)
    defaults = {
        "resource": _PROCESS,
        "model": "embed",
        "action": "infer",
        "weight": 1.0,
        "end_ns": EPOCH_NS + at + total,
    }
    return Record(
        trace_id=f"{number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}",
        span_id=f"{number:016x}",
        start_ns=EPOCH_NS + at,
        queue_ns=queue,
        exec_ns=run,
        async_ns=tail,
        **defaults | ran | fields,
    )


def on_stream(wait, gpu, run, stream="7"):
    """The fields of a task whose device work outlasts its exec."""
    where = {"device": "cuda:0", "device_uuid": "GPU-0", "stream": stream}
    return where | {"gpu_wait_ns": wait, "gpu_ns": gpu, "gpu_share_ns": gpu, "tail": max(0, wait + gpu - run)}


def batch(arrivals, start, run, **fields):
    """A batch, then its members."""
    fields["batch_size"] = len(arrivals)
    whole = span(start, run=run, **fields | {"kind": "batch", "weight": None, "gpu_share_ns": None})
    if "gpu_ns" in fields:
        fields["gpu_share_ns"] = fields["gpu_ns"] // len(arrivals)
    link = Link(whole.trace_id, whole.span_id, "batch")
    members = [span(at, start - at, run, links=(link,), **fields) for at in arrivals]
    whole.links = tuple(Link(member.trace_id, member.span_id, "member") for member in members)
    return [whole, *members]


def gpu_server(tasks, seed=1):
    """About `tasks` requests to two workers that share a stream. A rare, heavy model holds up the others."""
    chance = random.Random(seed)
    mix = {"embed": (60, 500 * US), "classify": (36, 900 * US), "rerank": (1, 24 * MS)}
    shares = [share for share, _ in mix.values()]
    now, stream_free, worker_free = 0, 0, {"worker-0": 0, "worker-1": 0}
    while tasks > 0:
        (model,) = chance.choices(list(mix), shares)
        arrivals = []
        for _ in range(min(tasks, chance.choice((1, 1, 2, 2, 3, 4, 8)) if model == "embed" else 1)):
            now += int(chance.expovariate(1 / (1100 * US))) + 1
            arrivals.append(now)
        tasks -= len(arrivals)
        worker = min(worker_free, key=worker_free.get)
        start = max(now, worker_free[worker]) + 20 * US
        gpu = int(mix[model][1] * chance.lognormvariate(0, 0.25))
        run, wait = gpu // 3 + 100 * US, max(0, stream_free - start) + 5 * US
        worker_free[worker], stream_free = start + run, start + wait + gpu
        fields = {"model": model, "executor": worker, "pool": "workers", "thread_id": int(worker[-1])}
        fields |= on_stream(wait, gpu, run)
        if model == "embed":
            yield from batch(arrivals, start, run, **fields)
        else:
            failure = {"result": "failed", "error_type": "ValueError"} if chance.random() < 0.004 else {}
            yield span(now, start - now, run, **fields | failure)


MARKUP = '</script><!--<img src=x onerror=alert(1)>"{{7*7}}'


def stuck_behind(model, then=0):
    """Thirty tasks queue behind one 300 ms exec of `model`, which follows a short one. `then` more do not wait."""
    waiting = [span((110 + n) * MS, 290 * MS, MS) for n in range(30)]
    waiting += [span((430 + n) * MS, 0, MS) for n in range(then)]
    return [span(0, run=60 * MS, model="early"), span(100 * MS, run=300 * MS, model=model), *waiting]


def markup_everywhere():
    names = {"executor": MARKUP, "pool": MARKUP, "device": MARKUP, "stream": MARKUP, "gpu_wait_ns": 5, "gpu_ns": 9}
    records = [dataclasses.replace(record, **names) for record in stuck_behind(MARKUP, then=100)]
    causes = to_text({Cause("lock", MARKUP, MARKUP): 90 * MS})
    records.append(span(0, kind="request", action=MARKUP, end_ns=EPOCH_NS + 90 * MS, causes=causes))
    return [*records, *batch([0, 1], 70 * MS, MS, action=MARKUP), span(0, kind="loss", dropped=2, action=MARKUP)]
