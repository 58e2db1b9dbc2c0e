"""What a hook on a queue calls around each put and get. The queue gets and gives the very same objects."""

import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from logging import LogRecord
from time import monotonic_ns
from types import CodeType
from typing import Any
from weakref import ref

from gputrace.core.buffer import buffer
from gputrace.core.identity import otel, parent_from, plain_parent, surrounding_parent, unit_of
from gputrace.core.loops import loops
from gputrace.core.span import Span, get_innermost, inside_explicit_task
from gputrace.core.unit_context import current_asyncio_task, served_units
from gputrace.core.worker import this_thread
from gputrace.native.twins import bind, twin
from gputrace.process.logs import report_fault
from gputrace.process.thread_ids import on_own_thread
from gputrace.queue_waits.consumers import Arrival, Consumer, of_task, of_thread
from gputrace.queue_waits.enqueue_times import UNSTAMPED, QueueState, Stamp, new_queue_state, queue_states

# Their queues hold connections, log lines, a server's own events or prefetched data, or have a hook of their own.
_IGNORED = (
    *("concurrent.futures.", "dask.", "distributed.", "gputrace.", "logging.", "opentelemetry.", "redis."),
    *("sqlalchemy.", "torch.", "urllib3.", "asyncpg.", "psycopg_pool.", "uvicorn.", "hypercorn.", "websockets."),
    *("celery.", "gunicorn.", "kombu.", "litserve.", "multiprocessing.", "transformers.generation.", "vllm."),
)
_ONE_AT_A_TIME = ("anyio.", "cheroot.")
_QUEUE_MODULES = (
    *("queue", "asyncio.queues", "multiprocessing.queues"),
    *("gputrace.integrations.queues", "gputrace.integrations.multiprocessing", __name__),
)

# Up to Python 3.11, `wait_for(queue.get(), ...)` runs the `get` as a task of its own, as `create_task` always does.
_asker: ContextVar[Consumer | None] = ContextVar("gputrace.asker", default=None)


def _user() -> str:
    """The module that is using a queue."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _QUEUE_MODULES:
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}."


def _first_use(queue: object) -> QueueState:
    state, user = new_queue_state(queue), _user()
    state.ignored = user.startswith(_IGNORED) or on_own_thread()
    state.one_at_a_time = user.startswith(_ONE_AT_A_TIME)
    return state


def after_creation(queue: object) -> None:
    """Ignore a queue that a library made for itself, whoever comes to use it first."""
    if _user().startswith(_IGNORED):
        ignore(queue)


def ignore(queue: object) -> None:
    new_queue_state(queue).ignored = True


@twin
def before_put(queue: Any, item: object, depth: Callable[[Any], int | None], is_asyncio: bool, /) -> QueueState | None:
    """Stamp the item first, as a consumer may have it before `put` returns. If `put` raises, `unstamp` the result."""
    if item is None or not buffer.on or type(item) is LogRecord:
        return None
    try:
        state = queue_states.get(id(queue)) or _first_use(queue)
        if state.ignored:
            return None
        state.stamp(id(item), _stamp_of(item, state, of_task.get() if is_asyncio else of_thread.consumer), depth(queue))
    except Exception:
        report_fault()
        return None
    return state


def _parent_of_items() -> object:
    parent = surrounding_parent()
    if isinstance(parent, Span) and parent.automatic:  # a producer's loop is not one trace
        owner = None if parent.within is None else parent.within.span
        return owner if owner is not None and owner.kind == "request" else None
    return parent


def stamp_now() -> Stamp:
    """The stamp of an item that is being put in a framework's own queue."""
    return Stamp(monotonic_ns(), _parent_of_items())


@contextmanager
def serving_batch(stamps: list[Stamp]) -> Iterator[None]:
    """A block, in an asyncio task of its own, whose traced calls are all for these items. The first ends their wait."""
    consumer = Consumer(lambda: None)
    if stamps:
        consumer.offer = [Arrival(stamp.enqueued_ns, None, stamp.parent, None, False) for stamp in stamps]
        consumer.standing = [wait._replace(enqueued_ns=None) for wait in consumer.offer]
        of_task.set(consumer)
        served_units.set(tuple([unit_of(stamp.parent) for stamp in stamps]))
    try:
        yield
    finally:
        consumer.offer = consumer.standing = None


