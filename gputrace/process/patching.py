"""Replace attributes of other people's modules and classes, in a way that can be undone.

A replacement must do just what the original does while tracing is off, as it cannot always be taken away.
"""

import contextlib
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class _Patch:
    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._make = owner, name, make
        self._original = self._own = self._replacement = _ABSENT
        self._is_applied = False

    def apply(self) -> None:
        if self._is_applied:
            return
        self._own = vars(self._owner).get(self._name, _ABSENT)  # a class may only inherit the attribute
        found = getattr(self._owner, self._name) if self._own is _ABSENT else self._own
        if found is not self._replacement:
            if found is not self._original:
                self._original, self._replacement = found, self._make(found)
            setattr(self._owner, self._name, self._replacement)
        elif self._own is found:  # somebody who had kept it has put it back
            self._own = self._original
        self._is_applied = True

    def undo(self) -> None:
        """If another library has wrapped the replacement, taking it away would take that library's away too."""
        if self._is_applied and vars(self._owner).get(self._name) is self._replacement:
            if self._own is _ABSENT:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)
            self._is_applied = False


_patches: dict[tuple[int, str, object], _Patch] = {}
_is_on = True


def patch(owner: Any, name: str, make: Callable[[Any], Any], key: object = None) -> None:
    """Set `owner.name` to `make(original)`, now or when tracing is next turned on.

    A second patch of the same attribute is ignored, unless it has another `key`.
    """
    new = _Patch(owner, name, make)
    if _patches.setdefault((id(owner), name, key), new) is new and _is_on:
        try:
            new.apply()
        except BaseException:
            del _patches[id(owner), name, key]
            raise


def undo_all() -> None:
    """Take off every patch that is still ours, the latest first."""
    global _is_on
    _is_on = False
    for each in reversed(list(_patches.values())):
        each.undo()


def apply_all() -> None:
    global _is_on
    _is_on = True
    for each in list(_patches.values()):
        with contextlib.suppress(AttributeError):  # the program has deleted it
            each.apply()
