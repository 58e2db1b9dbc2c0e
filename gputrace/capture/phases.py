"""One decorator a phase, joined by a key, for code whose data structures cannot carry a task."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from time import monotonic_ns
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from gputrace.capture.activities import Activity, Begin
from gputrace.capture.batches import begin_batch
from gputrace.capture.labels import AttributeMap, Evaluator, Labels, Size, Text, site_of
from gputrace.capture.placement import check_stream
from gputrace.capture.start import queued, start
from gputrace.capture.task import Task, begin_exec, end_hold
from gputrace.capture.wrappers import Function
from gputrace.capture.wrapping import full_name_of, name_of, wrap
from gputrace.core.buffer import buffer
from gputrace.core.sites import completed
from gputrace.core.span import INHERITED, SENT, Span
from gputrace.native.twins import bind, twin
from gputrace.process.logs import warn
from gputrace.queue_waits import consumers

P = ParamSpec("P")
R = TypeVar("R")
Request = str | Callable[..., object] | None
Finder = Callable[[tuple[Any, ...], dict[str, Any]], object]
Keyed = list[tuple[Hashable, Task]]

_MOST_FAILED = 4096
_NO_KEYWORDS: dict[str, Any] = {}


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...


class _Phase:
    """A decorator that works bare, or called with `request=`."""

    def __init__(self, prepare: Callable[..., Begin]) -> None:
        self._prepare = prepare

    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...
    @overload
    def __call__(self, /, *, request: Request = None, stream: object = None) -> _Decorator: ...
    def __call__(self, function: Any = None, /, *, request: Request = None, stream: object = None) -> Any:
        options = {} if stream is None else {"stream": stream}  # only `exec` takes one

        def decorate(function: Any) -> Any:
            return wrap(function, lambda inner: self._prepare(inner, request, **options))

        return decorate if function is None else decorate(function)


class _Then:
    """An activity made of a callback."""

    __slots__ = ("leave", "produced", "span")

    def __init__(
        self, leave: Callable[..., None], produced: Callable[[object], None] | None = None, span: Span | None = None
    ) -> None:
        self.leave, self.produced, self.span = leave, produced, span


class _Put:
    """The activity of an `enqueue`, whose exception fails its tasks. It has no `__init__`, which would cost more."""

    __slots__ = ("phases", "started")

    phases: Phases
    started: Keyed

    def leave(self, error: BaseException | None, result: object = None) -> None:
        if error is not None:
            for key, task in self.started:
                task.__exit__(None, error, None)
                if task._span and task._span.stage >= SENT:
                    self.phases._forget(key, task)


def _finder(function: Function, request: Request) -> Finder:
    """How to get the request from a call's arguments."""
    if callable(request):
        return lambda args, kwargs: request(*args, **kwargs)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in, such as a deque's `append`
        parameters = []
    names = [parameter.name for parameter in parameters]
    name = request or next(iter(names[1:] if names[:1] in (["self"], ["cls"]) else names), None)
    if name is None:
        return lambda args, kwargs: args[0] if args else None
    if name not in names:
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            warn(("parameter", name), f"{name_of(function)} has no parameter named {name}, so it is not traced")
        return lambda args, kwargs: kwargs.get(name)
    at = names.index(name)
    positional = parameters[at].kind is not inspect.Parameter.KEYWORD_ONLY
    default = None if parameters[at].default is inspect.Parameter.empty else parameters[at].default
    return lambda args, kwargs: args[at] if positional and at < len(args) else kwargs.get(name, default)


