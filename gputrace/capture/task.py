"""The handle that a program holds on a task."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from sys import _getframe, modules
from time import monotonic_ns
from typing import Any, Self

from gputrace.capture import completion, pickling
from gputrace.capture.activities import leave
from gputrace.capture.caller_frame import compiling, style_of
from gputrace.core import identity, observers, values
from gputrace.core.generations import add_tokens
from gputrace.core.identity import otel
from gputrace.core.span import ENDED, HOLD, QUEUED, RUNNING, SCOPES, SENT, Span, first_open, get_innermost
from gputrace.native.twins import bind, twin
from gputrace.process.logs import warn

_MOST_MARKS = 128
_ONE = 1  # compared by identity, as `==` on a tensor would wait for its device


class Task:
    """One request's way through a service. Get it from `enqueue`, `trace` or `current_task`.

    It is small, and can be pickled: the process that executes it exports it. While tracing is off it does nothing.
    """

    __slots__ = ("__weakref__", "_span")

    def __init__(self, _span: Span | None = None) -> None:
        self._span = _span

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An exception in the `enqueue` block fails the task, unless somebody has dequeued it."""
        span = self._span
        # If it was pickled, then it is the send that failed.
        if error is not None and span is not None and span.dequeued_ns is None and span.take_back():
            self.fail(error)

    def dequeue(self) -> None:
        """End the queue phase. Entering the exec implies it."""
        span = self._span
        if span is None:
            return
        if span.stage != QUEUED and not span.take_back():
            span.misuse("dequeue")
        elif span.dequeued_ns is None:
            span.dequeued_ns = monotonic_ns()

    def exec(self, *, stream: object = None, hold: bool = False) -> AbstractContextManager[Task, None]:
        """The block that submits the work. With `hold`, the task stays open until its `async_complete` block ends."""
        if self._span is not None:
            return _exec_block(self, stream, hold)
        if not compiling() and observers.of_thread:
            observers.tell_thread(None, stream)
        return self

    def async_complete(self) -> AbstractContextManager[Task, None]:
        """The block in which the program waits for the result of an `exec(hold=True)`. The task ends with it."""
        return self if self._span is None else _AsyncComplete(self)

    def complete_when(self, awaited: object) -> None:
        """Keep the task open until a future is done, or JAX arrays are ready."""
        if not compiling() and observers.of_thread:
            observers.tell_awaited(awaited)
        if (span := self._open("complete_when")) is not None:
            completion.complete_when(span, awaited)

    def set(self, /, **attributes: object) -> None:
        """Add attributes to the span."""
        if (span := self._open("set")) is not None:
            span.add_attributes(attributes)

    def mark(self, name: str) -> None:
        """Note an instant, such as a first token, as a span event."""
        if (span := self._open("mark")) is None:
            return
        span.progress_ns = now = monotonic_ns()
        if span.marks is None:
            span.marks, span.detailed = [], True
        if len(span.marks) < _MOST_MARKS:
            span.marks.append((values.label(name) or "mark", now))
        else:
            warn("marks", f"a task keeps its first {_MOST_MARKS} marks; later ones are left out")

    def token(self, count: int = 1) -> None:
        """Note that output was produced now. On a batch's or an iteration's own task, each member gets it."""
        # An engine calls this for every token, so `compiling` is spelled out.
        if "torch._dynamo" not in modules or not modules["torch"].compiler.is_dynamo_compiling():
            self._note_tokens(count)

    @twin
    def _note_tokens(self, count: int, /) -> None:
        if (span := self._span) is not None and span.iterating and count is _ONE:
            add_tokens(span, 1)
        else:
            self._add_tokens(count)

    def _add_tokens(self, count: int) -> None:
        if (span := self._span) is None or span.result != "ok":
            return
        if self._open("token") is not None and (tokens := values.size(count, "count")):
            for member in span.members or (span,):
                if member.kind == "task" and member.stage < SENT:
                    add_tokens(member, tokens)

    def complete(self) -> None:
        """End a task that iterations or `hold` keep open. It ends now, or as soon as its last iteration has."""
        if not compiling() and (span := self._span) is not None and span.result == "ok" and self._open("complete"):
            end_hold(self, None)

    def fail(self, error: BaseException | str) -> None:
        """Fail the task. It ends now, or as soon as its exec and its device work have."""
        if (span := self._open("fail")) is not None:
            span.note_error(error)
            span.end_unstarted()

    def cancel(self) -> None:
        """Cancel the task. It ends now, or as soon as its exec and its device work have."""
        if (span := self._open("cancel")) is not None:
            span.note_result("cancelled", None)
            span.stop_holding()
            span.end_unstarted()

    def as_current(self) -> AbstractContextManager[None, None]:
        """A block in which this task is the current OpenTelemetry span, so that other spans nest under it."""
        return nullcontext() if self._span is None else identity.as_current_span(self._span)  # type: ignore[return-value]

    @property
    def traceparent(self) -> str:
        """The W3C header that makes this task a parent in another service. Empty while tracing is off."""
        return "" if self._span is None else identity.published(self._span).traceparent

    def _open(self, what: str) -> Span | None:
        span = None if "torch._dynamo" in modules and compiling() else self._span
        if span is None or span.stage < SENT:
            return span
        if span.stage == SENT and span.is_copy:
            span.take_back()
            return span
        # One that we gave up on, or that is another process's, is no fault of the program's.
        if span.stage == ENDED and span.result != "abandoned":
            span.misuse(what)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return (Task, ()) if self._span is None else (_unpickle, (pickling.send(self._span),))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        site = self._span and self._span.site
        return f"<Task model={site.model!r} action={site.action!r}>" if site else "<Task that records nothing>"

    @twin
    def __del__(self) -> None:
        if (span := self._span) is not None and span.stage < SENT:
            try:  # noqa: SIM105, as `suppress` needs stack too
                self._give_up()
            except RecursionError:  # which Python would print
                pass

    def _give_up(self) -> None:
        if (span := self._span) is None:
            return
        if span.stage == QUEUED and not span.waits:
            span.abandon()
        elif span.waits and HOLD in span.waits:
            span.note_result("abandoned", None)
            span.release(HOLD, monotonic_ns())


