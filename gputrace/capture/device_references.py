"""Whether a function that is about to be called can reach data on a CUDA device.

PyTorch's operators, and CuPy's in-place ones, leave no trace on the thread that calls them, and a hook on each would
slow the program and change which kernels it picks. So what the call is given and what its code names stand in for that.
"""

import contextlib
import dis
import functools
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice, pairwise
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from gputrace.capture.placement import CPU, device_of, device_of_weights

CURRENT_DEVICE = -2

_MOST_VISITED, _MOST_MEMBERS = 128, 16
_DEVICE_NAME = re.compile(r"cuda(?::(\d{1,3}))?")
_LAUNCHERS = ("RawKernel", "ElementwiseKernel", "ReductionKernel", "Graph", "CUDAGraph")
_FRAMEWORKS = ("torch", "cupy", "dask", "distributed", "gputrace", "numpy")
_PLAIN = frozenset({int, float, bool, bytes, type(None)})
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class _Code(NamedTuple):
    """What a function's code says, with that of the functions inside it."""

    names: frozenset[str]
    texts: tuple[str, ...]  # that name a CUDA device
    calls_cuda: bool  # as in `x.cuda()`
    places_tensors: bool  # as in `x.to(where)` or `device=where`


@functools.lru_cache(maxsize=1024)
def _read(outermost: CodeType) -> _Code:
    codes = [outermost]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
    names = frozenset(name for code in codes for name in code.co_names)
    constants = [constant for code in codes for constant in code.co_consts]
    calls_cuda = "cuda" in names and any(
        first.argval == "cuda" and first.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.opname != "LOAD_ATTR"
        and second.opname != "LOAD_METHOD"
        for code in codes
        for first, second in pairwise(dis.get_instructions(code))
    )  # fmt: skip
    return _Code(
        names,
        tuple(constant for constant in constants if type(constant) is str and _DEVICE_NAME.fullmatch(constant)),
        calls_cuda,
        "to" in names or any(type(constant) is tuple and "device" in constant for constant in constants),
    )


class _Search:
    """A bounded walk that evaluates no property but an array's `device`."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._waiting = deque(roots)
        self._names = {"__call__", "func", "args"}  # those that the code uses, and those of a Dask task
        self._owners: list[object] = []
        self._home: str | None = None
        self._named: int | None = None  # a device's name counts only in code that puts tensors somewhere
        self._places_tensors = False

    def run(self) -> int | None:
        seen: dict[int, object] = {}
        while self._waiting and len(seen) < _MOST_VISITED:
            value = self._waiting.popleft()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                with contextlib.suppress(Exception):  # an odd object, or one that another thread is changing
                    if (found := self._visit(value)) is not None and found != CPU:
                        return found
        return self._named if self._places_tensors else None

    def _visit(self, value: Any) -> int | None:
        kind = type(value)
        library = kind.__module__.partition(".")[0]
        if kind is str or (library, kind.__name__) == ("torch", "device"):
            if match := _DEVICE_NAME.fullmatch(str(value)):
                self._named = int(match[1] or CURRENT_DEVICE)
        elif kind is FunctionType:
            return self._visit_function(value)
        elif kind is MethodType:
            self._waiting += value.__func__, value.__self__
        elif kind is functools.partial:
            self._waiting += value.func, value.args, value.keywords
        elif kind is staticmethod or kind is classmethod:
            self._waiting.append(value.__func__)
        elif issubclass(kind, dict):
            self._waiting += islice(dict.values(value), _MOST_MEMBERS)
        elif issubclass(kind, list | tuple):
            self._waiting += islice((list if issubclass(kind, list) else tuple).__iter__(value), _MOST_MEMBERS)
        elif library in ("torch", "cupy") and kind.__name__ in _LAUNCHERS:
            return CURRENT_DEVICE
        elif issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ())):
            return device_of_weights(value)
        elif (found := device_of(value)) is not None:
            return found
        elif kind is not ModuleType or self._is_own(vars(value)):
            self._owners.append(value)
            self._waiting += _attributes(value, self._names)
        return None

    def _visit_function(self, function: FunctionType) -> int | None:
        if "__wrapped__" in vars(function):
            self._waiting.append(vars(function)["__wrapped__"])
        if not self._is_own(function.__globals__):
            return None
        code = _read(function.__code__)
        if code.calls_cuda and "torch" in sys.modules:
            return CURRENT_DEVICE
        self._places_tensors |= code.places_tensors
        new_names, self._names = code.names - self._names, self._names | code.names
        self._waiting += code.texts
        self._waiting += [function.__globals__[name] for name in code.names if name in function.__globals__]
        self._waiting += function.__defaults__, function.__kwdefaults__
        for owner in self._owners if new_names else ():
            self._waiting += _attributes(owner, new_names)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                self._waiting.append(cell.cell_contents)
        return None

    def _is_own(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a module is the program's. A library's code names devices that it may never use."""
        package, file = namespace["__name__"].partition(".")[0], namespace.get("__file__") or ""
        is_installed = "-packages" in file
        if package in _FRAMEWORKS or package in sys.builtin_module_names:
            return False
        if not is_installed:
            return not file.startswith(_STANDARD_LIBRARY)
        self._home = self._home or package  # the program itself may be installed
        return bool(package == self._home)


def _attributes(value: Any, names: Iterable[str]) -> list[object]:
    classes = (value if issubclass(type(value), type) else type(value)).__mro__
    places = [vars(each) for each in classes[:-1]]
    descriptor = next((place["__dict__"] for place in places if "__dict__" in place), None)
    if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType) and value is not classes[0]:
        places.insert(0, descriptor.__get__(value))  # type: ignore[union-attr]
    found = [place[name] for place in places for name in names if name in place]
    for at, member in enumerate(found):
        if type(member) is MemberDescriptorType:  # a slot
            with contextlib.suppress(AttributeError, TypeError):
                found[at] = member.__get__(value)
    return found


def referenced_device(function: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int | None:
    """The ordinal of the first such device, or CURRENT_DEVICE."""
    return _Search([function, *args[:_MOST_VISITED], *kwargs.values()]).run()
