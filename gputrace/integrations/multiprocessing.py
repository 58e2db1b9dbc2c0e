"""Make each call that a `multiprocessing` pool runs a task, and time the items in `multiprocessing`'s queues."""

import functools
import itertools
import marshal
import operator
import os
import threading
import weakref
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from gputrace.integrations import api
from gputrace.integrations.api import queue_waits

Job = tuple[Any, ...]  # as a pool's worker gets it: two numbers, the function, its arguments and its keywords

_IGNORED = ("dask.", "distributed.", "gputrace.", "joblib.", "multiprocessing.", "queue.")
_MARK = b"\0gputrace stamp 1\0"
_MARK_WITHIN = 96  # bytes from the start of a pickle

_numbers = itertools.count()
_pools: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def install_pools(module: Any, hooks: api.Hooks) -> None:
    def can_unpickle(pool: object) -> bool:
        """Whether a worker that starts now can load a `Submission`."""
        return isinstance(pool, module.ThreadPool) or api.BOOTSTRAP in os.environ.get("PYTHONPATH", "")

    def place_of(pool: object) -> tuple[str, bool] | None:
        """The pool's name, and whether its workers are processes. None if its calls are not to be traced."""
        if not api.is_on() or api.on_own_thread() or type(pool).__hash__ is not module.Pool.__hash__:
            return None
        name = _pools.get(pool)
        return (name, not isinstance(pool, module.ThreadPool)) if name and can_unpickle(pool) else None

    def naming(init: Any) -> Any:
        @functools.wraps(init)
        def named(self: Any, *args: Any, **kwargs: Any) -> None:
            if type(self).__hash__ is module.Pool.__hash__ and can_unpickle(self):
                _pools[self] = f"{type(self).__name__}-{next(_numbers)}@{os.getpid()}"
            init(self, *args, **kwargs)

        return named

    def applying(apply_async: Any) -> Any:
        @functools.wraps(apply_async)
        def traced(self: Any, func: Any, args: Any = (), kwds: Any = {}, *more: Any, **options: Any) -> Any:  # noqa: B006
            place = place_of(self) if type(args) in (tuple, list) and type(kwds) is dict else None
            call = api.Submission(func, tuple(args), kwds) if place else None
            if place is None or call is None or not _prepare(call, func, place, False):
                return apply_async(self, func, args, kwds, *more, **options)
            call.args = args  # the pool reads a list only when it sends the call
            try:
                return apply_async(self, call, (), {}, *more, **options)
            except BaseException as error:
                call.refuse(error)
                raise

        return traced

    def mapping(generate: Any) -> Any:
        @functools.wraps(generate)
        def traced(self: Any, result_job: int, *args: Any, **kwargs: Any) -> Any:
            jobs = generate(self, result_job, *args, **kwargs)
            if (place := place_of(self)) is not None:
                with hooks.expecting_shape():
                    is_whole = isinstance(self._cache.get(result_job), module.MapResult)  # `imap` reads as it goes
                    return _traced_jobs(jobs, module, place, api.Origin.here(monotonic_ns() if is_whole else None))
            return jobs

        return traced

    hooks.patch(module.Pool, "__init__", naming)
    hooks.patch(module.Pool, "apply_async", applying)
    hooks.patch(module.Pool, "_guarded_task_generation", mapping)
    hooks.patch(module.Pool, "_handle_tasks", _failing_unsent)


def _traced_jobs(jobs: Iterator[Job], module: Any, place: tuple[str, bool], origin: api.Origin) -> Iterator[Job]:
    """The jobs of a `map`, which the pool's own thread makes as it sends them."""
    for job in jobs:
        try:
            traced = _traced_job(job, module, place, origin) if api.is_on() else job
        except Exception:
            api.report_fault()
            traced = job
        yield traced


def _traced_job(job: Job, module: Any, place: tuple[str, bool], origin: api.Origin) -> Job:
    number, index, runner, args, kwargs = job
    is_chunk = runner is module.mapstar or runner is module.starmapstar
    function, chunk = args[0] if is_chunk else (runner, ())
    rows = [(item,) for item in chunk] if runner is module.mapstar else chunk
    if is_chunk and api.is_task_already(_unwrapped(function)[0]) and all(type(row) is tuple for row in rows):
        calls = [api.Submission(function, row, {}, origin) for row in rows]  # each is a task, with a wait of its own
        if all(_prepare(call, function, place, False) for call in calls):
            return number, index, module.mapstar, ((operator.call, calls),), kwargs
        return job
    call = api.Submission(runner, args, kwargs, origin)
    return (number, index, call, (), {}) if _prepare(call, function, place, is_chunk) else job


