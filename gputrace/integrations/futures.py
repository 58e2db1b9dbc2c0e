"""Make each call that a `concurrent.futures` pool runs a task."""

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextvars import Context
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from gputrace.integrations import api

# Their own hooks or tasks say more, or the work is no part of serving.
_IGNORED = (
    *("dask.", "distributed.", "gputrace.", "opentelemetry.", "queue.", "transformers.core_model_loading."),
    *("celery.", "litserve."),
)

_numbers = itertools.count()
_process_pools: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def install_threads(module: Any, hooks: api.Hooks) -> None:
    def name_pool(executor: Any) -> str | None:
        try:
            # From Python 3.14 a subclass runs its calls in other interpreters.
            return None if type(executor).__name__ == "InterpreterPoolExecutor" else str(executor._thread_name_prefix)
        except Exception as error:
            hooks.stand_down_for(error)
            return None

    hooks.patch(module.ThreadPoolExecutor, "submit", lambda submit: _traced_submit(submit, name_pool, False))


def install_processes(module: Any, hooks: api.Hooks) -> None:
    hooks.patch(module.ProcessPoolExecutor, "submit", lambda submit: _traced_submit(submit, _name_process_pool, True))


def _name_process_pool(executor: Any) -> str | None:
    if not _can_workers_import_us():  # or they could not unpickle the call
        return None
    if executor not in _process_pools:
        _process_pools[executor] = f"ProcessPoolExecutor-{next(_numbers)}@{os.getpid()}"
    return _process_pools[executor]


def _can_workers_import_us() -> bool:
    if api.BOOTSTRAP in os.environ.get("PYTHONPATH", ""):
        return True
    spawn = sys.modules.get("multiprocessing.spawn")
    is_this_python = spawn is None or os.fsdecode(spawn.get_executable() or "") == sys.executable
    return is_this_python and _is_installed(tuple(sys.path))


@functools.lru_cache(1)
def _is_installed(path: tuple[str, ...]) -> bool:
    """Whether gputrace is found with this `sys.path`, which a new worker is sent, and without the loan from `run`."""
    finders = [each for each in sys.meta_path if hasattr(each, "find_spec") and each.__module__ != "sitecustomize"]
    return any(finder.find_spec("gputrace", None) for finder in finders)


def _traced_submit(submit: Any, name_pool: Callable[[Any], str | None], crosses_processes: bool) -> Any:
    @functools.wraps(submit)
    def traced(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        context, call = None, api.Submission(fn, args, kwargs)
        if type(fn) is functools.partial and _runs_in_context(fn.func) and fn.args:
            context, call = fn.func, api.Submission(fn.args[0], fn.args[1:] + args, fn.keywords | kwargs)  # `to_thread`
        elif args and _runs_in_context(fn):
            context, call = fn, api.Submission(args[0], args[1:], kwargs)
        try:
            pool = name_pool(self) if api.is_on() and not api.on_own_thread() and not _is_from_vllm() else None
            is_wrapped = pool is not None and _prepare(call, pool, crosses_processes)
        except Exception:
            api.report_fault()
            is_wrapped = False
        if not is_wrapped:
            return submit(self, fn, *args, **kwargs)
        unrun = call.watch(crosses_processes)
        try:
            future = submit(self, call) if context is None else submit(self, context, call)
        except BaseException as error:
            call.refuse(error)
            raise
        future.add_done_callback(MethodType(_future_done, unrun))  # a partial would be three objects
        return future

    return traced


def _is_from_vllm() -> bool:
    """Whether vLLM called `submit`. Whoever's the function is, such as a tokenizer's, it is no task of the program."""
    if "vllm" not in sys.modules:
        return False
    frame = sys._getframe(2)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(("asyncio.", "concurrent.futures.")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.".startswith("vllm.")


def _runs_in_context(function: Any) -> bool:
    """Whether it is `Context.run`. A mock or a proxy can deceive `isinstance`, and raise at any attribute."""
    return type(function) is BuiltinMethodType and type(function.__self__) is Context


def _prepare(call: api.Submission, pool: str, crosses_processes: bool) -> bool:
    function: Any = call.function
    bound: tuple[Any, ...] = ()
    is_chunk = False
    while issubclass(type(function), functools.partial):
        function, bound = function.func, function.args + bound
        if type(function) is FunctionType and function.__name__ == "_process_chunk" and bound:  # a process pool's `map`
            function, bound, is_chunk = bound[0], (), True
    if type(function) is not FunctionType:
        if type(function).__module__ == "unittest.mock":  # it would record our look at its name among its calls
            return False
        if api.is_traced(type(function).__call__):
            function = function.__call__
    if _is_ignored(f"{getattr(function, '__module__', None)}") and not api.is_wait(function):
        return False
    # asyncio's own pool has threads to spare, so nothing waits for it.
    return call.prepare(function, bound, pool, is_chunk, crosses_processes, pool == "asyncio")


@functools.lru_cache(256)
def _is_ignored(module: str) -> bool:
    return f"{module}.".startswith(_IGNORED)


def _future_done(unrun: api.UnrunCall, future: Future[Any]) -> None:
    if not unrun:
        return
    try:
        error = future.exception()  # each question takes the future's lock, so `cancelled` is not asked too
    except CancelledError:
        unrun.end(None, True)
    else:
        unrun.end(error, isinstance(error, BrokenExecutor))
