"""Recognise a function that only waits for input, such as a queue's `get`. In a pool, it is polling and not work."""

import dis
import functools
import inspect
import itertools
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# By the package that defines them, so that a subclass's own `get` is still work. A sleep, or a wait for an event or a
# lock, stays a task: it keeps its worker from the next call on purpose, and is that call's blocker.
_WAITS = {
    "_queue": ("get", "get_nowait"),
    "builtins": ("input",),
    "multiprocessing": ("get", "get_nowait", "poll", "recv", "recv_bytes"),
    "queue": ("get", "get_nowait"),
    "select": ("poll", "select"),
    "selectors": ("select",),
}
_NAMES = frozenset(itertools.chain(*_WAITS.values()))
_BOOKKEEPING = ("COPY_FREE_VARS", "KW_NAMES", "PRECALL", "PUSH_NULL", "RESUME", "RETURN_VALUE")


def is_wait(function: Any) -> bool:
    """Whether it is a wait of the standard library's, or a lambda that only calls one."""
    if type(function) is FunctionType and function.__name__ not in _NAMES:
        if function.__name__ != "<lambda>":
            return False
        function = _callee_of(function)
    if not issubclass(type(function), FunctionType | MethodType | BuiltinFunctionType):
        return False
    module, owner = function.__module__, getattr(function, "__self__", None)
    if module is None:  # a method in C, or one that was generated for a manager's proxy
        module = type(owner).__module__
    return getattr(function, "__name__", None) in _WAITS.get(str(module).partition(".")[0], ())


def _callee_of(function: FunctionType) -> Any:
    """What a lambda of one call calls, if that can be found without running the program's code."""
    if not (path := _called_path(function.__code__)):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        found = cells[path[0]].cell_contents if path[0] in cells else function.__globals__[path[0]]
        for name in path[1:]:
            owner, found = found, inspect.getattr_static(found, name)
        if len(path) > 1 and type(owner) is not ModuleType and type(found) in (FunctionType, type(dict.get)):
            return found.__get__(owner)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return found


@functools.lru_cache(256)
def _called_path(code: CodeType) -> tuple[str, ...]:
    """The names in `self.inbox.get`, if the code is one call of that with plain arguments."""
    if _NAMES.isdisjoint(code.co_names):
        return ()
    first, *rest = [step for step in dis.get_instructions(code) if step.opname not in _BOOKKEEPING]
    if first.opname not in ("LOAD_DEREF", "LOAD_GLOBAL") or not rest or rest[-1].opname not in ("CALL", "CALL_KW"):
        return ()
    if not all(step.opname.startswith("LOAD_") for step in rest[:-1]):
        return ()
    attributes = itertools.takewhile(lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), rest)
    return first.argval, *(step.argval for step in attributes)
