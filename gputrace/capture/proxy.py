"""The stand-in for a traced callable object, whose attributes may change."""

import functools
import sys
from types import MethodType
from typing import Any, Self


class Proxy:
    """Calls a wrapper, and leaves every attribute to the object that it wraps."""

    __slots__ = ("__dict__", "__weakref__", "_traced_call")
    _traced_call: Any

    def __init__(self, wrapper: Any) -> None:
        object.__setattr__(self, "_traced_call", wrapper)
        vars(self).update(__module__=wrapper.__module__, __doc__=wrapper.__doc__, __wrapped__=wrapper.__wrapped__)
        vars(self).update(__qualname__=wrapper.__qualname__.removesuffix("._traced_call"))
        wrapper.__qualname__ = f"{self.__qualname__}._traced_call"  # where pickle finds it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._traced_call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # With the wrapper's `__code__` and the like, `inspect` takes this for a function of the same kind.
        if name.startswith("__") and hasattr(self._traced_call, name):
            return getattr(self._traced_call, name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") or not (hasattr(self.__wrapped__, "__dict__") or hasattr(self.__wrapped__, name)):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return [*{*dir(self.__wrapped__), *vars(self)}]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"<traced {self.__wrapped__!r}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Travel by name, or else as the wrapper does, which cloudpickle sends by value."""
        if self.__module__ != "__main__" and _named_by(self._traced_call) is self:
            return str(self.__qualname__)
        return _unpickle, (self._traced_call,)


def _named_by(wrapper: Any) -> object:
    path, module = wrapper.__qualname__.split(".")[:-1], sys.modules.get(wrapper.__module__)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)


def _unpickle(wrapper: Any) -> Proxy:
    named = _named_by(wrapper)
    return named if isinstance(named, Proxy) and named._traced_call is wrapper else Proxy(wrapper)
