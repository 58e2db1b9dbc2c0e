"""Make each call that a `concurrent.futures` pool runs a task."""

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from contextvars import Context
from time import monotonic_ns
from types import BuiltinMethodType
from typing import Any

from gputrace.capture import device_use
from gputrace.capture.batches import begin_batch
from gputrace.capture.labels import Labels
from gputrace.capture.task import Task, begin_exec
from gputrace.capture.trace import labels_of_wrapper, queued
from gputrace.capture.wrapping import full_name_of, name_of
from gputrace.core.buffer import buffer
from gputrace.core.identity import identity_of
from gputrace.core.span import QUEUED, RUNNING, SENT, State, innermost
from gputrace.integrations import api
from gputrace.process.threads import on_own_thread, report_fault
from gputrace.queue_waits.consumers import Arrival, of_thread
from gputrace.schema.tracecontext import Identity
from gputrace.settings import run_plan

# Their own hooks or tasks say more, or the work is no part of serving.
_IGNORED = ("dask.", "distributed.", "gputrace.", "opentelemetry.", "queue.", "transformers.core_model_loading.")

# asyncio's own pool has threads to spare. Work that came to it from a queue waited for that queue's consumer.
_ELASTIC = "asyncio"

_numbers = itertools.count()
_process_pools: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


class _Call:
    """What the pool is given to run. It holds the arguments, so that they are pickled before the tasks are sent."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.offer: list[Arrival] | None = None  # for a function that is a task already
        self.labels = Labels()
        self.parent: Identity | None = None  # for a call that is not recorded
        self.tasks: list[Task] = []

    def __call__(self) -> Any:
        state, before = None, innermost.get()
        try:
            state = self._begin()
        except Exception:
            report_fault()
        try:
            with device_use.watch(state, self.function, self.args, self.kwargs):
                result = self.function(*self.args, **self.kwargs)
        except BaseException as error:
            if state is not None:
                state.leave(error)
            raise
        else:
            if state is not None:
                state.leave(None)
            return result
        finally:
            of_thread.consumer.drop()
            innermost.set(before)

    def _begin(self) -> State | None:
        # `to_thread` brings along the context of its caller, whose exec this thread is not inside.
        innermost.set(None if self.parent is None else _parent_scope(self.parent))
        of_thread.consumer.offer = self.offer
        states = [task._state for task in self.tasks if task._state is not None]
        if len(states) > 1:
            state = begin_batch(states, Labels(stream=False), states[0].site.function, False, True, False)
        else:
            state = begin_exec(self.tasks[0], False, False, True, False) if states else None
        if state is not None:
            state.automatic = True
        return state


def _parent_scope(parent: Identity) -> State:
    """A scope that gives tasks their parent, whether or not that has ended, and is never exported."""
    scope = State(api.site_of(None, "", None))
    scope.kind, scope.stage, scope.identity = "group", RUNNING, parent
    return scope


def _inner(function: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """The program's own function, the arguments that were bound to it, and whether it is called for a whole chunk."""
    chunked = False
    bound: tuple[Any, ...] = ()
    while isinstance(function, functools.partial):
        function, bound = function.func, function.args + bound
        if getattr(function, "__name__", None) == "_process_chunk" and bound:  # ProcessPoolExecutor.map
            function, bound, chunked = bound[0], (), True
    if api.is_traced(type(function).__call__):
        function = function.__call__
    return function, bound, chunked


def _is_task_already(function: Any) -> bool:
    module = sys.modules.get("torch.nn.modules.module")
    return api.is_traced(function) or isinstance(function, getattr(module, "Module", ()))


def _prepare(call: _Call, pool: str, crosses_processes: bool) -> bool:
    """Start the call's tasks, and return whether the pool must be given `call` in place of the function."""
    now = monotonic_ns()
    function, bound, chunked = _inner(call.function)
    if f"{getattr(function, '__module__', None)}.".startswith(_IGNORED):
        return False
    is_task = _is_task_already(function)
    if (is_task and chunked) or (not is_task and api.inside_explicit_task()):
        if (scope := innermost.get()) is not None:
            call.parent = identity_of(scope)
        return call.parent is not None
    labels = Labels(action=name_of(function), pool=pool)
    waits = api.claim(labels, bound + call.args, call.kwargs) or [Arrival(now, None, None, None, False)]
    if waits[0].queue is not None and pool == _ELASTIC:
        labels = labels._replace(pool=None, executor=waits[0].queue)
    waits = [
        Arrival(wait.enqueued_ns or now, None, wait.parent, labels.pool, wait.inferred, executor=labels.executor)
        for wait in waits
    ]
    if is_task:
        call.labels = _own_labels(function, labels)
        around = api.surrounding_parent()
        parents = [arrival.parent or around for arrival in waits]
        if crosses_processes:
            parents = [parent and _traceparent(parent) for parent in parents]
        call.offer = [arrival._replace(parent=parent) for arrival, parent in zip(waits, parents, strict=True)]
    else:
        name = full_name_of(function)
        call.tasks = [queued(api.waiting_task(labels, name, arrival), arrival.enqueued_ns) for arrival in waits]
    return True


