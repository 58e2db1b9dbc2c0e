"""Begin the exec of a call. If its thread took items from a standard queue, their wait is its queue phase."""

from collections.abc import Mapping
from typing import Any

from gputrace.capture import device_timing
from gputrace.capture.batches import begin_batch
from gputrace.capture.labels import Labels, site_of
from gputrace.capture.placement import check_stream
from gputrace.capture.start import start
from gputrace.capture.task import handle_of
from gputrace.core.sites import Site
from gputrace.core.span import HOLD, Span, innermost
from gputrace.core.worker import this_thread
from gputrace.native.twins import bind, twin
from gputrace.queue_waits import consumers
from gputrace.queue_waits.consumers import Arrival


@twin
def begin_call(
    site: Site,
    labels: tuple[Any, ...],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    holds_executor: bool = True,
    in_coroutine: bool = False,
    hold: bool = False,
    /,
) -> Span:
    """Start a span, or a batch for several items, and enter its exec. The caller must `leave` it."""
    span = None
    if consumers.is_tracking and not hold:
        span = _begin_for_held(site, labels, args, kwargs, holds_executor, in_coroutine)
    if span is None:
        span = start(site, labels)
        if hold:
            _hold_open(span)
        span.enter(labels[-1], holds_executor, in_coroutine)
    if span.timings:
        try:
            check_stream(span, args, kwargs, labels[-1])
        except BaseException as error:  # Ctrl-C
            span.leave(error)
            raise
    return span


def _hold_open(span: Span) -> None:
    span.keep_open(HOLD)
    handle_of(span)  # if the program does not take the handle, its collection abandons the task


def _begin_for_held(
    site: Site,
    labels: tuple[Any, ...],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    holds_executor: bool,
    in_coroutine: bool,
) -> Span | None:
    if (consumer := consumers.with_items()) is None:
        return None
    given = Labels(site.model, site.action, *labels[2:])
    if not (waits := consumers.claim(site.label, given.size, args, kwargs)):
        return None
    span = _begin_for_items(waits, given, site.function, holds_executor, in_coroutine)
    consumer.work = span if len(waits) == 1 else consumer.work
    return span


def start_waited(labels: Labels, function: str | None, arrival: Arrival) -> Span:
    """Start the task of an item whose wait has been measured."""
    with_parent = labels if labels.parent is not None else (*labels[:9], arrival.parent, None)
    span = start(site_of(labels, function), with_parent)
    span.enqueued_ns, span.dequeued_ns = arrival.enqueued_ns, arrival.dequeued_ns
    if arrival.inferred:
        span.queue_inferred = span.detailed = True
    return span


def release_worker_loop() -> None:
    """Take this thread from a pool task that turns out to be a worker's loop, so that its work takes the blame."""
    worker = this_thread.current[1]
    loop: Any = worker.holder
    if loop is not None and loop.automatic and loop.kind == "task":
        worker.holder, loop.holds_executor, loop.outermost = None, False, False
        device_timing.stop_timing(loop)
        if (scope := innermost.get()) is not None and scope is loop:  # nor are all its requests one trace
            innermost.set(scope.outer)


def _begin_for_items(
    waits: list[Arrival], labels: Labels, function: str | None, holds_executor: bool, in_coroutine: bool
) -> Span | None:
    thread, worker = this_thread.current
    release_worker_loop()
    if labels.pool is None and labels.executor is None:
        if waits[0].pool is not None:
            labels = labels._replace(pool=waits[0].pool)
        elif worker.pool is not None:  # the other threads of its pool do not serve this queue
            labels = labels._replace(executor=waits[0].executor or thread.name)
    if len(waits) > 1:
        member = labels._replace(size=None, attributes=None, after=None)
        members = [start_waited(member, function, arrival) for arrival in waits]
        return begin_batch(members, labels, function, False, holds_executor, in_coroutine)
    span = start_waited(labels, function, waits[0])
    span.enter(labels.stream, holds_executor, in_coroutine)
    return span


bind(consumers=consumers, begin_for_held=_begin_for_held, hold_open=_hold_open, check_stream=check_stream)
