"""Time the items that pass through the queues of `queue` and `asyncio`."""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from gputrace.integrations import api
from gputrace.integrations.api import queue_waits

Method = Callable[..., Any]

_CONTAINERS = (deque, list, set, dict, OrderedDict)


def install(queue: Any, hooks: api.Hooks) -> None:
    hooks.patch(queue.Queue, "put", lambda put: _timed_put(put, _length_of("queue")))
    hooks.patch(queue.Queue, "get", lambda get: _timed_get(get, queue.LifoQueue))
    hooks.patch(queue.Queue, "task_done", _noted_task_done)
    hooks.patch(queue, "SimpleQueue", lambda plain: _timed_simple_queue(plain, queue.LifoQueue))


def install_asyncio(queues: Any, hooks: api.Hooks) -> None:
    kind, stack = queues.Queue, queues.LifoQueue
    get_code = kind.get.__code__

    def timed_get_nowait(get: Method) -> Method:
        @functools.wraps(get)
        def get_nowait(self: Any) -> Any:
            item = get(self)
            queue_waits.after_get(self, item, isinstance(self, stack), get_code)
            return item

        return get_nowait

    hooks.patch(kind, "put_nowait", lambda put: _timed_asyncio_put(put, _length_of("_queue")))
    hooks.patch(kind, "get_nowait", timed_get_nowait)
    hooks.patch(kind, "get", _NotedGet)
    hooks.patch(kind, "task_done", lambda task_done: _noted_task_done(task_done, is_asyncio=True))


def _length_of(attribute: str) -> Callable[[Any], int | None]:
    """A function that measures a queue, if it can without running a subclass's code, which expects the lock."""

    def length(queue: Any) -> int | None:
        items: Any = vars(queue).get(attribute)
        return len(items) if type(items) in _CONTAINERS else None

    return length


def _timed_put(put: Method, depth: Callable[[Any], int | None]) -> Method:
    """Here and in `_timed_get` the parameters are spelled out, as passing on `**kwargs` costs more than the hook."""

    @functools.wraps(put)
    def timed(self: Any, item: object, block: object = True, timeout: object = None) -> Any:
        state = queue_waits.before_put(self, item, depth, False)
        try:
            return put(self, item, block, timeout)
        except BaseException:
            if state is not None:
                state.unstamp(id(item), True)
            raise

    return timed


def _timed_asyncio_put(put: Method, depth: Callable[[Any], int | None]) -> Method:
    @functools.wraps(put)
    def put_nowait(self: Any, item: object) -> Any:
        state = queue_waits.before_put(self, item, depth, True)
        try:
            return put(self, item)
        except BaseException:
            if state is not None:
                state.unstamp(id(item), True)
            raise

    return put_nowait


def _timed_get(get: Method, stack: type) -> Method:
    @functools.wraps(get)
    def timed(self: Any, block: object = True, timeout: object = None) -> Any:
        queue_waits.before_get(self)
        if (part := api.training.begin_wait_for_item()) is None:
            item = get(self, block, timeout)
            queue_waits.after_get(self, item, isinstance(self, stack))
            return item
        try:
            item = get(self, block, timeout)
        finally:
            part.leave()
        queue_waits.after_get(self, item, isinstance(self, stack), None, True)  # for a training loop, ahead of its need
        return item

    return timed


def _noted_task_done(task_done: Method, is_asyncio: bool = False) -> Method:
    @functools.wraps(task_done)
    def noted(self: Any) -> None:
        queue_waits.before_task_done(self, is_asyncio)
        task_done(self)

    return noted


def _timed_simple_queue(plain: Any, stack: type) -> type:
    """A class for `SimpleQueue`'s name. The original is written in C, and cannot be changed."""
    put, get = _timed_put(plain.put, plain.qsize), _timed_get(plain.get, stack)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is timed and (args or kwargs):  # for the original's error
            return plain(*args, **kwargs)
        queue_waits.after_creation(made := plain.__new__(cls))
        return made

    members = {
        "__new__": new,
        "put": put,
        "get": get,
        "put_nowait": functools.wraps(plain.put_nowait)(lambda self, item: put(self, item)),
        "get_nowait": functools.wraps(plain.get_nowait)(lambda self: get(self, False)),
    }
    timed = api.stand_in(plain, "queue", members)
    return timed


class _NotedGet:
    """asyncio's `Queue.get`, whose look-up notes which task wants the item.

    To `inspect` and `unittest.mock` it is the coroutine function that it stands for.
    """

    def __init__(self, get: Any) -> None:
        self.__wrapped__ = get

    def __get__(self, queue: object, kind: type | None = None) -> Any:
        if queue is not None:
            queue_waits.before_asyncio_get()
        return self.__wrapped__.__get__(queue, kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__wrapped__")
        return own if name == "__wrapped__" else getattr(own, name)
