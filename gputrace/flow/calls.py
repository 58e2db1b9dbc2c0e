"""Take `gputrace.trace` off a submitted function and keep its labels, so that a step is one task and not two."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from gputrace.capture.labels import Evaluator, Labels
from gputrace.capture.trace import labels_of_wrapper


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Labels  # any of which may be a function of the arguments

    def evaluate(self, labels: Labels) -> Labels:
        return Labels(*Evaluator(labels, self.function)(self.args, self.kwargs))


def overlay(labels: Labels, stronger: Labels) -> Labels:
    return Labels(*[weak if strong is None else strong for weak, strong in zip(labels, stronger, strict=True)])


def call_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], given: Labels) -> Call:
    inner: Any = function
    inner_args, inner_kwargs = args, kwargs
    while type(inner) in (MethodType, functools.partial):
        if type(inner) is MethodType:
            inner, inner_args = inner.__func__, (inner.__self__, *inner_args)
        else:
            inner, inner_args, inner_kwargs = inner.func, (*inner.args, *inner_args), inner.keywords | inner_kwargs
    labels = labels_of_wrapper.get(inner) if type(inner) is FunctionType else None
    if labels is None or _runs_later(inner):
        return Call(function, args, kwargs, given)
    return Call(inner.__wrapped__, inner_args, inner_kwargs, overlay(Labels(*labels), given))


def _runs_later(function: FunctionType) -> bool:
    return bool(function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
