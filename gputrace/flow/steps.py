"""A step of a chain: the call, the task that records it, and the wait for the work that it started."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from time import monotonic_ns
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from gputrace.capture.labels import Evaluator, Labels, site_of
from gputrace.capture.placement import check_stream
from gputrace.capture.start import add_details, queued, start
from gputrace.capture.task import begin_exec
from gputrace.capture.trace import labels_of_wrapper
from gputrace.capture.wrapping import full_name_of, is_traced, name_of
from gputrace.core import observers
from gputrace.core.buffer import buffer
from gputrace.core.sites import completed
from gputrace.core.span import QUEUED, Span
from gputrace.cuda import streams
from gputrace.flow.pending_work import PendingWork, chosen_stream
from gputrace.process import logs

_PENDING_WORK = "pending work"
_MOST_LINKS = 512  # more would not fit in a line of a recording


class Call(NamedTuple):
    """A function that was submitted or pushed, with its arguments and labels."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Labels  # any of which may be a function of the arguments

    def evaluate(self, labels: Labels) -> Labels:
        return Labels(*Evaluator(labels, self.function)(self.args, self.kwargs))


def overlay(labels: Labels, stronger: Labels) -> Labels:
    return Labels(*[weak if strong is None else strong for weak, strong in zip(labels, stronger, strict=True)])


def call_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], given: Labels) -> Call:
    """Take `gputrace.trace` off a function and keep its labels, so that a step is one task and not two."""
    inner: Any = function
    inner_args, inner_kwargs = args, kwargs
    while type(inner) in (MethodType, functools.partial):
        if type(inner) is MethodType:
            inner, inner_args = inner.__func__, (inner.__self__, *inner_args)
        else:
            inner, inner_args, inner_kwargs = inner.func, (*inner.args, *inner_args), inner.keywords | inner_kwargs
    labels = labels_of_wrapper.get(inner) if is_traced(inner) else None
    if labels is None or _runs_later(inner):
        return Call(function, args, kwargs, given)
    return Call(inner.__wrapped__, inner_args, inner_kwargs, overlay(Labels(*labels), given))


def _runs_later(function: FunctionType) -> bool:
    return bool(function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def _start_span(call: Call, labels: Labels, pool: str, earlier: Sequence[Span], continues: bool) -> Span:
    """Start a step's task. It goes beside the first `earlier` task if it `continues` that one, or has no parent."""
    if continues and labels.parent is None:
        labels = labels._replace(parent=earlier[0])
    span = start(site := site_of(labels, full_name_of(call.function), name_of(call.function)), labels)
    if earlier and span.parent is None:
        labels = labels._replace(parent=earlier[0])
        span = start(site, labels)
    if earlier and labels.parent is earlier[0]:
        _put_beside(span, earlier[0])
    if continues:
        site = earlier[0].site
        version = site.model_version if span.site.model in (None, site.model) else None
        span.site = completed(span.site, model=site.model, model_version=version, executor=site.executor)
    if span.site.executor is None:
        span.site = completed(span.site, pool=pool)
    return span


def _put_beside(span: Span, other: Span) -> None:
    """Make a child of `other` its sibling, if `other` has a parent."""
    span.parent = other.parent or span.parent
    if span.action_id is None and other.action_id is not None:
        span.action_id, span.detailed = other.action_id, True


def _add_computed_labels(span: Span, call: Call) -> None:
    site = span.site
    functions = Labels(*[label if callable(label) else None for label in call.labels])
    found = call.evaluate(functions._replace(parent=None, stream=None, after=None))
    known = site.model, site.action, site.model_version, site.function, site.executor, site.pool
    span.site = completed(site_of(found), *known)
    add_details(span, found.action_id, found.size, found.attributes, None)


class Step:
    """One call in a chain, and its task if tracing is on. `earlier` holds the tasks that it follows.

    It takes the stream, and the place in a trace, of the thread that submits or pushes it.
    """

    pending: PendingWork

    def __init__(self, call: Call, pool: str, earlier: Sequence[Span], *, continues: bool, may_wait: bool) -> None:
        self.stream = chosen_stream()  # unless its labels name one
        self.result: Any = None
        self.error: BaseException | None = None
        self.span: Span | None = None
        self._call = call  # kept until the device has finished with the arguments
        self._is_ready = self._labels_deferred = False
        if buffer.on:
            try:
                span = _start_span(call, self._first_labels(may_wait), pool, earlier, continues and bool(earlier))
                self.span, self._task = span, queued(span, monotonic_ns())
            except Exception:
                logs.report_fault()

    def _first_labels(self, may_wait: bool) -> Labels:
        labels = self._call.labels
        if not any(map(callable, labels[:-1])):
            return labels
        if not may_wait:
            return self._call.evaluate(labels._replace(stream=None))
        self._labels_deferred = True  # an argument may be a future that is not yet done
        return Labels(*[None if callable(label) else label for label in labels])

    def ready(self, earlier: Sequence[Span]) -> None:
        """Start its queue phase: until now it waited for other steps, and not for a worker."""
        span = self.span
        if span is None or self._is_ready or span.stage != QUEUED:
            return
        self._is_ready, span.enqueued_ns = True, monotonic_ns()
        if len(earlier) > _MOST_LINKS:  # the critical path needs those that ended last
            earlier = sorted(earlier, key=lambda other: other.ended_ns or other.completed_ns or 0)[-_MOST_LINKS:]
        if earlier:
            span.links += tuple([(*other.ids(), "after") for other in earlier])
            span.detailed = True

    def cancel(self) -> None:
        if self.span is not None and self.span.stage == QUEUED:
            self._task.cancel()

    def execute(self) -> None:
        """Call the function. Afterwards `stream` is the one to pass on."""
        call = self._call
        if callable(named := call.labels.stream):
            named = call.evaluate(Labels(stream=named)).stream
        stream = self.stream if named is None else named
        current = contextlib.ExitStack()
        try:  # a framework refuses to switch streams on a device that has faulted
            current.enter_context(streams.using(stream))
        except Exception as error:
            self.error, stream = error, False
        self.pending = pending = PendingWork(stream)
        span = self._enter(stream)
        if self.error is None:
            self._invoke()
        has_pending_work = pending.has_any()
        if span is not None:
            if has_pending_work:
                span.keep_open(_PENDING_WORK)
            span.leave(self.error)
        pending.watch(has_failed=self.error is not None)
        with contextlib.suppress(Exception):
            current.close()
        if stream is not None and stream is not False:
            self.stream = stream
        elif self.stream is None:
            self.stream = pending.last_stream

    def end(self) -> None:
        """End the task, now that the pending work is over."""
        if self.error is None:
            self.error = self.pending.error
        if self.span is not None:
            if self.pending.error is not None:
                self.span.note_error(self.pending.error)
            self.span.release(_PENDING_WORK, self.pending.end_ns)

    def _enter(self, stream: object) -> Span | None:
        if self.span is None or self.span.stage != QUEUED:  # untraced, or abandoned meanwhile
            return None
        if self._labels_deferred:
            _add_computed_labels(self.span, self._call)
        span = begin_exec(self._task, stream, False, True, False)
        if span is not None and span.timings:
            check_stream(span, self._call.args, self._call.kwargs, stream)
        return span

    def _invoke(self) -> None:
        thread = threading.get_ident()
        observers.of_thread[thread] = self.pending
        try:
            self.result = self._call.function(*self._call.args, **self._call.kwargs)
        except BaseException as error:
            self.error = error
        finally:
            observers.of_thread.pop(thread, None)
