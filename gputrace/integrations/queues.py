"""Time the items that pass through `queue` and `asyncio` queues, which get and give the very same objects."""

import functools
import sys
from _thread import get_ident
from collections.abc import Callable
from contextvars import ContextVar
from logging import LogRecord
from sys import _getframe
from time import monotonic_ns
from typing import Any
from weakref import ref

from gputrace.core.buffer import buffer
from gputrace.core.identity import otel
from gputrace.core.span import State, innermost
from gputrace.integrations.api import inside_explicit_task, surrounding_parent
from gputrace.process.threads import own_threads, report_fault
from gputrace.queue_waits.consumers import Consumer, of_task, of_thread
from gputrace.queue_waits.enqueue_times import QueueState, Stamp, new_queue_state, queue_states

# Their queues hold connections, log lines, a server's own events or prefetched data, or have a hook of their own.
_IGNORED = (
    *("concurrent.futures.", "dask.", "distributed.", "gputrace.", "logging.", "opentelemetry.", "redis."),
    *("sqlalchemy.", "torch.", "urllib3.", "asyncpg.", "psycopg_pool.", "uvicorn.", "hypercorn.", "websockets."),
)
_ONE_AT_A_TIME = ("anyio.", "cheroot.", "multiprocessing.pool.")
_QUEUE_MODULES = ("queue", "asyncio.queues", __name__)


def _user() -> str:
    """The module that is using a queue."""
    frame = _getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _QUEUE_MODULES:
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}."


def _first_use(queue: object) -> QueueState:
    queue_state, user = new_queue_state(queue), _user()
    queue_state.ignored = user.startswith(_IGNORED) or get_ident() in own_threads
    queue_state.one_at_a_time = user.startswith(_ONE_AT_A_TIME)
    return queue_state


def _before_put(queue: Any, item: object, consumer: Consumer | None, depth: Callable[[Any], int]) -> QueueState | None:
    """Stamp the item first, as a consumer may have it before `put` returns."""
    if item is None or not buffer.on or type(item) is LogRecord:
        return None
    try:
        queue_state = queue_states.get(id(queue)) or _first_use(queue)
        if queue_state.ignored:
            return None
        stamp = consumer.give(item, queue_state) if consumer is not None else None
        if stamp is None:
            parent = surrounding_parent() if innermost.get() is not None or otel.current() else None
            if isinstance(parent, State) and parent.automatic:  # a producer's loop is not one trace
                parent = None
            now = monotonic_ns()
            stamp = Stamp(now, parent) if consumer is None else Stamp(now, parent, consumer.number, consumer.served)
        queue_state.stamp(id(item), stamp, depth(queue))
    except Exception:
        report_fault()
        return None
    return queue_state


def _after_get(queue: object, item: object, find_consumer: Callable[[], Consumer], last_in_first_out: bool) -> None:
    queue_state = queue_states.get(id(queue))
    if queue_state is None or queue_state.ignored or item is None or type(item) is LogRecord:
        return
    try:
        stamp = queue_state.unstamp(id(item), last_in_first_out)
        if buffer.on and (innermost.get() is None or not inside_explicit_task()):
            find_consumer().take(item, queue_state, stamp, monotonic_ns())
    except Exception:
        report_fault()


def _thread_consumer() -> Consumer:
    return of_thread.consumer


def _timed_put(put: Callable[..., None], depth: Callable[[Any], int]) -> Callable[..., None]:
    @functools.wraps(put)
    def timed(self: Any, item: object, block: bool = True, timeout: float | None = None) -> None:
        queue_state = _before_put(self, item, of_thread.consumer, depth)
        try:
            put(self, item, block, timeout)
        except BaseException:
            if queue_state is not None:
                queue_state.unstamp(id(item), True)
            raise

    return timed


