"""Whether a function that is about to be called can reach data on a CUDA device.

PyTorch's operators, and CuPy's in-place ones, leave no trace on the thread that calls them, and a hook on each would
slow the program and change which kernels it picks. So what the call is given and what its code names stand in for that.
"""

import functools
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from gputrace.capture.arguments import members_of
from gputrace.capture.placement import CPU, device_of, device_of_weights

CURRENT_DEVICE = -2

_MOST_VISITED = 96
_DEVICE_NAME = re.compile(r"cuda(?::(\d{1,3}))?")
_CUPY_KERNELS = ("RawKernel", "ElementwiseKernel", "ReductionKernel", "Graph")


def referenced_device(function: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int | None:
    """The ordinal of the first such device, or CURRENT_DEVICE. None of the program's code is run to find it."""
    names: set[str] = set()  # that the code uses: an object's other attributes are not followed
    waiting = deque([function, *args[:_MOST_VISITED], *kwargs.values()])
    seen: set[int] = set()
    home = None
    while waiting and len(seen) < _MOST_VISITED:
        if id(value := waiting.popleft()) in seen:
            continue
        seen.add(id(value))
        if (found := _device_named_by(value)) is not None:
            return found
        if type(value) is FunctionType:
            # A library's functions name devices that they may never use, so only the program's own are followed.
            value = getattr(value, "__wrapped__", value)
            home = home or value.__module__.partition(".")[0]
            if type(value) is FunctionType and value.__module__.partition(".")[0] == home:
                waiting += _named_by_function(value, names)
                if "cuda" in names and _uses_torch():
                    return CURRENT_DEVICE
        else:
            waiting += _members(value, names)
    return None


def _uses_torch() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def _device_named_by(value: Any) -> int | None:
    kind = type(value)
    if kind is str or (kind.__name__, kind.__module__) == ("device", "torch"):
        match = _DEVICE_NAME.fullmatch(str(value))
        return None if match is None else int(match[1] or CURRENT_DEVICE)
    if kind.__name__ == "CUDAGraph" or (kind.__name__ in _CUPY_KERNELS and kind.__module__.startswith("cupy")):
        return CURRENT_DEVICE
    is_module = issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ()))
    found = device_of_weights(value) if is_module else device_of(value)
    return None if found == CPU else found


def _named_by_function(function: FunctionType, names: set[str]) -> Iterator[object]:
    codes = [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
        yield from (constant for constant in code.co_consts if type(constant) is str and constant.startswith("cuda"))
        yield from (function.__globals__[name] for name in code.co_names if name in function.__globals__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    yield from function.__defaults__ or ()


def _members(value: Any, names: set[str]) -> list[object]:
    kind = type(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if parts := list(members_of(value)):
        return parts
    if kind.__module__ == "builtins" or issubclass(kind, ModuleType | type):
        return []
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        own = {}
    return [place[name] for place in (own, vars(kind)) for name in (*names, "__call__") if name in place]
