"""What a call's arguments say about its work. Only types and shapes are read, never data."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

LARGEST_BATCH = 4096

_MOST_SEARCHED = 8
_DICT_WRAPPERS = ("BatchEncoding", "BatchFeature")  # Hugging Face's
_LIBRARIES = ("torch", "numpy", "cupy", "jaxlib")

_is_array: dict[type, bool] = {}


def is_array(kind: type) -> bool:
    if (known := _is_array.get(kind)) is None:
        if len(_is_array) > 1024:
            _is_array.clear()
        ours = any(str(base.__module__).partition(".")[0] in _LIBRARIES for base in kind.__mro__)
        known = _is_array[kind] = ours and hasattr(kind, "shape")
    return known


def forget_classes() -> None:
    _is_array.clear()


def subject_of(args: tuple[Any, ...], kwargs: Mapping[str, Any], *, lists: bool) -> Any:
    """The first array among the arguments or in a container of theirs; with `lists`, a list counts as one."""
    given = (*args, *kwargs.values()) if kwargs else args
    for value in given:
        kind = type(value)
        if is_array(kind) or (lists and kind is list):
            return value
    for value in given:
        if type(value) is dict or type(value).__name__ in _DICT_WRAPPERS:
            for part in values_of(value):
                if is_array(type(part)):
                    return part
    return None


def values_of(value: Any) -> list[object]:
    """The first few values of a dict."""
    if type(value).__name__ in _DICT_WRAPPERS:
        value = value.data
    return list(islice(value.values(), _MOST_SEARCHED)) if type(value) is dict else []


def members_of(value: Any) -> Sequence[object]:
    """The first few members of a list, a tuple or a dict."""
    return value[:_MOST_SEARCHED] if type(value) is list or type(value) is tuple else values_of(value)


def rows_of(subject: Any) -> int | None:
    if subject is None:
        return None
    try:
        rows = len(subject) if type(subject) is list else subject.shape[0]
    except Exception:  # it has no dimensions, or ragged ones
        return None
    return rows if type(rows) is int else None


def given_to(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """Each argument, and each element of one that is a list or a tuple."""
    given = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        given.append(value)
        if type(value) is list or type(value) is tuple:
            given += value[:LARGEST_BATCH]
    return given
