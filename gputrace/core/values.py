"""Turn the program's values into attributes that any destination takes, keeping no reference and reading no device."""

import enum
import json
import math
import operator
import sys
from collections.abc import Mapping
from itertools import islice
from traceback import walk_tb
from typing import Any, NamedTuple

from gputrace.core.recursion import check_room
from gputrace.native.twins import bind, twin
from gputrace.process.logs import warn
from gputrace.schema.attributes import BY_KEY
from gputrace.schema.record import AttributeValue, Scalar

MOST_ATTRIBUTES = 128
LONGEST_VALUE = 4096
LONGEST_LABEL = 256
_MOST_ITEMS = 128
_MOST_NESTED_ITEMS = 512
_DEEPEST = 4
_FRAMES_TO_CONVERT = 20
_INT64 = 1 << 63
_ARRAY_SIGNS = ("__cuda_array_interface__", "__dlpack__", "__array__", "shape")
_MOST_FRAMES = 40
_LONGEST_STACK = 8192
_WRAPPING_PACKAGES = ("gputrace.capture.", "gputrace.core.", "gputrace.integrations.")

_keys: dict[str, str] = {}


def text(value: str, longest: int = LONGEST_VALUE) -> str:
    """Valid Unicode, of at most `longest` characters."""
    result = str.__str__(value)[: longest + 1]
    if not result.isascii():
        result = result.encode("utf-8", "backslashreplace").decode()
    return result if len(result) <= longest else result[: longest - 1] + "…"


def label(value: object, longest: int = LONGEST_LABEL) -> str | None:
    """A model's name or the like. One that is empty, or cannot be shown, is absent."""
    if value is None or (type(value) is str and value.isascii() and len(value) <= longest):
        return value or None
    try:
        return text(str(convert(value)), longest) or None
    except Exception:
        return None


def size(value: Any, parameter: str = "size") -> int | None:
    """A count of rows or tokens."""
    try:
        number = value if type(value) is int else _scalar(value)
        if isinstance(number, int | float) and 0 <= number < _INT64:
            return int(number)
    except Exception:
        pass
    warn(parameter, f"{parameter} must be a number on the host, not a {type(value).__name__}; it is left out")
    return None


@twin
def add_attributes(into: dict[str, AttributeValue], given: Mapping[Any, Any], /) -> None:
    _add_converted(into, given)


def _add_converted(into: dict[str, AttributeValue], given: Mapping[Any, Any]) -> None:
    """Convert each value alone: one that cannot be converted costs only itself."""
    for name, value in given.items():
        key = _keys.get(name) or _key(name)
        kind = type(value)
        if not (
            (kind is int and -_INT64 <= value < _INT64)
            or (kind is str and value.isascii() and len(value) <= LONGEST_VALUE)
        ):
            try:
                value = None if value is None else convert(value)
            except Exception as error:
                check_room(_FRAMES_TO_CONVERT)  # at the recursion limit, the value is not at fault
                warn(("value", key), f"attribute {key} is left out: showing it raised {type(error).__name__}")
                value = None
            if value is None:
                continue
        if len(into) < MOST_ATTRIBUTES or key in into:
            into[key] = value
        else:
            warn("attributes", f"a task keeps {MOST_ATTRIBUTES} attributes; {key} and any later ones are left out")
            return


def _key(name: object) -> str:
    key = label(name) or "_"
    if key in BY_KEY:
        key = f"user.{key}"
    if type(name) is str and len(name) <= LONGEST_LABEL and len(_keys) < 4096:
        _keys[name] = key
    return key


