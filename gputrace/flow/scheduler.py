"""The nodes of a graph, and the scheduler that runs an executor's nodes until its shutdown or the program's exit."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextvars import copy_context
from typing import Any, ParamSpec

from gputrace.capture import device_timing
from gputrace.capture.labels import Labels
from gputrace.core import observers
from gputrace.core.span import Span
from gputrace.flow.pending_work import chosen_stream, error_of
from gputrace.flow.runs import Run, current_run
from gputrace.flow.steps import Call, Step, call_of
from gputrace.flow.thread_pool import ThreadPool
from gputrace.process import threads
from gputrace.process.fork import reset_in_child

P = ParamSpec("P")

_DEEPEST_CASCADE = 16  # cancellations within cancellations; deeper ones go on in another thread
_MOST_COMPLETERS = 32  # one is the rule; more are started only while callbacks keep the others busy

_active: set[Node] = set()  # of every executor: the nodes that wait for no other future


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
    """A chain of steps. One thread at a time moves it on: the first to `_begin` it, then whichever ends a step."""

    def __init__(self, scheduler: Scheduler, call: Call, parents: Sequence[Any]) -> None:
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
            _active.add(self)
        self._scheduler.workers.put(self._begin)

    def _leave_parents(self) -> None:
        self._steps[0].ready(_tasks_of(self._parents))
        self._parents = ()

    def _cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._begin()

    def _begin(self) -> None:
        with self._lock:
            if self._is_claimed:
                return
            self._is_claimed = True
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


class Scheduler:
    """The open nodes of one executor, and the threads that run their steps and their callbacks."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.workers, self.completions = ThreadPool(name, size), ThreadPool(f"{name}-callbacks", _MOST_COMPLETERS)
        self._changed = threading.Condition()
        self._open: dict[Node, None] = {}
        self._arriving = 0
        self._is_closing = self._is_cancelling = False

    def submit(self, call: Call, parents: Sequence[Any]) -> Future[Any]:
        with self._changed:
            # A graph that adds to itself is still draining.
            if self._is_closing and (_here.node is None or _here.node._scheduler is not self):
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._arriving += 1
        node = None
        try:
            node = Node(self, call, parents)  # outside the lock, as a label may be a function of the program's
            future = node.future
        finally:
            with self._changed:
                self._arriving -= 1
                if node is not None:
                    self._open[node] = None
                self._close_if_drained()
        if self._is_cancelling:
            node.stop()
        node.start()
        return future

    def forget(self, node: Node) -> None:
        _active.discard(node)
        with self._changed:
            del self._open[node]
            self._close_if_drained()

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        with self._changed:
            self._is_closing = True
            self._is_cancelling |= cancel_futures
            nodes = list(self._open) if cancel_futures else []
            self._close_if_drained()
        for node in nodes:
            node.stop()
        if wait and not (self.workers.includes_caller() or self.completions.includes_caller()):
            with self._changed:
                self._changed.wait_for(self._is_drained)
            self.workers.join()
            self.completions.join()

    def release(self) -> None:
        """Shut down, as the executor is garbage. It takes a thread, since the collector may run inside our locks."""
        if not self._is_closing:
            threads.spawn(lambda: self.shutdown(wait=False, cancel_futures=False))

    def _is_drained(self) -> bool:
        return self._is_closing and not self._open and not self._arriving

    def _close_if_drained(self) -> None:
        if self._is_drained():
            self.workers.close()
            self.completions.close()
            self._changed.notify_all()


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
    """Return the result of the step before this one in its chain, or None in the first."""
    return _this_node("previous_result")._result


def _drain() -> None:
    """Wait at exit for the active nodes, as a standard pool does. One that awaits another future might never end."""
    try:
        while _active:
            device_timing.settle(time.monotonic())  # polls, if the thread for that can no longer be started
            time.sleep(0.002)
    finally:
        _active.clear()  # after Ctrl-C, do not wait again


# The first runs in children of `multiprocessing` too. The second comes after the program's other threads and pools.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_drain)  # type: ignore[attr-defined]
atexit.register(_drain)
reset_in_child(_active.clear)
reset_in_child(observers.of_thread.clear)