def _stamp_of(item: object, state: QueueState, consumer: Consumer | None) -> Stamp:
    if consumer is not None and (first := consumer.give(item, state)) is not None:
        return first
    parent = _parent_of_items() if get_innermost() is not None or otel.current() else None
    now = monotonic_ns()
    return Stamp(now, parent) if consumer is None else Stamp(now, parent, consumer.number, consumer.served)


def before_send(queue: object, item: object) -> tuple[Any, ...] | None:
    """The stamp, as built-in values, that must go with an item to another process."""
    if item is None or not buffer.on or type(item) is LogRecord:
        return None
    state = queue_states.get(id(queue)) or _first_use(queue)
    if state.ignored:
        return None
    enqueued_ns, parent, producer, answers = _stamp_of(item, state, of_thread.consumer)
    return enqueued_ns, plain_parent(parent), producer, answers


def after_receive(queue: object, item: object, sent: tuple[Any, ...] | None, pool: Callable[[Any], str]) -> None:
    """Give the thread an item from another process. `pool` names the queue as all its consumers' processes do."""
    if item is None or not buffer.on or type(item) is LogRecord:
        return
    state = queue_states.get(id(queue)) or _first_use(queue)
    if state.ignored or inside_explicit_task() or _is_training():
        return
    if state.pool is None:
        state.name = state.pool = pool(queue)
    stamp = UNSTAMPED if sent is None else Stamp(sent[0], parent_from(sent[1]), sent[2], sent[3])
    of_thread.consumer.take(item, state, stamp, monotonic_ns())


def _is_training() -> bool:
    return (loop := loops.get(this_thread.current[1])) is not None and loop.steps > 0 and loop.is_watched


@twin
def before_get(queue: object, /) -> None:
    """Note that this thread is one of the queue's consumers."""
    _note_getter(queue_states.get(id(queue)) or _first_use(queue))


def _note_getter(state: QueueState) -> None:
    if state.pool is None and not state.ignored:
        state.note_consumer(get_ident())
    if state.one_at_a_time:
        of_thread.consumer.drop()


def before_asyncio_get() -> None:
    """Note which asyncio task wants the next item."""
    if buffer.on and (task := current_asyncio_task()) is not None:
        _asker.set(_consumer_of(task))


@twin
def after_get(
    queue: object,
    item: object,
    last_in_first_out: bool,
    asyncio_get: CodeType | None = None,
    is_prefetched: bool = False,
    /,
) -> None:
    """Give the item to its consumer: the thread, or the asyncio task if the code of the queue's `get` is given."""
    state = queue_states.get(id(queue))
    if state is None or state.ignored or item is None or type(item) is LogRecord:
        return
    try:
        stamp = state.unstamp(id(item), last_in_first_out)
        # Nobody waits for a batch that was loaded ahead of a training loop.
        if buffer.on and not is_prefetched and not inside_explicit_task():
            consumer = of_thread.consumer if asyncio_get is None else _asyncio_consumer(asyncio_get)
            consumer.take(item, state, stamp, monotonic_ns())
    except Exception:
        report_fault()


def _asyncio_consumer(get: CodeType) -> Consumer:
    if (task := current_asyncio_task()) is None:
        return of_thread.consumer
    is_on_behalf = getattr(task.get_coro(), "cr_code", None) is get
    return (is_on_behalf and _asker.get()) or _consumer_of(task)


def before_task_done(queue: object, is_asyncio: bool) -> None:
    consumer = of_task.get() if is_asyncio else of_thread.consumer
    if consumer is not None and consumer.held and (state := queue_states.get(id(queue))) is not None:
        consumer.acknowledge(state)


def _consumer_of(task: object) -> Consumer:
    consumer = of_task.get()
    if consumer is None or consumer.owner() is not task:  # type: ignore[operator]
        of_task.set(consumer := Consumer(ref(task)))
    return consumer


bind(LogRecord=LogRecord, first_use=_first_use, stamp_of=_stamp_of, parent_of_items=_parent_of_items)
bind(note_getter=_note_getter, asyncio_consumer=_asyncio_consumer)