class CompiledTask(Task):
    """What `enqueue` gives under `torch.compile`. Dynamo makes one without `__init__`, so it has no finaliser."""

    __slots__ = ()

    def __del__(self) -> None:
        pass


NO_TASK = Task()


def _unpickle(sent: tuple[Any, ...]) -> Task:
    return Task(pickling.receive(sent))


@twin
def handle_of(span: Span, /) -> Task:
    """The one handle of a span whose exec is open."""
    task: Task | None = span.handle
    if task is None:
        task = span.handle = Task(span)
    return task


def current_task() -> Task:
    """The task, or the batch, whose exec is innermost here. Outside any exec, a task that does nothing."""
    if compiling():
        return NO_TASK
    scope = get_innermost()
    while scope is not None and (scope.stage != RUNNING or scope.kind in SCOPES):
        scope = scope.outer
    return NO_TASK if scope is None else handle_of(scope)


@twin
def begin_exec(task: Task, stream: object, hold: bool, holds_executor: bool, in_coroutine: bool, /) -> Span | None:
    """Enter the exec of a task that was enqueued. The caller must `leave` the span that it gets."""
    span = task._span
    if span is None or not span.start_exec():
        return None
    span.handle = task
    if hold:
        span.keep_open(HOLD)
    if (outer := get_innermost()) is not None:
        span.outer = first_open(outer)
    span.otel_context = otel.current()
    span.enter(stream, holds_executor, in_coroutine)
    return span


class _Exec:
    """The block of `Task.exec`. It has no `__init__`, which would double the cost of making one."""

    __slots__ = ("entered", "hold", "stream", "task")

    task: Task
    stream: object
    hold: bool
    entered: tuple[Span | None, Any] | None  # a stack: entering twice is a misuse, whose exit must change nothing

    def __enter__(self) -> Task:
        try:
            holds_executor, in_coroutine = style_of(_getframe(1))
            self.entered = (begin_exec(self.task, self.stream, self.hold, holds_executor, in_coroutine), self.entered)
        except RecursionError:  # the stack may still have room for the block
            self.entered = (None, self.entered)
        return self.task

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        span, self.entered = self.entered or (None, None)
        if span is not None:
            try:
                span.leave(error)
            except RecursionError:
                leave(span, None)


@twin
def _exec_block(task: Task, stream: object, hold: bool, /) -> _Exec:
    block = _Exec()
    block.task, block.stream = task, stream
    block.hold, block.entered = hold, None
    return block


def end_hold(task: Task, error: BaseException | None) -> None:
    """End a held task, as the program has finished waiting for its result."""
    span = task._span
    if span is None or span.stage >= SENT:
        return
    if error is not None:
        span.note_error(error)
    span.release(HOLD, monotonic_ns())
    span.end_unstarted()


class _AsyncComplete:
    __slots__ = ("_task",)

    def __init__(self, task: Task) -> None:
        self._task = task

    def __enter__(self) -> Task:
        span = self._task._span
        if span is not None and span.result == "ok":  # a held task that failed has ended early, and rightly
            self._task._open("async_complete")
        return self._task

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        end_hold(self._task, error)


bind(Task=Task, leave_activity=leave)
