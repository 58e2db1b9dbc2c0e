"""Put the extension's twins in place of the functions and classes that every task goes through.

What is marked `@twin` is the reference, and is what runs without the extension. A change to it needs the same change in
the C function of that name; `tests/native/test_both_paths.py` compares the two.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from gputrace import native

Reference = TypeVar("Reference", bound=Callable[..., Any])

_extension: Any = native.extension()


class _TwinMethod:
    """Stands in a class's body until the class exists, as a method in C must know its class."""

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, _extension.find_twin(f"{owner.__name__}.{name}", owner))


def twin(reference: Reference) -> Reference:
    """The extension's class, function or method of the same name, if it is in use. Arguments go by position only."""
    if _extension is None:
        return reference
    if isinstance(reference, type):
        return cast(Reference, getattr(_extension, reference.__name__))
    if "." in reference.__qualname__:
        return cast(Reference, _TwinMethod())
    # With the reference's module, it is pickled by a name that a process without the extension has too.
    return cast(Reference, _extension.find_twin(reference.__name__, reference.__module__))


def bind(**objects: object) -> None:
    """Give the twins the objects that they use, under the names in bound.h. None may be replaced afterwards."""
    for name, value in objects.items() if _extension else ():
        _extension.bind(name, value)
