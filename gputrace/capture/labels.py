"""A task's labels. On a decorator, each may be a function of the call."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from gputrace.core.sites import Site, site_for
from gputrace.native.twins import twin
from gputrace.process.logs import warn

Text: TypeAlias = str | int | Callable[..., object] | None
Size: TypeAlias = int | Callable[..., object] | None
AttributeMap: TypeAlias = Mapping[str, object] | Callable[..., Mapping[str, object]] | None


class Labels(NamedTuple):
    """The labels as the program gave them. The hot paths use a plain tuple in the same order."""

    model: Any = None
    action: Any = None
    model_version: Any = None
    executor: Any = None
    pool: Any = None
    action_id: Any = None
    size: Any = None
    attributes: Any = None
    after: Any = None
    parent: Any = None
    stream: Any = None


NO_LABELS = Labels()


@twin
def site_of(labels: tuple[Any, ...], function: str | None = None, action: str | None = None, /) -> Site:
    """The site of labels that are all values. `action` is the default for its label."""
    return site_for(labels[0], action if labels[1] is None else labels[1], labels[2], function, labels[3], labels[4])


class Evaluator:
    """Calls the labels that are functions. One that raises is left out, and a stream's makes the task host only."""

    def __init__(self, labels: Labels, function: Callable[..., Any] | None = None) -> None:
        self._labels, self._function = labels, function
        # `model=net` is a slip, and calling it would run the network a second time.
        self.computed = [(at, it) for at, it in enumerate(labels) if callable(it) and not hasattr(it, "forward")]

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if not self.computed:
            return self._labels
        labels = list(self._labels)
        for at, compute in self.computed:
            try:
                labels[at] = compute(*args, **kwargs)
            except Exception as error:
                labels[at] = self._recover(Labels._fields[at], compute, error, args, kwargs)
        return tuple(labels)

    def _recover(
        self, name: str, compute: Callable[..., Any], error: Exception, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> object:
        # The label may name its parameters differently, or expect one that the call left to its default.
        if self._function is not None and isinstance(error, TypeError) and error.__traceback__.tb_next is None:  # type: ignore[union-attr]
            with contextlib.suppress(Exception):
                bound = inspect.signature(self._function).bind(*args, **kwargs)
                bound.apply_defaults()
                return compute(*bound.args, **bound.kwargs)
        warn(
            ("label", name, getattr(compute, "__code__", None)),
            f"the function for {name} raised {type(error).__name__}, so {name} is left out",
        )
        return False if name == "stream" else None
