"""The table of what emits holds in a running process, and of when a task waits for each kind of resource."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from gputrace.core.holds import Hold, Shares
from gputrace.core.span import Span

Wait = tuple[Hashable, int, int]  # the name of a resource or a pool, and when the wait began and ended


class LiveSource(NamedTuple):
    """One kind of resource. `hold` is given a span, its members if it is a batch, and the end to assume if it runs."""

    hold: Callable[[Span, Collection[Span], int], Hold | None]
    wait: Callable[[Span], Wait | None]


def _cause(span: Span, members: Collection[Span]) -> Shares:
    if not members or any(span.site.label):
        return ((span.site.label, 1.0),)
    return tuple((label, count / len(members)) for label, count in Counter(m.site.label for m in members).items())


def _executor_hold(span: Span, members: Collection[Span], now_ns: int) -> Hold | None:
    if not span.outermost or span.worker is None or (started_ns := span.started_ns) is None:
        return None
    start_ns = min([m.dequeued_ns or started_ns for m in members]) if members else span.dequeued_ns or started_ns
    resource = span.executor, (pool := span.pool()) and ("pool", pool), span.worker.thread_id
    return Hold(resource, start_ns, span.completed_ns or now_ns, _cause(span, members), span)


def _executor_wait(task: Span) -> Wait | None:
    until_ns = task.dequeued_ns or task.started_ns or task.ended_ns
    name = ("pool", pool) if (pool := task.pool()) else task.executor or task.site.executor
    return (name, task.enqueued_ns, until_ns) if task.enqueued_ns and until_ns else None


def _stream_hold(span: Span, members: Collection[Span], now_ns: int) -> Hold | None:
    if (gpu := span.device) is None:
        return None
    start_ns = max(gpu.start_ns, span.started_ns or 0)  # as its record has it
    resource = (gpu.device_uuid, gpu.stream), None, None
    return Hold(resource, start_ns, start_ns + gpu.gpu_ns, _cause(span, members), span)


def _stream_wait(task: Span) -> Wait | None:
    gpu = task.device
    return ((gpu.device_uuid, gpu.stream), task.started_ns, gpu.start_ns) if gpu and task.started_ns else None


SOURCES = (LiveSource(_executor_hold, _executor_wait), LiveSource(_stream_hold, _stream_wait))
