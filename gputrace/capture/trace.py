"""`trace` and `enqueue`: the two ways to start a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from sys import _getframe, modules
from time import monotonic_ns
from typing import Any, ParamSpec, TypeVar, overload
from weakref import WeakKeyDictionary

from gputrace.capture.caller_frame import compiling, style_of
from gputrace.capture.fixed_calls import FixedCall
from gputrace.capture.labels import AttributeMap, Evaluator, Labels, Size, Text, new_state
from gputrace.capture.placement import check_stream
from gputrace.capture.start import add_details, create
from gputrace.capture.task import NO_TASK, CompiledTask, Task, handle_of
from gputrace.capture.wrapping import Begin, Function, full_name_of, name_of, wrap
from gputrace.core import arrivals, steps
from gputrace.core.buffer import buffer
from gputrace.core.sites import site_for
from gputrace.core.span import HOLD, RUNNING, State, innermost

P = ParamSpec("P")
R = TypeVar("R")
_new = object.__new__

# So that `gputrace.flow` can make one task, with these labels and a queue phase, of a function that is submitted to it.
labels_of_wrapper: WeakKeyDictionary[Function, tuple[Any, ...]] = WeakKeyDictionary()


class Trace:
    """What `trace(...)` returns: a decorator, and a context manager that gives the task."""

    __slots__ = ("_hold", "_labels", "_open")

    def __init__(self, labels: tuple[Any, ...], hold: bool) -> None:
        self._labels, self._hold = labels, hold
        self._open: list[State | None] = []  # one object may be entered by several threads

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        traced: Callable[P, R] = wrap(function, self._prepare_joined, self._labels[-1])
        if not self._hold:
            labels_of_wrapper[getattr(traced, "__func__", traced)] = self._labels
        return traced

    def _prepare_joined(self, function: Function) -> Begin:
        begin, source = self._prepare(function), arrivals.source
        return begin if source is None or self._hold else source.joined(begin, function, Labels(*self._labels))

    def _prepare(self, function: Function) -> Begin:
        labels, hold = Labels(*self._labels), self._hold
        evaluate, name, full_name = Evaluator(labels, function), name_of(function), full_name_of(function)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any], holds_executor: bool, in_coroutine: bool) -> State:
            values = evaluate(args, kwargs)
            state = new_state(values, full_name, name)
            state.stage = RUNNING
            if hold:
                _hold(state)
            state.enter(values[-1], holds_executor, in_coroutine)
            if state.timing is not None:
                check_stream(state, args, kwargs)
            return state

        if evaluate.computed or hold or any(label is not None for label in labels[5:-1]):
            return begin
        action, stream = name if labels.action is None else labels.action, labels.stream
        site = site_for(labels.model, action, labels.model_version, full_name, labels.executor, labels.pool)

        return FixedCall(site, stream)

    def __enter__(self) -> Task:
        if ("torch._dynamo" in modules and compiling()) or not buffer.on:
            if not compiling() and steps.running:
                steps.note_stream(self._labels[-1])
            self._open.append(None)
            return NO_TASK
        frame = _getframe(1)
        if arrivals.source is not None and not self._hold:
            joined = arrivals.source.begin_block(self._labels, frame)
            if joined is not None:
                self._open.append(joined)
                return handle_of(joined)
        state = new_state(self._labels, None, frame.f_code.co_name)
        self._open.append(state)
        state.stage = RUNNING
        task = state.handle = Task(state)
        if self._hold:
            _hold(state)
        holds_executor, in_coroutine = style_of(frame)
        state.enter(self._labels[-1], holds_executor, in_coroutine)
        return task

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        entered = self._open
        state = entered[0] if len(entered) == 1 or compiling() else self._own_entry()
        entered.remove(state)
        if state is not None:
            state.leave(error)

    def _own_entry(self) -> State | None:
        scope = innermost.get()
        while scope is not None and scope not in self._open:
            scope = scope.outer
        return scope if scope is not None or None in self._open else self._open[-1]


def _hold(state: State) -> None:
    state.keep_open(HOLD)
    handle_of(state)  # if the program does not take the handle, its collection abandons the task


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
    now = monotonic_ns()
    state = create(State, site_for(model, action, model_version, None, executor, pool), parent)
    if action_id is not None or size is not None or attributes is not None or after is not None:
        add_details(state, action_id, size, attributes, after)
    return queued(state, now)


def queued(state: State, enqueued_ns: int | None) -> Task:
    """Put a new state in its queue phase, and give its handle."""
    state.enqueued_ns = enqueued_ns
    state.outer = state.otel_context = None  # its exec will have surroundings of its own
    state.wait_in_queue()
    task = _new(Task)  # a third of the cost of calling the class
    task._state = state
    return task
