"""`trace` and `enqueue`: the two ways to start a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from sys import _getframe, modules
from typing import Any, ParamSpec, TypeVar, overload
from weakref import WeakKeyDictionary

from gputrace.capture.activities import Begin, leave, leave_begun
from gputrace.capture.caller_frame import compiling, style_of
from gputrace.capture.calls import begin_call
from gputrace.capture.labels import AttributeMap, Evaluator, Labels, Size, Text, site_of
from gputrace.capture.start import start_in_queue
from gputrace.capture.task import NO_TASK, CompiledTask, Task, handle_of
from gputrace.capture.wrappers import Function
from gputrace.capture.wrapping import full_name_of, is_traced, name_of, wrap
from gputrace.core import observers
from gputrace.core.buffer import buffer
from gputrace.core.span import Span, get_innermost, innermost

P = ParamSpec("P")
R = TypeVar("R")

# So that `gputrace.flow` can make one task, with these labels and a queue phase, of a function that is submitted to it.
labels_of_wrapper: WeakKeyDictionary[Function, tuple[Any, ...]] = WeakKeyDictionary()


class Trace:
    """What `trace(...)` returns: a decorator, and a context manager that gives the task."""

    __slots__ = ("_hold", "_labels", "_open")

    def __init__(self, labels: tuple[Any, ...], hold: bool) -> None:
        self._labels, self._hold = labels, hold
        self._open: list[Span | None] = []  # one object may be entered by several threads

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        traced: Callable[P, R] = wrap(function, self._prepare, self._labels[-1])
        if not self._hold and is_traced(traced):
            labels_of_wrapper[getattr(traced, "__func__", traced)] = self._labels
        return traced

    def _prepare(self, function: Function) -> Begin:
        labels, hold = self._labels, self._hold
        evaluate, name, full_name = Evaluator(Labels(*labels), function), name_of(function), full_name_of(function)
        fixed = None if evaluate.computed else site_of(labels, full_name, name)
        if fixed and not hold:
            return partial(begin_call, fixed, labels)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any], holds_executor: bool, in_coroutine: bool) -> Span:
            values = labels if fixed else evaluate(args, kwargs)
            site = fixed or site_of(values, full_name, name)
            return begin_call(site, values, args, kwargs, holds_executor, in_coroutine, hold)

        return begin

    def __enter__(self) -> Task:
        if ("torch._dynamo" in modules and compiling()) or not buffer.on:
            if not compiling() and observers.of_thread:
                observers.tell_thread(None, self._labels[-1])
            self._open.append(None)
            return NO_TASK
        frame, before = _getframe(1), get_innermost()
        try:
            site = site_of(self._labels, None, frame.f_code.co_name)
            holds_executor, in_coroutine = style_of(frame)
            span = begin_call(site, self._labels, (), {}, holds_executor, in_coroutine, self._hold)
        except RecursionError:  # the stack may still have room for the block
            self._open.append(None)
            return NO_TASK
        except BaseException as error:
            leave_begun(before, error)
            raise
        try:
            task = handle_of(span)
            self._open += (span,)
        except BaseException as error:  # Ctrl-C, after which there will be no `__exit__`
            span.leave(error)
            raise
        return task

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        entered = self._open
        span = entered[0] if len(entered) == 1 or compiling() else self._own_entry()
        entered.remove(span)
        if span is not None:
            try:
                span.leave(error)
            except RecursionError:
                leave(span, None)

    def _own_entry(self) -> Span | None:
        scope = innermost.get()
        while scope is not None and scope not in self._open:
            scope = scope.outer
        return scope if scope is not None or None in self._open else self._open[-1]


@overload
def trace(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def trace(
    *,
    model: Text = None,
    action: Text = None,
    model_version: Text = None,
    action_id: Text = None,
    executor: Text = None,
    pool: Text = None,
    size: Size = None,
    attributes: AttributeMap = None,
    parent: object = None,
    after: Iterable[Task] | Callable[..., Iterable[Task]] | None = None,
    stream: object = None,
    hold: bool = False,
) -> Trace: ...
def trace(
    function: Any = None,
    /,
    *,
    model: object = None,
    action: object = None,
    model_version: object = None,
    action_id: object = None,
    executor: object = None,
    pool: object = None,
    size: object = None,
    attributes: object = None,
    parent: object = None,
    after: object = None,
    stream: object = None,
    hold: bool = False,
) -> Any:
    """Make each call of a function, or one block, a task. On a decorator, any label may be a function of the call."""
    labels = (model, action, model_version, executor, pool, action_id, size, attributes, after, parent, stream)
    return Trace(labels, hold) if function is None else Trace(labels, hold)(function)


def enqueue(
    *,
    model: str | None = None,
    action: str | None = None,
    model_version: str | int | None = None,
    action_id: object = None,
    executor: str | None = None,
    pool: str | None = None,
    size: int | None = None,
    attributes: AttributeMap = None,
    parent: object = None,
    after: Iterable[Task] | Task | None = None,
) -> Task:
    """Start a task that waits in a queue. Use it as a context manager around the put, to fail it if that raises."""
    if "torch._dynamo" in modules and compiling():
        return CompiledTask()  # Dynamo enters only a context manager that it saw being made
    if not buffer.on:
        return NO_TASK
    try:
        return start_in_queue(model, action, model_version, executor, pool, action_id, size, attributes, after, parent)
    except (RecursionError, MemoryError):  # the table of open tasks grows by megabytes at a time
        return NO_TASK