def _own_labels(function: Any, fallback: Labels) -> Labels:
    """As much as is known, before it is called, of the labels of a function or a module that is a task already."""
    if not api.is_traced(function):
        return fallback._replace(model=type(function).__name__, action="forward")
    model, action, *_ = labels_of_wrapper.get(getattr(function, "__func__", function), (None, None))
    action = fallback.action if action is None or callable(action) else action
    return fallback._replace(model=None if callable(model) else model, action=action)


def _traceparent(parent: Any) -> str:
    if isinstance(parent, State):
        return identity_of(parent).traceparent
    return f"00-{parent.trace_id:032x}-{parent.span_id:016x}-{parent.trace_flags & 1:02x}"


def _ended(tasks: list[Task], future: Future[Any]) -> None:
    """End the tasks that the pool never ran, or whose process died."""
    error = None if future.cancelled() else future.exception()
    for task in tasks:
        if (state := task._state) is None:
            continue
        if state.stage == SENT and isinstance(error, BrokenExecutor):
            state.stage = QUEUED
        if state.stage == QUEUED:
            task.cancel() if error is None else task.fail(error)
    tasks.clear()


def _note_if_never_run(labels: Labels, waits: list[Arrival], future: Future[Any]) -> None:
    error = None if future.cancelled() else future.exception()
    if future.cancelled() or isinstance(error, BrokenExecutor):
        _ended([queued(api.waiting_task(labels, None, wait), wait.enqueued_ns) for wait in waits], future)


def _traced_submit(submit: Any, name_pool: Callable[[Any], str | None], crosses_processes: bool) -> Any:
    @functools.wraps(submit)
    def traced(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        context, call = None, _Call(fn, args, kwargs)
        if type(fn) is functools.partial and type(getattr(fn.func, "__self__", None)) is Context and fn.args:
            context, call = fn.func, _Call(fn.args[0], fn.args[1:] + args, fn.keywords | kwargs)  # `to_thread`
        elif isinstance(fn, BuiltinMethodType) and type(fn.__self__) is Context and args:
            context, call = fn, _Call(args[0], args[1:], kwargs)
        try:
            pool = name_pool(self) if buffer.on and not on_own_thread() else None
            wrapped = pool is not None and _prepare(call, pool, crosses_processes)
        except Exception:
            report_fault()
            wrapped = False
        if not wrapped:
            return submit(self, fn, *args, **kwargs)
        try:
            future = submit(self, call) if context is None else submit(self, context, call)
        except BaseException as error:
            for task in call.tasks:
                task.__exit__(None, error, None)
            raise
        if call.offer is not None:
            future.add_done_callback(functools.partial(_note_if_never_run, call.labels, call.offer))
        elif call.tasks:
            future.add_done_callback(functools.partial(_ended, list(call.tasks)))
        return future

    return traced


def _thread_pool_name(executor: Any) -> str | None:
    # From Python 3.14 a subclass runs its calls in other interpreters.
    return None if type(executor).__name__ == "InterpreterPoolExecutor" else str(executor._thread_name_prefix)


def _process_pool_name(executor: Any) -> str | None:
    if run_plan.BOOTSTRAP not in os.environ.get(
        "PYTHONPATH", ""
    ):  # a new worker might not be able to unpickle the call
        return None
    if executor not in _process_pools:
        _process_pools[executor] = f"ProcessPoolExecutor-{next(_numbers)}@{os.getpid()}"
    return _process_pools[executor]


def attach_threads(module: Any) -> None:
    kind = module.ThreadPoolExecutor
    kind.submit = _traced_submit(kind.submit, _thread_pool_name, False)


def attach_processes(module: Any) -> None:
    kind = module.ProcessPoolExecutor
    kind.submit = _traced_submit(kind.submit, _process_pool_name, True)
