"""Recordings of training loops and of profiled ranks, made by hand. Times are in milliseconds."""

import random

from gputrace.schema.causes import Cause, to_text

from support.scenes import EPOCH_NS, MS, span
from support.unit_scenes import under

AUGMENT = Cause("code", "augment", "train.py:12 in augment")


def of_rank(rank, **fields):
    """The fields of a span in a rank, eight to a host, or else in a lone process."""
    resource = {"host.name": f"node-{(rank or 0) // 8}", "process.pid": 100 + (rank or 0)}
    return {"resource": resource | ({} if rank is None else {"gputrace.rank": rank}), **fields}


def step(number, at, host, device=(), rank=None, stored=None, weight=1.0):
    """A step and its children. `host` gives causes and their lengths, in order; `device` the start and length of the
    stream's work for some of them."""
    times = {Cause(cause) if isinstance(cause, str) else cause: round(took * MS) for cause, took in host.items()}
    causes = to_text({Cause(kind): took * MS for kind, took in stored.items()} if stored else times)
    now = start = round(at * MS)
    fields = of_rank(rank, kind="step", model=None, action="train", step_number=number, causes=causes, weight=weight)
    records = [span(start, end_ns=EPOCH_NS + start + sum(times.values()), **fields)]
    for cause, took in times.items():
        if cause.kind not in ("code", "device"):
            fields = {"kind": "part", "model": None, "action": cause.kind, "holds_executor": False, "weight": None}
            if cause.kind == "forward":
                fields = {"model": "Net", "action": "forward", "weight": weight}
            if cause.kind in device:
                began, gpu = (round(each * MS) for each in device[cause.kind])
                wait = start + began - now
                fields |= {"device": f"cuda:{(rank or 0) % 8}", "stream": "7", "gpu_wait_ns": wait, "gpu_ns": gpu}
                fields["tail"] = max(0, wait + gpu - took)
            records.append(under(records[0], span(now, run=took, **of_rank(rank, **fields))))
        now += took
    return records


def loop(host, device=(), steps=20, **options):
    return [each for n in range(steps) for each in step(n + 1, n * sum(host.values()), host, device, **options)]


def job(ranks, delay, wait_in="collective", steps=20, skew=0, cause=AUGMENT, **options):
    """Ranks that each spend `delay(rank, step)` on a cause, and then wait for the last in a collective that blocks the
    host, or in the stream's `forward` or `backward`. Each host's clock is `skew` ahead of the one before."""
    at = 0
    for number in range(1, steps + 1):
        delays = [delay(rank, number) for rank in range(ranks)]
        for rank, own in enumerate(delays):
            wait = max(delays) - own
            if wait_in == "collective":
                host, device = {cause: own, "forward": 10, "backward": 20, "collective": wait + 1}, ()
            else:
                host, forward = {cause: own, "forward": 1, "backward": 1, "device": wait + 29}, wait_in == "forward"
                device = {"forward": (own, 10 + wait * forward)}
                device["backward"] = (own + 10 + wait * forward, 21 + wait * (not forward))
            yield from step(number, at + rank // 8 * skew, host, device, rank, **options)
        at += max(delays) + 31


def late(rank, by=20, jitter=1):
    chance = random.Random(1)
    return lambda own, _: by * (own == rank) + chance.uniform(0, jitter)


def kernel(at, took, role="compute", name="gemm", operator="aten::mm", stream="7", rank=None, queue=0):
    attributes = {"kernel.role": role, "kernel.name": name, "kernel.operator": operator}
    fields = {"executor": f"stream {stream}", "device": f"cuda:{rank or 0}", "stream": stream, "result": "unknown"}
    fields |= {"model": operator, "action": name, "gpu_ns": took * MS, "attributes": attributes}
    return span((at - queue) * MS, queue * MS, took * MS, **of_rank(rank, **fields))


def host_range(at, took, kind, rank=None):
    fields = {"kind": "part", "model": None, "action": kind, "executor": None, "thread_id": None}
    return span(at * MS, run=took * MS, **of_rank(rank, holds_executor=False, weight=None, **fields))
