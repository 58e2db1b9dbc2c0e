"""Replace attributes of other people's modules and classes, in a way that can be undone.

A replacement must do just what the original does while tracing is off, as it cannot always be taken away.
"""

from collections.abc import Callable
from typing import Any, Protocol

from gputrace.process.logs import report_fault

_ABSENT = object()


class Undoable(Protocol):
    def apply(self) -> None: ...
    def undo(self) -> None: ...


class _Patch:
    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any], keep_while: Callable[[], bool]) -> None:
        self._owner, self._name, self._make, self._keep_while = owner, name, make, keep_while
        self._original = self._own = self._replacement = _ABSENT
        self._is_applied = False

    def apply(self) -> None:
        if self._is_applied:
            return
        self._own = self._find()
        found = getattr(self._owner, self._name) if self._own is _ABSENT else self._own
        if found is not self._replacement:
            if found is not self._original:
                self._original, self._replacement = found, self._make(found)
            setattr(self._owner, self._name, self._replacement)
        elif self._own is found:  # somebody who had kept it has put it back
            self._own = self._original
        self._is_applied = True

    def undo(self) -> None:
        """Put the original back, unless that would also remove another library's wrapper of the replacement."""
        if self._is_applied and self._find() is self._replacement and not self._keep_while():
            if self._own is _ABSENT:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)
            self._is_applied = False

    def _find(self) -> Any:
        """The attribute as it is stored. A class or an instance may only inherit it."""
        stored = getattr(self._owner, "__dict__", None)
        return getattr(self._owner, self._name) if stored is None else stored.get(self._name, _ABSENT)


_patches: dict[object, Undoable] = {}
_suspended: set[object] = set()
_is_on = True


def patch(
    owner: Any, name: str, make: Callable[[Any], Any], key: object = None, keep_while: Callable[[], bool] = bool
) -> None:
    """Set `owner.name` to `make(original)`, now or when tracing is next turned on.

    A second patch of the same attribute is ignored, unless it has another `key`. `undo_all` leaves the patch on
    if `keep_while()` is true.
    """
    add((id(owner), name, key), _Patch(owner, name, make, keep_while))


def add(key: object, change: Undoable) -> None:
    """Apply a change to the process that is undone and applied again with the patches, unless `key` has one."""
    if _patches.setdefault(key, change) is change and _is_on and not _is_suspended(key):
        try:
            change.apply()
        except BaseException:
            del _patches[key]
            raise


def remove(owner: Any, name: str, key: object = None) -> None:
    """Undo a patch for good."""
    if (change := _patches.pop((id(owner), name, key), None)) is not None:
        change.undo()


def suspend(keys: set[object]) -> None:
    """Keep off the changes that have one of these as their key, or as a part of it, and put back all others."""
    global _suspended
    resumed, _suspended = _suspended - keys, keys
    for key, each in reversed(list(_patches.items())):
        if _is_suspended(key):
            each.undo()
    if resumed and _is_on:
        apply_all()


def _is_suspended(key: object) -> bool:
    return key in _suspended or (type(key) is tuple and not _suspended.isdisjoint(key))


def undo_all() -> None:
    """Take off every patch that is still ours, the latest first."""
    global _is_on
    _is_on = False
    for each in reversed(list(_patches.values())):
        each.undo()


def apply_all() -> None:
    """Put on every patch that `undo_all` took off, and those that were asked for since."""
    global _is_on
    _is_on = True
    for key, each in list(_patches.items()):
        try:
            if not _is_suspended(key):
                each.apply()
        except AttributeError:  # the program has deleted it
            pass
        except Exception:
            report_fault()
