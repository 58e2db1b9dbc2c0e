"""Parsers for the values of settings, as people type them. Each raises `ValueError` with the cure."""

import math
import os
import re
from collections.abc import Mapping

_QUANTITY = re.compile(r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([^\d\s]*)\s*", re.IGNORECASE)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "": 1.0, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_BYTES = {"": 1.0, "b": 1.0} | {
    prefix + suffix: float(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_LONGEST_S = 1e8  # waits on a lock overflow far beyond this


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    match = _QUANTITY.fullmatch(str(value))
    if match and math.isfinite(number := float(match[1]) * units.get(match[2].lower(), math.nan)):
        return number
    raise ValueError(f"it must be {expected}")


def duration(value: object) -> float:
    """Parse seconds from `250ms`, `2s`, a `timedelta` or a bare number of seconds."""
    number = value.total_seconds() if hasattr(value, "total_seconds") else value
    return min(_quantity(number, _SECONDS, "a duration such as 250ms or 2s"), _LONGEST_S)


def positive_duration(value: object) -> float:
    if seconds := duration(value):
        return seconds
    raise ValueError("it must be above 0")


def byte_size(value: object) -> int:
    if size := int(_quantity(value, _BYTES, "a size such as 64MB or 1GiB")):
        return size
    raise ValueError("it must be above 0")


def count(value: object) -> int:
    number = _quantity(value, {"": 1.0}, "a whole number above 0")
    if number < 1 or not number.is_integer():
        raise ValueError("it must be a whole number above 0")
    return int(number)


def boolean(value: object) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("it must be true or false") from None


def path(value: object) -> str:
    """Make a path absolute, so that a later `chdir`, or a child's, does not move it."""
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value).strip()) or "\0" in text:
        raise ValueError("it must be a path")
    return str(os.path.abspath(os.path.expanduser(text)))


def share(value: object) -> float:
    """Parse a number between 0 and 1 from `0.01`, `1%` or `1/100`."""
    expected = "a share such as 0.01, 1% or 1/100"
    part, slash, whole = str(value).partition("/")
    if slash:
        denominator = _quantity(whole, {"": 1.0}, expected)
        result = _quantity(part, {"": 1.0}, expected) / denominator if denominator else math.inf
    else:
        result = _quantity(value, {"": 1.0, "%": 0.01}, expected)
    if result > 1:
        hint = "" if slash or "%" in part else f". For one in {result:g}, write 1/{result:g}"
        raise ValueError(f"a share cannot exceed 1{hint}")
    return result
