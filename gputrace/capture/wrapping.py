"""Wrap a function of any kind, so that it stays that kind and something is told when its work begins and ends."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Protocol, cast

from gputrace.capture.labels import Evaluator, Labels
from gputrace.core import observers
from gputrace.core.buffer import buffer
from gputrace.core.contextvar_guard import pin_context
from gputrace.core.span import Span, innermost

# cloudpickle (Dask, Ray, joblib) sends a wrapper from `__main__` by value, with every global that its code names. So
# wrappers name only modules, classes, functions and `buffer`, which all travel by reference.

Function = Callable[..., Any]


class Activity(Protocol):
    def leave(self, error: BaseException | None, result: object = None) -> None:
        """The function has returned or raised. It may also define `produced(item)`, for what a generator yields."""


# Takes the call's arguments, whether it holds its thread, and whether it is a coroutine. Must not raise.
Begin = Callable[[tuple[Any, ...], dict[str, Any], bool, bool], Activity | None]


def wrap(function: Any, prepare: Callable[[Function], Begin], stream: object = False) -> Any:
    """Wrap a function. `prepare` is called once with it, and what that returns at each call while tracing is on.

    `stream` is the label of that name, which a step of `gputrace.flow` needs even while tracing is off.
    """
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, prepare, stream))
    if not callable(function):
        raise TypeError(f"gputrace decorates functions, not a {type(function).__name__}. Give labels by keyword.")
    routine = inspect.isroutine(function) or isinstance(function, functools.partial)
    body = function if routine else type(function).__call__
    if inspect.iscoroutinefunction(body):
        wrapper = _coroutine(function, prepare(function))
    elif inspect.isasyncgenfunction(body):
        wrapper = _async_generator(function, prepare(function))
    elif inspect.isgeneratorfunction(body):
        wrapper = _generator(function, prepare(function))
    else:
        wrapper = _plain(function, prepare(function), stream)
    # Dynamo and the interpreter both cache by code object, so wrappers that shared one would evict each other.
    awaitable = getattr(getattr(function, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE
    wrapper.__code__ = wrapper.__code__.replace(co_flags=wrapper.__code__.co_flags | awaitable)
    return functools.update_wrapper(wrapper, function, updated=("__dict__",) if routine else ())


def name_of(function: Function) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def full_name_of(function: Function) -> str:
    name, module = getattr(function, "__qualname__", name_of(function)), getattr(function, "__module__", None)
    return f"{module}.{name}" if module else name


def is_traced(function: object) -> bool:
    """Whether a call of this is a task already, which a hook must not count again."""
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return getattr(code, "co_filename", None) == is_traced.__code__.co_filename


def _plain(function: Function, begin: Begin, stream: object) -> Function:
    find_stream = Evaluator(Labels(stream=stream), function)

    def traced(*args: Any, **kwargs: Any) -> Any:
        # `caller_frame.compiling`, inlined. It comes first so that Dynamo does not recompile when tracing is turned on.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if not buffer.on:
            if observers.of_thread:
                observers.tell_thread(None, find_stream(args, kwargs)[-1])
            return function(*args, **kwargs)
        activity = begin(args, kwargs, True, False)
        if activity is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
            activity.leave(None, result)  # Ctrl-C can land in here too
        except BaseException as error:
            activity.leave(error)
            raise
        return result

    return traced


def _coroutine(function: Function, begin: Begin) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> Any:
        activity = begin(args, kwargs, False, True) if buffer.on else None
        if activity is None:
            return await function(*args, **kwargs)
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            activity.leave(error)
            raise
        activity.leave(None, result)
        return result

    return traced


class _Resumptions:
    """Makes a generator's task innermost only while the generator runs."""

    __slots__ = ("_inside", "_outside", "activity", "produced")

    def __init__(self, begin: Begin, args: tuple[Any, ...], kwargs: dict[str, Any], in_coroutine: bool) -> None:
        self._outside: Span | None = innermost.get()
        self.activity = begin(args, kwargs, False, in_coroutine)
        self.produced: Callable[[object], None] | None = getattr(self.activity, "produced", None)
        self.__exit__()

    def __enter__(self) -> None:
        self._outside = innermost.get()
        if self._inside is not self._outside and self._inside is not None:
            innermost.set(self._inside)

    def __exit__(self, *_: object) -> None:
        current = innermost.get()
        self._inside: Span | None = None if current is self._outside else current
        if current is not self._outside:
            innermost.set(self._outside)
        self._outside = None

    def passed(self, item: Any) -> Any:
        if self.produced is not None:
            self.produced(item)
        return item

    def leave(self, error: BaseException | None) -> None:
        if self.activity is not None:
            self.activity.leave(error)


class _Steps:
    """A generator's methods, for `yield from`, which then forwards everything and keeps no item alive."""

    __slots__ = ("_generator", "_resumptions")

    def __init__(self, generator: Generator[Any, Any, Any], resumptions: _Resumptions) -> None:
        self._generator, self._resumptions = generator, resumptions

    def __iter__(self) -> _Steps:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        with self._resumptions:
            return self._resumptions.passed(self._generator.send(value))

    def throw(self, kind: Any, error: Any = None, traceback: object = None) -> Any:
        if error is not None:  # the older form, with a class and a value
            kind = error if isinstance(error, BaseException) else kind(error)
        try:
            with self._resumptions:
                return self._resumptions.passed(self._generator.throw(kind))
        finally:
            del kind, error, traceback  # this frame is in the traceback, so they would form a cycle

    def close(self) -> None:
        pin_context()
        with self._resumptions:
            self._generator.close()


def _generator(function: Function, begin: Begin) -> Function:
    def traced(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        if ("torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()) or not buffer.on:
            del args, kwargs
            return (yield from generator)
        resumptions = _Resumptions(begin, args, kwargs, False)
        del args, kwargs
        try:
            result = yield from cast("Generator[Any, Any, Any]", _Steps(generator, resumptions))
        except BaseException as error:
            resumptions.leave(error)
            raise
        resumptions.leave(None)
        return result

    return traced


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Hide the inner generator from the event loop, which would close it and its wrapper at once, and log an error."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _async_generator(function: Function, begin: Begin) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resumptions = _Resumptions(begin if buffer.on else lambda *_: None, args, kwargs, True)
        del args, kwargs
        step = _first_step(generator)
        try:
            while True:
                try:
                    with resumptions:
                        items = [resumptions.passed(await step)]  # popped, so that this frame does not keep the item
                except StopAsyncIteration:
                    break
                finally:
                    del step
                try:
                    step = generator.asend((yield items.pop()))
                except GeneratorExit:
                    pin_context()
                    with resumptions:
                        await generator.aclose()
                    raise
                except BaseException as error:
                    step = generator.athrow(error)
        except BaseException as error:
            resumptions.leave(error)
            raise
        resumptions.leave(None)

    return traced
