"""The tasks of a library that generates tokens: a call that iterates on its own thread, or an engine's request."""

from collections.abc import Callable, Mapping
from time import monotonic_ns
from typing import Any

from gputrace.capture.calls import begin_call
from gputrace.capture.control_flow import failure_in
from gputrace.capture.device_use import note_device_work
from gputrace.capture.iterations import begin_iteration
from gputrace.capture.labels import Labels, site_of
from gputrace.capture.start import queued, start
from gputrace.capture.task import Task
from gputrace.core.generations import add_tokens, generation_of
from gputrace.core.sites import site_for
from gputrace.core.span import RUNNING, SENT, Span, first_open, get_innermost, reset_innermost, set_innermost
from gputrace.core.worker import this_thread
from gputrace.queue_waits import consumers
from gputrace.schema.tracecontext import Identity

ACTION = "generate"


class GenerateCall:
    """One call of a `generate` method. Its tasks are several if it serves several items from a queue."""

    def __init__(self, names: tuple[str, str, str], inputs: object, rows: int | None, stream: object) -> None:
        """Enter its exec, or take over the task of the `generate` around it. `names`: model, class and function."""
        model, kind, function = names
        outer = first_open(get_innermost())
        self._owns_exec = outer is None or not _is_for_generate(outer)
        if outer is None or self._owns_exec:
            labels = Labels(model, ACTION, size=rows, stream=stream)
            outer = begin_call(site_of(labels, function), labels, (inputs,), {})
        _wait_from_thread_start(outer)
        self.span = outer
        self.tasks = [*outer.members] or [outer]
        self._is_ours = self._owns_exec or outer.is_target  # and not labelled by the program
        self._counted = [task.generation.tokens if task.generation else 0 for task in self.tasks]
        for span in {outer, *self.tasks}:
            span.is_generate_call = span.detailed = True
            if (site := span.site).model is None or (outer.is_target and site.model == kind):
                span.site = site_for(model, site.action, site.model_version, site.function, site.executor, site.pool)

    def describe(self, attributes: Mapping[str, object]) -> None:
        """Give the tasks those of these attributes that they lack."""
        for task in self.tasks:
            task.add_attributes({key: value for key, value in attributes.items() if key not in (task.attributes or ())})

    def divided(self, by_row: list[int]) -> list[int]:
        """Sum a number for each row into one for each task. The rows are taken to be in the order of the tasks."""
        if len(self.tasks) == 1:
            return [sum(by_row)]
        sums, tasks = [0] * len(self.tasks), min(len(self.tasks), len(by_row))
        for row, count in enumerate(by_row):
            sums[row * tasks // len(by_row)] += count
        return sums

    def add_input(self, by_row: list[int]) -> None:
        for task, count in zip(self.tasks, self.divided(by_row), strict=True):
            task.input_tokens += count
            task.add_attributes({"gen_ai.usage.input_tokens": task.input_tokens})
            if self._is_ours or task.size is None:
                task.size = task.input_tokens

    def add_output(self, by_row: list[int], is_correction: bool = False) -> None:
        """Note tokens that were produced now. A correction changes the count, and adds no gap."""
        for at, (task, count) in enumerate(zip(self.tasks, self.divided(by_row), strict=True)):
            # A program that calls `token()` from its streamer keeps the count itself.
            if count and task.stage < SENT and generation_of(task).tokens == self._counted[at]:
                self._counted[at] += count
                if is_correction:
                    generation_of(task).earlier_tokens += count
                else:
                    add_tokens(task, count)

    def begin_step(self, by_row: list[int], stream: object) -> Span | None:
        return begin_step([*self.tasks], self.divided(by_row), stream)

    def leave(self, error: BaseException | None) -> None:
        if self._owns_exec:
            self.span.leave(None if error is None else failure_in(error))


def _wait_from_thread_start(span: Span) -> None:
    """Begin a task's queue phase when its request started its thread, which may first have waited for a lock."""
    if (unit := span.unit) is None or span.worker is None or span.enqueued_ns is not None:
        return
    asked_ns = unit.started_threads.get(span.worker)
    if asked_ns is not None and next((task for task in unit.tasks if task.worker is span.worker), None) is span:
        span.enqueued_ns, span.waited_on_own_thread = asked_ns, True


def _is_for_generate(span: Span) -> bool:
    """Whether it is the exec, on this thread, of a target or a decorated function that is called `generate`."""
    is_named = (span.site.function or "").rpartition(".")[2] == ACTION and span.kind in ("task", "batch")
    return is_named and span.stage == RUNNING and not span.automatic and span.worker is this_thread.current[1]


def inside_generate() -> bool:
    """Whether a call of the library's `generate` here would be part of a task that is open."""
    if (scope := first_open(get_innermost())) is not None and _is_for_generate(scope):
        return True
    while scope is not None and not (scope.is_generate_call and scope.stage == RUNNING):
        scope = scope.outer
    return scope is not None


def begin_step(spans: list[Span], sizes: list[int], stream: object) -> Span | None:
    """Enter an iteration that holds this thread. The caller must `leave` it."""
    if stream is not False:
        note_device_work(stream)
    return begin_iteration(spans, sizes, Labels(action="step", stream=stream), True, False)


def enqueue_request(names: tuple[str, str], prompt: Any, attributes: Mapping[str, object]) -> tuple[Task, Span]:
    """Start the task of a request to an engine, named by its model and function. Dropping the handle abandons it.

    If the caller took the request from a queue, its parent is that of the item.
    """
    model, function = names
    arrivals = consumers.claim((model, ACTION), 1, (prompt,), {})
    parent = arrivals[0].parent if len(arrivals) == 1 else None
    labels = Labels(model, ACTION, size=len(prompt), attributes=attributes, parent=parent)
    span = start(site_of(labels, function), labels)
    return queued(span, monotonic_ns()), span


def relay_taken_item() -> Callable[..., object] | None:
    """Give the parent of the item that this thread took to the items that it puts, until the result is called."""
    arrivals = consumers.claim((None, ACTION), 1, (), {})
    if len(arrivals) != 1 or type(parent := arrivals[0].parent) is not Identity:
        return None
    token = set_innermost(Span.scope_of(site_for(*[None] * 6), parent))
    return lambda *_: reset_innermost(token)


def forget_taken_items() -> None:
    """Note that what this thread took from queues was for no traced work."""
    consumers.of_thread.consumer.drop()
