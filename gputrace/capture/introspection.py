"""Make a wrapper look like its function, to the tools that do not follow `__wrapped__`."""

import builtins
import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any


def like(function: Any, wrapper: Any) -> Any:
    """A copy of `wrapper` with the names, attributes, defaults, signature and globals of `function`."""
    # Dynamo and the interpreter both cache by code object, so wrappers that shared one would evict each other.
    # TorchScript reads a function's free variables over its globals, so ours get names that no program uses.
    code = wrapper.__code__
    awaitable = getattr(getattr(function, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE
    code = code.replace(
        co_flags=code.co_flags | awaitable, co_freevars=tuple([f"_gputrace_{name}" for name in code.co_freevars])
    )
    copy = FunctionType(code, _Globals(function, wrapper), closure=wrapper.__closure__)
    is_function = inspect.isfunction(function) or inspect.ismethod(function)
    functools.update_wrapper(copy, function, updated=("__dict__",) if is_function else ())
    with contextlib.suppress(Exception):  # a built-in has no defaults, and may have no signature
        copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    with contextlib.suppress(Exception):
        if "__signature__" not in vars(copy):
            _declare(copy, inspect.signature(function))
    return copy


def _declare(wrapper: Any, signature: inspect.Signature) -> None:
    """Give `getfullargspec` the signature, without changing what `inspect.signature` finds."""
    parameters = signature.parameters.values()
    annotations = [signature.return_annotation, *(parameter.annotation for parameter in parameters)]
    if not any(isinstance(annotation, str) for annotation in annotations):
        wrapper.__dict__ = _Attributes(vars(wrapper), __signature__=signature)
    elif all(_is_literal(parameter.default) for parameter in parameters):
        # `inspect.signature(eval_str=True)` would take a `__signature__` as it is, with its strings.
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        if (text := str(bare)).isascii():
            wrapper.__text_signature__ = text


def _is_literal(value: object) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or value is inspect.Parameter.empty or type(value) in (bool, int, str, bytes)


class _Attributes(dict[str, Any]):
    """A wrapper's attributes, whose `__signature__` is not copied: around a bound method it would bring back `self`."""

    def keys(self) -> Any:
        return [name for name in super().__iter__() if name != "__signature__"]

    def __iter__(self) -> Iterator[str]:
        yield from self.keys()


class _Globals(dict[str, Any]):
    """A wrapper's globals: a live view of what its function can name. TorchScript and FastAPI look names up there."""

    __slots__ = ("_function",)

    def __init__(self, function: Any, wrapper: FunctionType) -> None:
        # The wrapper's frames are still known as gputrace's, and it finds its exceptions with no stack to spare.
        super().__init__({name: wrapper.__globals__[name] for name in ("__name__", "__file__", "__builtins__")})
        self.update({name: vars(builtins)[name] for name in vars(builtins).keys() & wrapper.__code__.co_names})
        self._function: Any = function if inspect.isfunction(getattr(function, "__func__", function)) else None

    def _cells(self) -> dict[str, Any]:
        found = {}
        for name, cell in zip(self._function.__code__.co_freevars, self._function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                found[name] = cell.cell_contents
        return found

    def __missing__(self, name: str) -> Any:
        function = self._function
        if function is None:
            raise KeyError(name)
        return self._cells()[name] if name in function.__code__.co_freevars else function.__globals__[name]

    def keys(self) -> Any:
        theirs = () if self._function is None else (*self._function.__globals__, *self._cells())
        return dict.fromkeys([*super().keys(), *theirs]).keys()

    def __iter__(self) -> Iterator[str]:
        yield from self.keys()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return dict, ()
