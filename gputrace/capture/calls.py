"""Begin the exec of a call. If its thread took items from a standard queue, their wait is its queue phase."""

from collections.abc import Mapping
from typing import Any

from gputrace.capture import device_timing
from gputrace.capture.batches import begin_batch
from gputrace.capture.labels import Labels
from gputrace.capture.placement import check_stream
from gputrace.capture.start import start
from gputrace.capture.task import handle_of
from gputrace.core.recursion import check_room
from gputrace.core.sites import Site, site_for
from gputrace.core.span import HOLD, Span, innermost, set_innermost
from gputrace.core.worker import this_thread
from gputrace.native.twins import bind, twin
from gputrace.queue_waits import consumers
from gputrace.queue_waits.consumers import Arrival, Consumer

_FRAMES_TO_END = 3  # beyond this call and that check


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
    check_room(_FRAMES_TO_END)
    span = None
    if consumers.is_tracking and not hold and (consumer := consumers.with_items()) is not None:
        span = _begin_for_held(consumer, site, labels, args, kwargs, holds_executor, in_coroutine)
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
    consumer: Consumer,
    site: Site,
    labels: tuple[Any, ...],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    holds_executor: bool,
    in_coroutine: bool,
) -> Span | None:
    if not (waits := consumer.claim(site.label, labels[6], args, kwargs)):
        return None
    if len(waits) > 1:
        return _begin_for_all(waits, site, labels, holds_executor, in_coroutine)
    release_worker_loop()
    span = consumer.work = start_waited(_site_of_work(site, waits[0]), labels, waits[0])
    span.enter(labels[-1], holds_executor, in_coroutine)
    return span


def _begin_for_all(
    waits: list[Arrival], site: Site, labels: tuple[Any, ...], holds_executor: bool, in_coroutine: bool
) -> Span | None:
    release_worker_loop()
    site = _site_of_work(site, waits[0])
    given = Labels(site.model, site.action, site.model_version, site.executor, site.pool, *labels[5:])
    member = given._replace(size=None, attributes=None, after=None)
    members = [start_waited(site, member, arrival) for arrival in waits]
    return begin_batch(members, given, site.function, False, holds_executor, in_coroutine)


def _site_of_work(site: Site, first: Arrival) -> Site:
    """Work for a queue's items runs in the pool of that queue's consumers, unless it names a place of its own."""
    if site.pool is not None or site.executor is not None:
        return site
    thread, worker = this_thread.current
    if first.pool is not None:
        return site_for(site.model, site.action, site.model_version, site.function, None, first.pool)
    if worker.pool is not None:  # the other threads of its pool do not serve this queue
        return site_for(site.model, site.action, site.model_version, site.function, first.executor or thread.name, None)
    return site


def start_waited(site: Site, labels: tuple[Any, ...], arrival: Arrival) -> Span:
    """Start the task of an item whose wait has been measured."""
    enqueued_ns, dequeued_ns, parent, _, inferred, _, _ = arrival
    span = start(site, labels if parent is None or labels[9] is not None else (*labels[:9], parent, None))
    span.enqueued_ns, span.dequeued_ns = enqueued_ns, dequeued_ns
    if inferred:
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
            set_innermost(scope.outer)


bind(consumer_globals=vars(consumers), hold_open=_hold_open, check_stream=check_stream)
bind(begin_for_all=_begin_for_all, site_of_work=_site_of_work, release_worker_loop=release_worker_loop)
