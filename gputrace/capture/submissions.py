"""A call that is given to a pool of threads or processes, and the tasks that record it."""

import functools
import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NamedTuple, Self

from gputrace.capture.batches import begin_batch
from gputrace.capture.calls import start_waited
from gputrace.capture.device_use import traced_call
from gputrace.capture.idle_waits import is_wait
from gputrace.capture.labels import Labels
from gputrace.capture.model_calls import is_hooked
from gputrace.capture.start import queued
from gputrace.capture.task import Task, begin_exec
from gputrace.capture.trace import labels_of_wrapper
from gputrace.capture.wrapping import full_name_of, is_traced, name_of
from gputrace.core.identity import identity_of, portable, surrounding_parent
from gputrace.core.sites import site_for
from gputrace.core.span import QUEUED, Span, innermost, inside_explicit_task
from gputrace.core.units import Unit
from gputrace.process.threads import report_fault
from gputrace.queue_waits import consumers
from gputrace.queue_waits.backlog import pool_calls
from gputrace.queue_waits.consumers import Arrival
from gputrace.schema.tracecontext import Identity


class Origin(NamedTuple):
    """When and where calls were asked for, if another thread gives them to the pool."""

    enqueued_ns: int | None  # None if each call waits only from when it is given
    parent: object
    is_inside_task: bool

    @classmethod
    def here(cls, enqueued_ns: int | None) -> Self:
        parent = surrounding_parent()
        return cls(enqueued_ns, parent and portable(parent), inside_explicit_task())


def is_task_already(function: object) -> bool:
    return (
        is_traced(function)
        or is_hooked(function)
        or isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ()))
    )


class Submission:
    """What the pool is given to run. It holds the arguments, so that they are pickled before the tasks are sent."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], origin: Origin | None = None
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self._origin = origin
        self._offer: list[Arrival] | None = None  # the waits, for a function that is a task already
        self._labels = Labels()
        self._parent: Identity | None = None  # for a call that is not recorded
        self._unit: Unit | None = None  # and the unit that it is part of
        self._tasks: list[Task] = []

    def prepare(
        self, inner: Any, bound: tuple[Any, ...], pool: str, is_chunk: bool, crosses_processes: bool, is_elastic: bool
    ) -> bool:
        """Start the call's tasks, and return whether the pool must be given this object in place of the function.

        `inner` is the program's own function and `bound` its first arguments. With `is_chunk` it is called many times.
        Work that came to an elastic pool from a queue waited for that queue's consumer, and not for the pool.
        """
        now, is_task = monotonic_ns(), is_task_already(inner)
        if not is_task and is_wait(inner):  # no task, but its thread must forget what it takes from a queue
            return not crosses_processes
        origin, self._origin = self._origin or Origin(now, None, inside_explicit_task()), None
        if (is_task and is_chunk) or (not is_task and origin.is_inside_task):
            if type(origin.parent) is Identity:
                self._parent = origin.parent
            elif (scope := innermost.get()) is not None and scope.mutes:
                return False
            elif scope is not None and (scope.kind != "request" or scope.ended_ns is None):
                self._parent = identity_of(scope)
                if not crosses_processes:
                    self._unit = scope.within
                elif scope.within is not None:
                    scope.within.is_elsewhere = True
            return self._parent is not None
        labels = Labels(action=name_of(inner), pool=pool)
        claimed = consumers.claim(labels[:2], None, bound + self.args, self.kwargs)
        waits = claimed or [Arrival(origin.enqueued_ns, None, origin.parent, None, False)]
        if waits[0].queue is not None and is_elastic:
            labels = labels._replace(pool=None, executor=waits[0].queue)
        waits = [
            Arrival(wait.enqueued_ns or now, None, wait.parent, labels.pool, wait.inferred, executor=labels.executor)
            for wait in waits
        ]
        if is_task:
            self._labels, around = _own_labels(inner, labels), surrounding_parent()
            parents = [wait.parent or around for wait in waits]
            if crosses_processes:
                parents = [parent and portable(parent, self._labels.model) for parent in parents]
            self._offer = [wait._replace(parent=parent) for wait, parent in zip(waits, parents, strict=True)]
            if not crosses_processes:
                pool_calls[id(self._offer)] = self._labels[:2], self._offer
        else:
            self._tasks = _queued(labels, full_name_of(inner), waits)
        return True

    def refuse(self, error: BaseException) -> None:
        """Fail the tasks, as the pool would not take the call."""
        pool_calls.pop(id(self._offer), None)
        for task in self._tasks:
            task.__exit__(None, error, None)

    def ending(self) -> Callable[[BaseException | None, bool], None]:
        """A function to call with the outcome's error, and whether the pool lost the call. It keeps no argument."""
        return functools.partial(_end_unrun, list(self._tasks), self._labels, self._offer)

    def __call__(self) -> Any:
        span, before = None, innermost.get()
        try:
            span = self._begin()
        except Exception:
            report_fault()
        try:
            return traced_call(span, self.function, self.args, self.kwargs)
        finally:
            consumers.of_thread.consumer.drop()
            innermost.set(before)

    def _begin(self) -> Span | None:
        # `to_thread` brings along the context of its caller, whose exec this thread is not inside.
        scope = self._parent and Span.scope_of(site_for(*[None] * 6), self._parent)
        if scope is not None and self._unit is not None:
            scope.within = self._unit
        innermost.set(scope)
        consumers.of_thread.consumer.offer = self._offer
        pool_calls.pop(id(self._offer), None)
        spans = [task._span for task in self._tasks if task._span is not None]
        if len(spans) > 1:
            span = begin_batch(spans, Labels(stream=False), spans[0].site.function, False, True, False)
        else:
            span = begin_exec(self._tasks[0], False, False, True, False) if spans else None
        if span is not None:
            span.automatic = True
        return span


def _queued(labels: Labels, function: str | None, waits: list[Arrival]) -> list[Task]:
    return [queued(start_waited(labels, function, wait), wait.enqueued_ns) for wait in waits]


def _own_labels(function: Any, fallback: Labels) -> Labels:
    """As much as is known, before it is called, of the labels of a function or a module that is a task already."""
    if is_hooked(function):
        return fallback
    if not is_traced(function):
        return fallback._replace(model=type(function).__name__, action="forward")
    model, action, *_ = labels_of_wrapper.get(getattr(function, "__func__", function), (None, None))
    action = fallback.action if action is None or callable(action) else action
    return fallback._replace(model=None if callable(model) else model, action=action)


def _end_unrun(
    tasks: list[Task], labels: Labels, offer: list[Arrival] | None, error: BaseException | None, is_lost: bool
) -> None:
    """End the tasks that the pool never ran, or whose process died."""
    pool_calls.pop(id(offer), None)
    for task in _queued(labels, None, offer) if offer and is_lost else tasks:
        if (span := task._span) is not None and (span.take_back() if is_lost and error else span.stage == QUEUED):
            task.cancel() if error is None else task.fail(error)
    tasks.clear()