def _timed_get(get: Callable[..., Any], stack: type) -> Callable[..., Any]:
    @functools.wraps(get)
    def timed(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        queue_state = queue_states.get(id(self)) or _first_use(self)
        if queue_state.pool is None:
            queue_state.note_consumer(get_ident())
        if queue_state.one_at_a_time:
            of_thread.consumer.drop()
        item = get(self, block, timeout)
        _after_get(self, item, _thread_consumer, isinstance(self, stack))
        return item

    return timed


def _noted_task_done(
    task_done: Callable[[Any], None], find_consumer: Callable[[], Consumer | None]
) -> Callable[[Any], None]:
    @functools.wraps(task_done)
    def noted(self: Any) -> None:
        consumer = find_consumer()
        if consumer is not None and consumer.held and (queue_state := queue_states.get(id(self))) is not None:
            consumer.acknowledge(queue_state)
        task_done(self)

    return noted


def attach(queue: Any) -> None:
    kind = queue.Queue
    kind.put = _timed_put(kind.put, lambda self: self._qsize())  # `qsize` would take the lock
    kind.get = _timed_get(kind.get, queue.LifoQueue)
    kind.task_done = _noted_task_done(kind.task_done, _thread_consumer)
    queue.SimpleQueue = _timed_simple_queue(queue.SimpleQueue, queue.LifoQueue)


def _timed_simple_queue(plain: Any, stack: type) -> type:
    """It is written in C, and can only be replaced."""
    put, get = _timed_put(plain.put, plain.qsize), _timed_get(plain.get, stack)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is timed and (args or kwargs or _user().startswith(_IGNORED)):
            return plain(*args, **kwargs)
        return plain.__new__(cls)

    members = {
        "__module__": "queue",
        "__doc__": plain.__doc__,
        "__slots__": (),
        "__new__": new,
        "put": put,
        "get": get,
        "put_nowait": lambda self, item: put(self, item),
        "get_nowait": lambda self: get(self, False),
    }
    timed = type("SimpleQueue", (plain,), members)
    return timed


# Up to Python 3.11, `wait_for(queue.get(), ...)` runs the `get` as a task of its own, as `create_task` always does.
_asker: ContextVar[Consumer | None] = ContextVar("gputrace.asker", default=None)


def _own_consumer(task: object) -> Consumer:
    consumer = of_task.get()
    if consumer is None or consumer.owner() is not task:  # type: ignore[operator]
        consumer = Consumer(ref(task))
        of_task.set(consumer)
    return consumer


def _current_task() -> Any:
    try:
        return sys.modules["asyncio"].current_task()
    except RuntimeError:  # no loop is running
        return None


class _Get:
    """`Queue.get` as it was, but looking it up notes which task wants the item."""

    def __init__(self, get: Any) -> None:
        self._get = get

    def __get__(self, queue: object, kind: type | None = None) -> Any:
        if queue is not None and (task := _current_task()) is not None:
            _asker.set(_own_consumer(task))
        return self._get.__get__(queue, kind)


def attach_asyncio(queues: Any) -> None:
    kind = queues.Queue
    put, get, get_code = kind.put_nowait, kind.get_nowait, kind.get.__code__

    def find_consumer() -> Consumer:
        if (task := _current_task()) is None:
            return of_thread.consumer
        on_behalf = getattr(task.get_coro(), "cr_code", None) is get_code
        return (on_behalf and _asker.get()) or _own_consumer(task)

    @functools.wraps(put)
    def put_nowait(self: Any, item: object) -> None:
        queue_state = _before_put(self, item, of_task.get(), kind.qsize)
        try:
            put(self, item)
        except BaseException:
            if queue_state is not None:
                queue_state.unstamp(id(item), True)
            raise

    @functools.wraps(get)
    def get_nowait(self: Any) -> Any:
        item = get(self)
        _after_get(self, item, find_consumer, isinstance(self, queues.LifoQueue))
        return item

    kind.put_nowait, kind.get_nowait, kind.get = put_nowait, get_nowait, _Get(kind.get)
    kind.task_done = _noted_task_done(kind.task_done, of_task.get)