def _unwrapped(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """The program's own function, and the first arguments that are bound to it."""
    bound: tuple[Any, ...] = ()
    while issubclass(type(function), functools.partial):
        function, bound = function.func, function.args + bound
    return function.__call__ if api.is_traced(type(function).__call__) else function, bound


def _prepare(call: api.Submission, function: Any, place: tuple[str, bool], is_chunk: bool) -> bool:
    try:
        inner, bound = _unwrapped(function)
        if type(inner).__module__ == "unittest.mock" or f"{getattr(inner, '__module__', None)}.".startswith(_IGNORED):
            return False
        return call.prepare(inner, bound, place[0], is_chunk, place[1], is_elastic=False)
    except Exception:
        api.report_fault()
        return False


def _failing_unsent(handle_tasks: Any) -> Any:
    """Fail the task of a call that cannot be pickled."""

    @functools.wraps(handle_tasks.__func__)
    def handle(taskqueue: Any, put: Any, *args: Any) -> Any:
        def send(job: Job | None) -> None:
            try:
                put(job)
            except Exception as error:
                for part in job or ():
                    if type(part) is api.Submission:
                        part.refuse(error)
                raise

        return handle_tasks(taskqueue, send, *args)

    return staticmethod(handle)


class _StampedItem:
    """An item on its way into a pipe. Any Python unpickles it as the item alone; a traced one also reads the stamp."""

    __slots__ = ("_pair",)

    def __init__(self, stamp: tuple[Any, ...], item: object) -> None:
        self._pair = (_MARK + marshal.dumps(stamp), item)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._pair, 1)


class _LastRead(threading.local):
    stamp: tuple[Any, ...] | None = None


_last_read = _LastRead()


def install_queues(module: Any, hooks: api.Hooks) -> None:
    kinds = (module.Queue, module.JoinableQueue, module.SimpleQueue)  # a subclass may look at what it sends

    def stamping(put: Any) -> Any:
        @functools.wraps(put)
        def timed(self: Any, obj: object, *args: Any, **kwargs: Any) -> Any:
            try:
                if type(self) in kinds and (stamp := queue_waits.before_send(self, obj)) is not None:
                    obj = _StampedItem(stamp, obj)
            except Exception:
                api.report_fault()
            return put(self, obj, *args, **kwargs)

        return timed

    def taking(get: Any) -> Any:
        @functools.wraps(get)
        def timed(self: Any, *args: Any, **kwargs: Any) -> Any:
            item = get(self, *args, **kwargs)
            stamp, _last_read.stamp = _last_read.stamp, None
            try:
                if type(self) in kinds:
                    queue_waits.after_receive(self, item, stamp, _name_of_queue)
            except Exception:
                api.report_fault()
            return item

        return timed

    def noting(task_done: Any) -> Any:
        @functools.wraps(task_done)
        def noted(self: Any) -> None:
            queue_waits.before_task_done(self, False)
            task_done(self)

        return noted

    hooks.patch(module, "_ForkingPickler", _reading_stamps)
    for kind in kinds:
        hooks.patch(kind, "put", stamping)
    hooks.patch(module.Queue, "get", taking)
    hooks.patch(module.SimpleQueue, "get", taking)
    hooks.patch(module.JoinableQueue, "task_done", noting)


def _reading_stamps(pickler: Any) -> type:
    def loads(data: Any, /, **options: Any) -> Any:
        item = pickler.loads(data, **options)
        at = data.find(_MARK, 0, _MARK_WITHIN) if type(data) is bytes else -1
        try:
            _last_read.stamp = None if at < 0 else marshal.loads(memoryview(data)[at + len(_MARK) :])
        except (EOFError, ValueError, TypeError):
            _last_read.stamp = None
        return item

    return type(pickler.__name__, (pickler,), {"loads": staticmethod(loads)})


def _name_of_queue(queue: Any) -> str:
    """A name that every process gives this queue: its pipe's inode."""
    try:
        return f"{type(queue).__name__}-{os.fstat(queue._reader.fileno()).st_ino}"
    except OSError:  # another thread has just closed it
        return type(queue).__name__
