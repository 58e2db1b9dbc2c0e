"""A call that is given to a pool of threads or processes, and the tasks that record it."""

import sys
from collections.abc import Callable, Sequence
from time import monotonic_ns
from types import FunctionType
from typing import Any, NamedTuple, Self

from gputrace.capture.batches import begin_batch
from gputrace.capture.calls import start_waited
from gputrace.capture.device_use import traced_call
from gputrace.capture.idle_waits import is_wait
from gputrace.capture.labels import NO_LABELS, Labels, site_of
from gputrace.capture.model_calls import is_hooked
from gputrace.capture.start import queued, start
from gputrace.capture.task import Task, begin_exec
from gputrace.capture.trace import labels_of_wrapper
from gputrace.capture.wrapping import full_name_of, is_traced, name_of
from gputrace.core.identity import identity_of, portable, surrounding_parent
from gputrace.core.sites import Site, site_for
from gputrace.core.span import (
    QUEUED,
    Span,
    get_innermost,
    innermost,
    inside_explicit_task,
    set_innermost,
)
from gputrace.core.units import Unit
from gputrace.process.logs import report_fault
from gputrace.queue_waits import consumers
from gputrace.queue_waits.backlog import pool_calls
from gputrace.queue_waits.consumers import Arrival
from gputrace.schema.tracecontext import Identity

_new_tuple = tuple.__new__  # half the cost of calling a named tuple's class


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
    if type(function) is FunctionType:
        return is_traced(function)
    return (
        is_traced(function)
        or is_hooked(function)
        or isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ()))
    )


class UnrunCall(list[Any]):
    """The tasks, labels and offer of a call, without its arguments. It is empty once a thread here has begun it."""

    __slots__ = ()

    def end(self, error: BaseException | None, is_lost: bool) -> None:
        """End the tasks that the pool never ran, or whose process died."""
        tasks, labels, offer = self or ((), NO_LABELS, None)
        pool_calls.pop(id(offer), None)
        for task in _queued(site_of(labels), offer) if offer and is_lost else tasks:
            if (span := task._span) is not None and (span.take_back() if is_lost and error else span.stage == QUEUED):
                task.cancel() if error is None else task.fail(error)
        self.clear()


class Submission:
    """What the pool is given to run. It holds the arguments, so that they are pickled before the tasks are sent."""

    _offer: list[Arrival] | None = None  # the waits, for a function that is a task already
    _labels = NO_LABELS
    _parent: Identity | None = None  # for a call that is not recorded
    _unit: Unit | None = None  # and the unit that it is part of
    _tasks: Sequence[Task] = ()
    _unrun: UnrunCall | None = None

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], origin: Origin | None = None
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self._origin = origin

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
        enqueued_ns, parent, is_inside_task = self._origin or (now, None, inside_explicit_task())
        self._origin = None
        if (is_task and is_chunk) or (not is_task and is_inside_task):
            if type(parent) is Identity:
                self._parent = parent
            elif (scope := innermost.get()) is not None and scope.mutes:
                return False
            elif scope is not None and (scope.kind != "request" or scope.ended_ns is None):
                self._parent = identity_of(scope)
                if not crosses_processes:
                    self._unit = scope.within
                elif scope.within is not None:
                    scope.within.is_elsewhere = True
            return self._parent is not None
        action, executor = name_of(inner), None
        place: str | None = pool
        consumer = consumers.with_items()
        if consumer and (claimed := consumer.claim((None, action), None, bound + self.args, self.kwargs)):
            if claimed[0].queue is not None and is_elastic:
                executor, place = claimed[0].queue, None
            waits = [Arrival(w.enqueued_ns or now, None, w.parent, place, w.inferred, None, executor) for w in claimed]
        elif not is_task and parent is None and not crosses_processes:  # as usual
            site = site_for(None, action, None, full_name_of(inner), None, pool)
            self._tasks = (queued(start(site, NO_LABELS), enqueued_ns or now),)
            return True
        else:
            waits = [_new_tuple(Arrival, (enqueued_ns or now, None, parent, pool, False, None, None))]
        if is_task:
            self._labels = _own_labels(inner, Labels(None, action, None, executor, place))
            around = surrounding_parent()
            parents = [wait.parent or around for wait in waits]
            if crosses_processes:
                parents = [each and portable(each, self._labels.model) for each in parents]
            self._offer = [wait._replace(parent=each) for wait, each in zip(waits, parents, strict=True)]
            if not crosses_processes:
                pool_calls[id(self._offer)] = self._labels[:2], self._offer
        else:
            self._tasks = _queued(site_for(None, action, None, full_name_of(inner), executor, place), waits)
            for task in self._tasks if crosses_processes else ():
                if task._span is not None:
                    task._span.is_for_other_process = True
        return True

    def refuse(self, error: BaseException) -> None:
        """Fail the tasks, as the pool would not take the call."""
        pool_calls.pop(id(self._offer), None)
        for task in self._tasks:
            task.__exit__(None, error, None)

    def watch(self, crosses_processes: bool) -> UnrunCall:
        """Return what ends the tasks if the pool does not. Call it before the pool has the call."""
        unrun = UnrunCall((self._tasks, self._labels, self._offer))
        if not crosses_processes:
            self._unrun = unrun
        return unrun

    def __call__(self) -> Any:
        span, before = None, get_innermost()
        try:
            span = self._begin(before)
        except Exception:
            report_fault()
        try:
            return traced_call(span, self.function, self.args, self.kwargs)
        finally:
            consumers.of_thread.consumer.drop()
            if get_innermost() is not before:
                set_innermost(before)

    def _begin(self, before: Span | None) -> Span | None:
        # `to_thread` brings along the context of its caller, whose exec this thread is not inside.
        scope = self._parent and Span.scope_of(site_for(*[None] * 6), self._parent)
        if scope is not None and self._unit is not None:
            scope.within = self._unit
        if scope is not before:
            set_innermost(scope)
        consumers.of_thread.consumer.offer = self._offer
        if self._offer is not None:
            pool_calls.pop(id(self._offer), None)
        if self._unrun is not None:
            self._unrun.clear()
        tasks = self._tasks
        if len(tasks) > 1 and len(spans := [task._span for task in tasks if task._span is not None]) > 1:
            span = begin_batch(spans, Labels(stream=False), spans[0].site.function, False, True, False)
        else:
            span = begin_exec(tasks[0], False, False, True, False) if tasks else None
        if span is not None:
            span.automatic = True
        return span


def _queued(site: Site, waits: list[Arrival]) -> list[Task]:
    return [queued(start_waited(site, NO_LABELS, wait), wait.enqueued_ns) for wait in waits]


def _own_labels(function: Any, fallback: Labels) -> Labels:
    """As much as is known, before it is called, of the labels of a function or a module that is a task already."""
    if is_hooked(function):
        return fallback
    if not is_traced(function):
        return fallback._replace(model=type(function).__name__, action="forward")
    model, action, *_ = labels_of_wrapper.get(getattr(function, "__func__", function), (None, None))
    action = fallback.action if action is None or callable(action) else action
    return fallback._replace(model=None if callable(model) else model, action=action)
