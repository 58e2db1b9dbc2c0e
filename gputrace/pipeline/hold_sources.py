"""The table of what emits holds in a running process, and of when a task waits for each kind of resource."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

from gputrace.core.holds import Hold, Resource, Shares
from gputrace.core.span import Span

Wait = tuple[Hashable, int, int]  # the name of a resource or a pool, and when the wait began and ended
Members = Mapping[Hashable, Collection[Span]]  # of batches, by worker and start


class LiveSource(NamedTuple):
    """One kind of resource. `holds` is given spans, the members of those that are batches, and the time now."""

    holds: Callable[[list[Span], Members, int], list[Hold]]
    wait: Callable[[Span], Wait | None]


def _cause(span: Span, members: Collection[Span]) -> Shares:
    if not members or any(span.site.label):
        return ((span.site.label, 1.0),)
    return tuple((label, count / len(members)) for label, count in Counter(m.site.label for m in members).items())


def _executor_holds(spans: list[Span], members_of: Members, now_ns: int) -> list[Hold]:
    holds: list[Hold] = []
    last: Span | None = None  # most spans have the resource and the cause of the one before
    for span in spans:
        if not span.outermost or (worker := span.worker) is None or (started_ns := span.started_ns) is None:
            continue
        if last is None or span.site is not last.site or worker is not last.worker or span.executor != last.executor:
            resource: Resource = span.executor, (pool := span.pool()) and ("pool", pool), worker.thread_id
            last, own_cause = span, _cause(span, ())
        start_ns, cause = span.dequeued_ns or started_ns, own_cause
        if span.kind == "batch" and (members := members_of.get((worker, started_ns))):
            start_ns, cause = min([member.dequeued_ns or started_ns for member in members]), _cause(span, members)
        holds.append((resource, start_ns, span.completed_ns or now_ns, cause, span))
    return holds


def _executor_wait(task: Span) -> Wait | None:
    if not task.enqueued_ns or not (until_ns := task.dequeued_ns or task.started_ns or task.ended_ns):
        return None
    name = ("pool", pool) if (pool := task.pool()) else task.executor or task.site.executor
    return name, task.enqueued_ns, until_ns


def _stream_holds(spans: list[Span], members_of: Members, now_ns: int) -> list[Hold]:
    holds: list[Hold] = []
    site = stream = device = None
    for span in spans:
        if (gpu := span.device) is None:
            continue
        if span.site is not site or gpu.stream != stream or gpu.device_uuid != device:
            site, stream, device = span.site, gpu.stream, gpu.device_uuid
            resource, own_cause = ((device, stream), None, None), _cause(span, ())
        start_ns, cause = gpu.start_ns, own_cause
        if span.started_ns is not None and span.started_ns > start_ns:  # as its record has it
            start_ns = span.started_ns
        if span.kind == "batch":
            cause = _cause(span, members_of.get((span.worker, span.started_ns), ()))
        holds.append((resource, start_ns, start_ns + gpu.gpu_ns, cause, span))
    return holds


def _stream_wait(task: Span) -> Wait | None:
    gpu = task.device
    return ((gpu.device_uuid, gpu.stream), task.started_ns, gpu.start_ns) if gpu and task.started_ns else None


SOURCES = (LiveSource(_executor_holds, _executor_wait), LiveSource(_stream_holds, _stream_wait))
