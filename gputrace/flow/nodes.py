"""A node of a graph: a chain of steps, the futures that it waits for, and its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextvars import copy_context
from typing import Any, ParamSpec, Protocol

from gputrace.capture.labels import Labels
from gputrace.core.span import Span
from gputrace.flow.pending_work import chosen_stream, error_of
from gputrace.flow.runs import Run, current_run
from gputrace.flow.steps import Call, Step, call_of
from gputrace.flow.thread_pool import ThreadPool

P = ParamSpec("P")

_DEEPEST_CASCADE = 16  # cancellations within cancellations; deeper ones go on in another thread


class NodeOwner(Protocol):
    """The scheduler, as its nodes see it."""

    name: str
    workers: ThreadPool
    completions: ThreadPool

    def activate(self, node: Node) -> None: ...
    def forget(self, node: Node) -> None: ...


class _Here(threading.local):
    node: Node | None = None
    cascade = 0


_here = _Here()


class NodeFuture(Future[Any]):
    """A node's future, with what later nodes need to know of it."""

    last_task: Span | None = None
    run: Run | None = None


def _tasks_of(futures: Sequence[object]) -> list[Span]:
    return [future.last_task for future in futures if isinstance(future, NodeFuture) and future.last_task is not None]


class Node:
    """A chain of steps. One thread at a time moves it on: the one that won `_claim`, then whichever ends a step."""

    def __init__(self, scheduler: NodeOwner, call: Call, parents: Sequence[Any]) -> None:
        self._scheduler, self._parents = scheduler, parents
        self._context = copy_context()
        first = Step(call, scheduler.name, _tasks_of(parents), continues=False, may_wait=bool(parents))
        self._steps = [first]  # the next one last
        self._step: Step | None = None
        self._result: Any = None
        self._lock = threading.Lock()
        self._parents_left = len(parents) + 1
        self._is_claimed = self._is_stopped = False
        self.future = NodeFuture()
        self.future.last_task = first.span
        self.future.add_done_callback(self._cancelled)

    def start(self) -> None:
        future, parents = self.future, self._parents
        runs = [current_run.get(), *(parent.run for parent in parents if isinstance(parent, NodeFuture))]
        with self._lock:  # a shutdown may be cancelling it
            if not self._is_claimed:
                future.run = next((run for run in runs if run is not None and run._join(self)), None)
        if future.run is not None and future.run._is_stopped:
            self.stop()
        for parent in parents:
            try:
                parent.add_done_callback(self._parent_done)
            except BaseException:
                future.cancel()
                raise
        self._one_parent_less()

    def stop(self) -> None:
        """Cancel it, or if it has started, skip the steps that have not."""
        self._is_stopped = True
        self.future.cancel()

    def _parent_done(self, parent: Any) -> None:
        if error_of(parent) is None:
            self._one_parent_less()
        elif _here.cascade >= _DEEPEST_CASCADE:
            self._scheduler.completions.put(self.future.cancel)
        else:
            _here.cascade += 1
            try:
                self.future.cancel()
            finally:
                _here.cascade -= 1

    def _one_parent_less(self) -> None:
        with self._lock:
            self._parents_left -= 1
            if self._parents_left or self._is_claimed:
                return
            self._leave_parents()
            self._scheduler.activate(self)
        self._scheduler.workers.put(self._begin)

    def _leave_parents(self) -> None:
        self._steps[0].ready(_tasks_of(self._parents))
        self._parents = ()

    def _claim(self) -> bool:
        with self._lock:
            won, self._is_claimed = not self._is_claimed, True
            return won

    def _cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._begin()

    def _begin(self) -> None:
        if not self._claim():
            return
        if self.future.set_running_or_notify_cancel():
            self._execute()
        else:
            self._leave_parents()
            self._steps.pop().cancel()
            self._leave(CancelledError())

    def _execute(self) -> None:
        if self._is_stopped:
            self._resolve(CancelledError())
            return
        step = self._step = self._steps.pop()
        older = len(self._steps)
        self.future.last_task = step.span or self.future.last_task
        _here.node = self
        try:
            self._context.run(step.execute)
        finally:
            _here.node = None
        for pushed in self._steps[older:]:
            if pushed.stream is None:
                pushed.stream = step.stream
        if not step.pending.defer(lambda: self._move_on(on_worker=False)):
            self._move_on(on_worker=True)

    def _move_on(self, on_worker: bool) -> None:
        step, self._step = self._step, None
        assert step is not None
        step.end()
        self._result, error, step.error = step.result, step.error, None
        if error is None and self._steps:
            self._steps[-1].ready(_tasks_of([self.future]))
            self._scheduler.workers.put(self._execute)
        elif on_worker:
            self._resolve(error)
        else:  # the program's callbacks must not hold up the thread that polls the device, or wait for a busy worker
            self._scheduler.completions.put(lambda: self._resolve(error))

    def _resolve(self, error: BaseException | None) -> None:
        while self._steps:
            skipped = self._steps.pop()
            skipped.ready(_tasks_of([self.future]))
            skipped.cancel()
        try:
            if error is None:
                self.future.set_result(self._result)
            else:
                self.future.set_exception(error)
        finally:
            self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        # A future keeps its callbacks, so a parent's would keep every result downstream of it.
        future, self.future, self._result = self.future, _GONE, None
        del self._context
        try:
            if future.run is not None:
                future.run._part(self, error)
        finally:
            self._scheduler.forget(self)

    def push(self, call: Call) -> None:
        assert self._step is not None
        if (stream := chosen_stream()) is not None:  # the step may have been launching work on it
            self._step.pending.uses(stream)
        self._steps.append(Step(call, self._scheduler.name, _tasks_of([self.future]), continues=True, may_wait=True))


_GONE = NodeFuture()
_GONE.cancel()


def scheduler_here() -> NodeOwner | None:
    """The scheduler of the step that is calling."""
    return None if _here.node is None else _here.node._scheduler


def _this_node(what: str) -> Node:
    if _here.node is None:
        raise RuntimeError(f"{what} works only inside a function that a gputrace.flow.Executor is running.")
    return _here.node


def push_next(fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Run `fn(*args, **kwargs)` on a worker once this step's device work is done. The last pushed runs first.

    The chain's future gets the result of its last step.
    """
    node = _this_node("push_next")
    if not callable(fn):
        raise TypeError(f"push_next takes a function and its arguments, not a {type(fn).__name__}.")
    node.push(call_of(fn, args, kwargs, Labels()))


def previous_result() -> Any:
    """What the step before this one in its chain returned; None in the first."""
    return _this_node("previous_result")._result
