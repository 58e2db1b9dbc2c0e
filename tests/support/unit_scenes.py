"""Recordings of requests and groups, made by hand. Times are in milliseconds."""

from gputrace.schema.causes import Cause, to_text

from support.scenes import EPOCH_NS, MS, span

LOOP = Cause("event_loop", "Rerank/forward", "app.py:41 in rerank_route")
WORK = Cause("work", "embed/infer")


def request(at, took, causes=None, **fields):
    text = causes and to_text({cause: time * MS for cause, time in causes.items()})
    defaults = {"kind": "request", "model": None, "action": "GET /embed", "causes": text}
    return span(at * MS, end_ns=EPOCH_NS + (at + took) * MS, **defaults | fields)


def group(at, took, **fields):
    return request(at, took, **{"kind": "group", "model": "pipeline", "action": None, "weight": None} | fields)


def under(parent, child, through=None):
    child.trace_id, child.parent_span_id = parent.trace_id, through or parent.span_id
    return child


def task(at, queue=0, run=0, **fields):
    return span(at * MS, queue * MS, run * MS, **fields)


def service(slow=None, count=200, took=500, **fields):
    """Requests of 4 ms that each run a task, of which the last two are slow if they have causes."""
    records = []
    for number in range(count):
        is_slow = slow and number >= count - 2
        outer = request(number * 1000, took if is_slow else 4, slow if is_slow else None, **fields)
        records += [outer, under(outer, task(number * 1000 + 1, run=3))]
    return records