def convert(value: object) -> AttributeValue:
    if isinstance(value, list | tuple | set | frozenset):
        items = [_scalar(item) for item in islice(value, _MOST_ITEMS)]
        kinds = {type(item) for item in items}
        if kinds == {int, float}:
            return tuple(float(item) for item in items)
        if kinds <= {int} or kinds == {float} or kinds == {bool}:
            return tuple(items)
        return tuple(text(str(item), max(LONGEST_VALUE // len(items), 64)) for item in items)
    return _scalar(value)


def _scalar(value: Any) -> Scalar:
    if isinstance(value, enum.Enum):
        return text(value.value if isinstance(value.value, str) else value.name)
    if isinstance(value, str):
        return text(value)
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        number = operator.index(value)
        if -_INT64 <= number < _INT64:
            return int(number)
        return str(number) if number.bit_length() <= 4096 else f"<int of {number.bit_length()} bits>"
    if isinstance(value, float):
        # Some receivers refuse a whole request over one NaN, however it is spelt as a number.
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if isinstance(value, bytes | bytearray):
        return text(value[: LONGEST_VALUE + 1].decode("utf-8", "backslashreplace"))
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return text(json.dumps(_plain(value, _DEEPEST, [_MOST_NESTED_ITEMS]), ensure_ascii=False))
    return _other(value)


def _other(value: Any) -> Scalar:
    kind: Any = type(value)
    numpy = sys.modules.get("numpy")
    if numpy and (isinstance(value, numpy.generic) or (kind is numpy.ndarray and value.ndim == 0)):
        item = value.item()
        return _scalar(item) if isinstance(item, bool | int | float | str | bytes) else text(str(value))
    if any(hasattr(kind, sign) for sign in _ARRAY_SIGNS):
        shape = getattr(value, "shape", ())
        dimensions = [int(n) for n in shape if isinstance(n, int)] if isinstance(shape, tuple) else ""
        return text(f"<{kind.__name__}{dimensions or ''}>")
    if isinstance(value, BaseException):
        return error_message(value)
    # A `repr`, such as a dataclass's, would print the tensors inside, and so wait for the device.
    return f"<{kind.__name__}>" if kind.__str__ is object.__str__ and value is not None else text(str(value))


def _plain(value: object, depth: int, budget: list[int]) -> object:
    """A container, cut down to what JSON can show in a bounded time."""
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return None if value is None else _scalar(value)
    if not depth:
        return "…"
    room = max(min(budget[0], _MOST_ITEMS), 0)
    budget[0] -= min(len(value), room)
    if isinstance(value, Mapping):
        return {label(key): _plain(item, depth - 1, budget) for key, item in islice(value.items(), room)}
    return [_plain(item, depth - 1, budget) for item in islice(value, room)]


def error_message(error: BaseException) -> str:
    """The exception's message, without printing a tensor that it was given."""
    try:
        shows_arguments = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
        if shows_arguments and not all(isinstance(item, str | int | float | None) for item in error.args):
            return text(", ".join(type(a).__name__ if a is error else str(_scalar(a)) for a in error.args[:8]))
        return text(str(error))
    except Exception:
        return ""


class Failure(NamedTuple):
    """An exception as text, which keeps none of its frames alive."""

    type: str
    message: str
    stack: str


def is_cancellation(error: object) -> bool:
    # By name, since asyncio, concurrent.futures and trio each have their own, and we import none of them.
    names = {kind.__name__ for kind in type(error).__mro__}
    return isinstance(error, BaseException) and not names.isdisjoint(
        ("CancelledError", "Cancelled", "GeneratorExit", "KeyboardInterrupt")
    )


def describe(error: object) -> Failure:
    """The type, message and stack of `error` alone. Source lines are left out, as they would need file reads."""
    if not isinstance(error, BaseException):
        name = error.__name__ if isinstance(error, type) else "_OTHER"  # OpenTelemetry's word for no known type
        return Failure(name, "" if isinstance(error, type) else label(error, LONGEST_VALUE) or "", "")
    kind = type(error)
    prefix = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    name, message = text(prefix + kind.__qualname__, LONGEST_LABEL), error_message(error)
    frames = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in list(walk_tb(error.__traceback__))[-_MOST_FRAMES:]
        if not str(frame.f_globals.get("__name__")).startswith(_WRAPPING_PACKAGES)
    ]
    stack = f"Traceback (most recent call last):\n{''.join(frames)}{name}: {message}" if frames else ""
    return Failure(name, message, text(stack, _LONGEST_STACK))


bind(add_converted=_add_converted, attribute_keys=_keys, MOST_ATTRIBUTES=MOST_ATTRIBUTES, LONGEST_LABEL=LONGEST_LABEL)
