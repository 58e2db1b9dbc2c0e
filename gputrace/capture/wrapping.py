"""Wrap a callable of any kind, so that it stays that kind and something is told when its work begins and ends."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, WrapperDescriptorType
from typing import Any

from gputrace.capture import wrappers
from gputrace.capture.activities import Begin
from gputrace.capture.introspection import like
from gputrace.capture.proxy import Proxy
from gputrace.capture.wrappers import Function
from gputrace.process.logs import warn

_WRAPPERS_FILE = wrappers.for_plain.__code__.co_filename
_IMMUTABLE_TYPE = 1 << 8  # a flag of the classes that are written in C


def wrap(function: Any, prepare: Callable[[Function], Begin], stream: object = False) -> Any:
    """Wrap a function. `prepare` is called once with it, and what that returns at each call while tracing is on.

    `stream` is the label of that name, which a step of `gputrace.flow` needs even while tracing is off.
    """
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, prepare, stream))
    if isinstance(function, functools.cached_property):
        return type(function)(wrap(function.func, prepare, stream))
    if isinstance(function, property):
        # The last of these is the one that was just defined, as under `@name.setter`.
        for accessor, replace in (("fdel", function.deleter), ("fset", function.setter), ("fget", function.getter)):
            if getattr(function, accessor) is not None:
                return replace(wrap(getattr(function, accessor), prepare, stream))
    if not callable(function):
        raise TypeError(f"gputrace decorates functions, not a {type(function).__name__}. Give labels by keyword.")
    if isinstance(function, type) and not function.__flags__ & _IMMUTABLE_TYPE:
        return _wrap_constructor(function, prepare(function), stream)
    wrapper = _wrapper(function, prepare(function), stream)
    if inspect.isfunction(function) or inspect.ismethod(function) or inspect.isbuiltin(function):
        return wrapper
    wrapper.__name__ = name_of(function)
    wrapper.__qualname__ = getattr(function, "__qualname__", wrapper.__name__)
    if (members := _fixed_members(function)) is None:
        return Proxy(wrapper)
    vars(wrapper).update(members)
    return wrapper


def _fixed_members(function: Any) -> dict[str, Any] | None:
    """The attributes of a partial, or of a cached or jitted function, which a function can carry at no cost.

    It is None for any other object, as copies of its attributes would go stale.
    """
    if not isinstance(type(function).__call__, WrapperDescriptorType):  # it is called through Python code
        return None
    names = [name for name in dir(function) if not name.startswith("_")]
    if type(function) is functools.partial or all(callable(inspect.getattr_static(function, n, 0)) for n in names):
        return {name: getattr(function, name) for name in names}
    return None


def _wrapper(function: Function, begin: Begin, stream: object) -> Any:
    bodies = (function, type(function).__call__)
    if any(map(inspect.iscoroutinefunction, bodies)):
        return like(function, wrappers.for_coroutine(function, begin))
    if any(map(inspect.isasyncgenfunction, bodies)):
        return like(function, wrappers.for_async_generator(function, begin))
    if any(map(inspect.isgeneratorfunction, bodies)):
        return like(function, wrappers.for_generator(function, begin))
    return like(function, wrappers.for_plain(function, begin, stream))


def _wrap_constructor(cls: Any, begin: Begin, stream: object) -> Any:
    """Make each construction a task, by wrapping `__init__` in place."""
    init = vars(cls).get("__init__")
    has_fields = any(map(vars(cls).get, ("__annotations__", "__annotate_func__")))
    if init is None and has_fields:  # `dataclass`, applied later, would keep our `__init__` and not write its own
        warn(("class", full_name_of(cls)), f"{cls.__name__} is not traced: it has fields, but no __init__ of its own")
        return cls
    if init is None:
        init = _inherited_init(cls)
    elif getattr(init, "_gputrace_class", None) is cls:  # a program may wrap the same class for each request
        init = init.__wrapped__
    cls.__init__ = _wrapper(init, lambda args, *rest: begin(args[1:], *rest), False if callable(stream) else stream)
    cls.__init__._gputrace_class = cls
    return cls


def _inherited_init(cls: Any) -> Function:
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        inherited = super(cls, self).__init__
        # `object.__init__` ignores the arguments of a `__new__` only while nothing overrides it.
        has_new = any("__new__" in vars(base) for base in type(self).__mro__[:-1])
        is_for_new = has_new and getattr(inherited, "__objclass__", None) is object
        inherited() if is_for_new else inherited(*args, **kwargs)

    # So that the class keeps its signature.
    return functools.wraps(cls.__new__ if cls.__init__ is object.__init__ else cls.__init__, assigned=())(__init__)


def name_of(function: Function) -> str:
    if type(function) is FunctionType:
        return function.__name__
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def full_name_of(function: Function) -> str:
    name = function.__qualname__ if hasattr(function, "__qualname__") else name_of(function)
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if module else name


def is_traced(function: object) -> bool:
    """Whether a call of this is a task already, which a hook must not count again."""
    if type(function) is FunctionType:
        return function.__code__.co_filename == _WRAPPERS_FILE
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return getattr(code, "co_filename", None) == _WRAPPERS_FILE
