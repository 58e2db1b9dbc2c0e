"""Note each call that anyio runs on a worker thread, as Starlette has it do for a plain `def` route."""

import functools
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType
from typing import Any

from gputrace.integrations import api

_MOST_LAYERS = 8


def install(backend: Any, hooks: api.Hooks) -> None:
    def make(method: Any) -> Any:
        run_sync = method.__func__

        @functools.wraps(run_sync)
        async def noted(cls: Any, func: Any, args: Any, *more: Any, **options: Any) -> Any:
            call = None
            if api.is_on():
                try:
                    limiter = more[1] if len(more) > 1 else options.get("limiter")
                    limiter = limiter or cls.current_default_thread_limiter()
                    call = api.ask_thread(id(limiter), float(limiter.total_tokens), _name_of(func, args))
                except Exception as error:
                    hooks.stand_down_for(error)
            if call is None:
                return await run_sync(cls, func, args, *more, **options)
            try:
                return await run_sync(cls, functools.partial(_run, call, func), args, *more, **options)
            finally:
                if call.started_ns is None:
                    call.end()

        return classmethod(noted)

    hooks.patch(backend.AsyncIOBackend, "run_sync_in_worker_thread", make)


def _run(call: api.ThreadCall, function: Any, *args: Any) -> Any:
    call.start()
    try:
        return function(*args)
    finally:
        call.end()


def _name_of(function: Any, args: tuple[Any, ...]) -> str:
    """The qualified name of the program's function. It goes by types, as a proxy may run code at any attribute."""
    keywords: dict[str, Any] = {}
    for _ in range(_MOST_LAYERS):
        kind = type(function)
        if issubclass(kind, functools.partial):
            function, args, keywords = function.func, (*function.args, *args), function.keywords | keywords
        elif kind is MethodType:
            function = function.__func__
        elif kind is BuiltinMethodType and function.__qualname__ == "Context.run" and args:
            function, args = args[0], args[1:]
        elif kind is FunctionType and "function" in keywords and str(function.__module__).startswith("fastapi."):
            function = keywords.pop("function")
        else:
            break
    if args and type(args[0]) is GeneratorType and _qualified_name(function) in ("next", "_next"):  # a stream's step
        return args[0].__qualname__
    return _qualified_name(function)


def _qualified_name(function: Any) -> str:
    is_named = type(function) in (FunctionType, BuiltinMethodType) or issubclass(type(function), type)
    return str((function if is_named else type(function)).__qualname__)