class Phases:
    """What `phases(...)` returns: the decorators `enqueue`, `dequeue`, `exec` and `async_complete`."""

    __slots__ = ("__dict__", "__weakref__", "_key", "_tasks")

    def __init__(self, labels: Labels, key: Callable[[Any], Hashable], hold: bool) -> None:
        self._evaluate, self._stream = Evaluator(labels._replace(stream=None)), Evaluator(Labels(stream=labels.stream))
        self._labels, self._site = labels, None if self._evaluate.computed else site_of(labels)
        self._key, self._hold = key, hold
        self._tasks: OrderedDict[Hashable, Task] = OrderedDict()
        self._failed: deque[int] = deque(maxlen=_MOST_FAILED)
        self.enqueue = _Phase(self._prepare_enqueue)
        self.dequeue = _Phase(self._prepare_dequeue)
        self.exec = _Phase(self._prepare_exec)
        self.async_complete = _Phase(self._prepare_async_complete)

    @twin
    def _requests(self, find: Finder, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> tuple[list[Any], bool]:
        """The requests with their keys, and whether they came as a list."""
        try:
            found = find(args, kwargs)
        except Exception as error:
            self._warn_of_finder(error)
            return [], False
        requests, several = [], isinstance(found, list)
        for request in found if several else (found,):  # type: ignore[attr-defined]
            try:
                if request is not None:
                    hash(key := self._key(request))
                    requests.append((key, request))
            except Exception as error:
                self._warn_of_key(error, request)
        return requests, several

    def _warn_of_finder(self, error: Exception) -> None:
        warn(("request", id(self)), f"the function for request raised {type(error).__name__}; the call is untraced")

    def _warn_of_key(self, error: Exception, request: object) -> None:
        message = f"key raised {type(error).__name__} for a {type(request).__name__}, which is left untraced"
        warn(("key", id(self)), message)

    def _start(self, key: Hashable, request: object, enqueued_ns: int | None) -> Task:
        labels = self._labels if self._site else self._evaluate((request,), {})
        task, tasks = queued(start(self._site or site_of(labels), labels), enqueued_ns), self._tasks
        if key in tasks and (older := tasks.pop(key, None)) is not None:
            older.__del__()  # nothing can reach it any more
        tasks[key] = task
        if len(tasks) > buffer.limit:
            with contextlib.suppress(KeyError):
                tasks.popitem(last=False)
        return task

    @twin
    def _waiting(self, key: Hashable, request: object, /) -> Task:
        """The task that is open under this key, or else a new one."""
        task = self._tasks.get(key)
        is_open = task is not None and task._span is not None and task._span.stage < SENT
        return task if is_open else self._start(key, request, None)  # type: ignore[return-value]

    @twin
    def _forget(self, key: Hashable, task: Task, /) -> None:
        if self._tasks.get(key) is task:
            self._tasks.pop(key, None)

    def _prepare_enqueue(self, function: Function, request: Request = None) -> Begin:
        find = _finder(function, request)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any], holds: bool, in_coroutine: bool) -> Activity:
            now, put = monotonic_ns(), _Put()
            put.phases, put.started = self, []
            for key, item in self._requests(find, args, kwargs)[0]:
                put.started.append((key, self._start(key, item, now)))
            return put

        return begin

    def _prepare_dequeue(self, function: Function, request: Request = None) -> Begin:
        def take(find: Finder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for key, item in self._requests(find, args, kwargs)[0]:
                self._waiting(key, item).dequeue()

        if isinstance(request, str):
            find = _finder(function, request)
            return lambda args, kwargs, holds, in_coroutine: take(find, args, kwargs)

        in_result: Finder = (lambda args, _: request(args[0])) if request else (lambda args, _: args[0])

        def taken(error: BaseException | None, result: object = None) -> None:
            if result is not None:
                take(in_result, (result,), _NO_KEYWORDS)

        activity = _Then(taken, functools.partial(taken, None))
        return lambda args, kwargs, holds, in_coroutine: activity

    def _prepare_exec(self, function: Function, request: Request = None, stream: object = None) -> Begin:
        find, name, full_name = _finder(function, request), name_of(function), full_name_of(function)
        streams = self._stream if stream is None else Evaluator(Labels(stream=stream), function)
        fixed_stream = None if streams.computed else streams((), {})[-1]
        fixed_site = self._site and completed(self._site, action=name, function=full_name)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any], holds: bool, in_coroutine: bool) -> Activity | None:
            requests, several = self._requests(find, args, kwargs)
            if not requests:
                return None
            if consumers.is_tracking and (consumer := consumers.with_items()) is not None:
                consumer.drop()  # the program accounts for these items itself
            tasks: dict[Hashable, Task] = {}
            for key, item in requests:
                if key not in tasks:
                    task = tasks[key] = self._waiting(key, item)
                    if (span := task._span) is not None:
                        is_fixed = fixed_site and span.site is self._site
                        span.site = fixed_site if is_fixed else completed(span.site, None, name, None, full_name)  # type: ignore[assignment]
                    if not self._hold:
                        self._forget(key, task)
            chosen = fixed_stream
            if streams.computed:
                chosen = (streams((requests[0][1],), {}) if stream is None else streams(args, kwargs))[-1]
            if several:
                spans = [each._span for each in tasks.values() if each._span]
                begun = begin_batch(spans, Labels(stream=chosen), full_name, self._hold, holds, in_coroutine)
            else:
                begun = begin_exec(task, chosen, self._hold, holds, in_coroutine)
            if begun is not None and begun.timings:
                check_stream(begun, args, kwargs, chosen)
            if begun is None or not self._hold:
                return begun
            return _Then(functools.partial(self._leave_held, begun, tasks), span=begun)

        return begin

    def _leave_held(
        self, span: Span, tasks: dict[Hashable, Task], error: BaseException | None, result: object = None
    ) -> None:
        """Leave an exec with `hold`. A request that failed may never get a reply, so only its key's hash is kept."""
        span.leave(error)
        for key, task in tasks.items():
            if task._span is not None and task._span.result != "ok":
                self._forget(key, task)
                self._failed.append(hash(key))

    def _prepare_async_complete(self, function: Function, request: Request = None) -> Begin:
        find = _finder(function, request)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any], *_: bool) -> Activity | None:
            if not self._hold:
                return None
            ending: Keyed = []
            for key, item in self._requests(find, args, kwargs)[0]:
                task = self._tasks.get(key)
                if task and task._span and task._span.stage != INHERITED:
                    ending.append((key, task))
                elif hash(key) not in self._failed:
                    ending.append((key, self._start_unseen(key, item)))
            return _Then(lambda error, result=None: self._replied(ending, error))

        return begin

    def _start_unseen(self, key: Hashable, request: object) -> Task:
        """A task first met at its last phase, which is then its only one."""
        task = self._start(key, request, None)
        if task._span is not None:
            task._span.completed_ns = monotonic_ns()
        return task

    def _replied(self, ending: Keyed, error: BaseException | None) -> None:
        for key, task in ending:
            end_hold(task, error)
            self._forget(key, task)


def phases(
    *,
    key: Callable[[Any], Hashable] = id,
    model: Text = None,
    action: Text = None,
    model_version: Text = None,
    action_id: Text = None,
    executor: Text = None,
    pool: Text = None,
    size: Size = None,
    attributes: AttributeMap = None,
    parent: object = None,
    stream: object = None,
    hold: bool = False,
) -> Phases:
    """Decorators for the phases of existing code. `key`, and any label, may be a function of the request."""
    labels = Labels(model, action, model_version, executor, pool, action_id, size, attributes, None, parent, stream)
    return Phases(labels, key, hold)


bind(Phases=Phases)
