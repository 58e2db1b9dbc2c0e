"""Begin a piece of traced work, with the wait of whatever its thread took from a queue as its queue phase."""

from collections.abc import Mapping
from types import FrameType
from typing import Any

from gputrace.capture.batches import begin_batch
from gputrace.capture.caller_frame import style_of
from gputrace.capture.labels import Evaluator, Labels, new_state
from gputrace.capture.placement import check_stream
from gputrace.capture.start import create
from gputrace.capture.wrapping import Begin, Function, full_name_of, name_of
from gputrace.core import arrivals
from gputrace.core.entry import Site
from gputrace.core.identity import otel, span_in
from gputrace.core.sites import site_for
from gputrace.core.span import RUNNING, State, first_open, innermost
from gputrace.core.worker import this_thread
from gputrace.process.threads import report_fault
from gputrace.queue_waits.consumers import Arrival, consumer_with_items

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]


def inside_explicit_task() -> bool:
    """Whether the automatic hooks record nothing here: inside any exec but a pool's or Dask's."""
    scope = innermost.get()
    while scope is not None:
        if scope.stage == RUNNING and scope.kind != "group" and not scope.automatic:
            return True
        scope = scope.outer
    return False


def surrounding_parent() -> object:
    """What a task that began here would take as its parent, in a form that holds none of the program's objects."""
    scope, context = first_open(innermost.get()), otel.current()
    if context and (scope is None or context is not scope.otel_context) and (span := span_in(context)) is not None:
        return span
    return scope


def begin(site: Site, size: int | None, args: Arguments, kwargs: Keywords, stream: object = None) -> State:
    """Enter the exec of a plain call."""
    if consumer_with_items() is not None:
        labels = Labels(site.model, site.action, size=size, stream=stream)
        if (joined := begin_joined(labels, site.function, args, kwargs, True, False)) is not None:
            return joined
    state = create(State, site)
    if size is not None:
        state.size, state.detailed = size, True
    state.stage = RUNNING
    state.enter(stream, True, False)
    return state


def claim(labels: Labels, args: Arguments, kwargs: Keywords) -> list[Arrival]:
    """The waits that end with this call."""
    if (consumer := consumer_with_items()) is None or inside_explicit_task():
        return []
    try:
        name = " ".join(label for label in labels[:2] if type(label) is str)
        return consumer.claim(args, kwargs, name, labels.size if type(labels.size) is int else None)
    except Exception:
        consumer.drop()
        report_fault()
        return []


def waiting_task(labels: Labels, function: str | None, arrival: Arrival) -> State:
    parent = arrival.parent if labels.parent is None else labels.parent
    state = new_state((*labels[:9], parent, None), function)
    state.enqueued_ns, state.dequeued_ns = arrival.enqueued_ns, arrival.dequeued_ns
    if arrival.inferred:
        state.queue_inferred = state.detailed = True
    return state


def begin_joined(
    labels: Labels, function: str | None, args: Arguments, kwargs: Keywords, holds_executor: bool, in_coroutine: bool
) -> State | None:
    """Enter one exec for the items that this call is the work for, if there are any."""
    consumer = consumer_with_items()
    if not (waits := claim(labels, args, kwargs)):
        return None
    _stand_aside()
    if labels.pool is None and labels.executor is None:
        thread, worker = this_thread.current
        if waits[0].pool is not None:
            labels = labels._replace(pool=waits[0].pool)
        elif worker.pool is not None:  # the other threads of its pool do not serve this queue
            labels = labels._replace(executor=waits[0].executor or thread.name)
    if len(waits) > 1:
        member = labels._replace(size=None, attributes=None, after=None)
        members = [waiting_task(member, function, arrival) for arrival in waits]
        return begin_batch(members, labels, function, False, holds_executor, in_coroutine)
    state = waiting_task(labels, function, waits[0])
    if consumer is not None:
        consumer.work = state
    state.stage = RUNNING
    state.enter(labels.stream, holds_executor, in_coroutine)
    return state


def _stand_aside() -> None:
    """A pool task that serves a queue is a worker's loop. What holds the thread, and takes the blame, is the work."""
    worker = this_thread.current[1]
    loop = worker.holder
    if isinstance(loop, State) and loop.automatic and loop.kind == "task" and loop.device is None:
        worker.holder, loop.holds_executor, loop.outermost = None, False, False
        loop.stop_timing()
        if innermost.get() is loop:  # nor are all its requests one trace
            innermost.set(loop.outer)


class _Decorators:
    """Lets `gputrace.trace` take its queue phase from a standard queue, as the hooks do."""

    def joined(self, alone: Begin, function: Function, labels: Labels) -> Begin:
        if labels.action is None:
            labels = labels._replace(action=name_of(function))
        evaluate, full_name = Evaluator(labels, function), full_name_of(function)

        def begin(args: Arguments, kwargs: dict[str, Any], holds_executor: bool, in_coroutine: bool) -> Any:
            if consumer_with_items() is None:
                return alone(args, kwargs, holds_executor, in_coroutine)
            values = Labels(*evaluate(args, kwargs))
            state = begin_joined(values, full_name, args, kwargs, holds_executor, in_coroutine)
            if state is None:
                state = new_state(values, full_name)
                state.stage = RUNNING
                state.enter(values.stream, holds_executor, in_coroutine)
            if state.timing is not None:
                check_stream(state, args, kwargs)
            return state

        return begin

    def begin_block(self, labels: tuple[Any, ...], frame: FrameType) -> State | None:
        if consumer_with_items() is None:
            return None
        given = Labels(*labels)
        if given.action is None:
            given = given._replace(action=frame.f_code.co_name)
        return begin_joined(given, None, (), {}, *style_of(frame))

    def forget(self) -> None:
        if (consumer := consumer_with_items()) is not None:
            consumer.drop()


def join_decorators() -> None:
    arrivals.source = _Decorators()


def site_of(model: str | None, action: str, function: str | None, pool: str | None = None) -> Site:
    return site_for(model, action, None, function, None, pool)


def is_traced(function: object) -> bool:
    """Whether a call of this is a task already, which a hook must not count again."""
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return getattr(code, "co_filename", None) == name_of.__code__.co_filename
