"""One step of an engine that advances many tasks, which stay open afterwards."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from sys import _getframe, modules
from typing import Any
from weakref import ref

from gputrace.capture.caller_frame import compiling, style_of
from gputrace.capture.calls import release_worker_loop
from gputrace.capture.labels import AttributeMap, Labels, site_of
from gputrace.capture.start import add_details, spans_of, start
from gputrace.capture.task import NO_TASK, Task, handle_of
from gputrace.core import observers, values
from gputrace.core.buffer import buffer
from gputrace.core.generations import generation_of, note_latest, pending_iterations
from gputrace.core.recursion import check_room
from gputrace.core.sites import Site, completed
from gputrace.core.span import HOLD, QUEUED, RUNNING, SENT, WAITING, Span, first_open, get_innermost
from gputrace.core.units import announce_work, on_first_unit
from gputrace.core.worker import this_thread
from gputrace.native.twins import twin
from gputrace.process.logs import warn
from gputrace.queue_waits import consumers

_MOST_LINKS = 128


class IterationSpan(Span):
    """The span of an iteration. It does next to nothing for each member: the writer works out their parts in it."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.kind, self.detailed = "iteration", True
        self.sizes: list[Any] | None = None  # as the program gave them, if they are plain numbers
        self.host: Span | None = None  # the member in whose exec it runs
        self.is_overlapped = self.is_delivered = False  # the first: its thread began another before it had ended
        self.waiters: list[Span] = []
        self.runner: ref[Any] | None = None  # the asyncio task that runs it
        self.runner_id: int | None = None  # which the writer compares, when that task may be gone

    def keep_member_open(self, member: Span) -> None:
        """Keep a task from ending before this has, so that its span has this iteration's time."""
        member.keep_open(self)
        self.waiters.append(member)
        if self.is_delivered:  # by another thread, meanwhile
            member.release(self, self.last_ns())

    def last_ns(self) -> int:
        return max(self.completed_ns or 0, self.ended_ns or 0)

    def leave(self, error: BaseException | None, result: object = None) -> None:
        members = self.members
        super().leave(error)
        if self.host is None and self.worker is not None and self.completed_ns is not None:
            note_latest(self.worker, self.completed_ns, members, self.runner)

    def deliver(self, leaves_group: bool = True) -> None:
        members = self.members  # the writer drops them
        if self.is_overlapped and (device := self.device) is not None:
            # Its last event came after the launch of the next iteration, whose work is no part of its own.
            self.ended_ns = device.start_ns + device.share_ns
            self.device = device._replace(end_ns=self.ended_ns, gpu_ns=device.share_ns)
        if self.result in ("failed", "cancelled"):
            self._pass_on_failure(members)
        super().deliver(leaves_group)
        self.is_delivered = True
        pending_iterations.pop(self, None)
        while self.waiters:
            self.waiters.pop().release(self, self.last_ns())

    def _pass_on_failure(self, members: Iterable[Span]) -> None:
        """An engine may try again, as after running out of memory. A device that has faulted does not recover."""
        is_final = self.failure is not None and self.failure.type.endswith("DeviceError")
        for member in members:
            if is_final:
                self.keep_member_open(member)
            if is_final or (self in (member.waits or ()) and member.stage == WAITING and HOLD not in member.waits):  # type: ignore[operator]
                member.note_result(self.result, self.failure)
                member.stop_holding()
            elif member.iterating:
                member.iterating, generation_of(member).failure = False, (self.result, self.failure)


def begin_iteration(
    spans: list[Span], sizes: list[Any] | None, labels: Labels, holds_executor: bool, in_coroutine: bool
) -> Span | None:
    """Enter an iteration of these tasks, which the caller must `leave`. It keeps both lists."""
    check_room()
    others = _not_iterating(spans)
    if others and (ended := {span for span in others if not _can_iterate(span)}):
        sizes = sizes and [size for span, size in zip(spans, sizes, strict=True) if span not in ended]
        spans, others = [span for span in spans if span not in ended], [s for s in others if s not in ended]
    if not spans:
        return None
    span = _start(spans, labels, others)
    span.members, span.sizes, span.batch_size = spans, sizes, len(spans)
    if (runner := _asyncio_task()) is not None:
        span.runner, span.runner_id = ref(runner), id(runner)
    if span.host is None:
        _take_thread(span, holds_executor)
    if others and (first := [member for member in others if member.generation is None]):
        span.links = tuple([(*member.ids(), "member") for member in first[:_MOST_LINKS]])
    pending_iterations[span] = None
    span.enter(labels.stream, holds_executor, in_coroutine)
    for member in others:
        _join(member, span)
    if on_first_unit and span.host is None:
        announce_work()
    return span


@twin
def _not_iterating(spans: list[Span], /) -> list[Span]:
    return [span for span in spans if not span.iterating]


def _asyncio_task() -> object:
    try:
        asyncio = modules.get("asyncio")
        return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
    except AttributeError:  # another thread is still importing it
        return None


def _can_iterate(span: Span) -> bool:
    if span.kind == "task" and (span.stage < SENT or span.take_back()):
        return True
    if span.kind != "task":
        warn("iteration", "iteration takes tasks, and not a batch, a group or another iteration; those are ignored")
    elif span.result == "ok":  # a task that was cancelled may well be in a step that had been scheduled
        span.misuse("iteration")
    return False


def _start(members: list[Span], labels: Labels, others: list[Span]) -> IterationSpan:
    """Start it in a trace of its own, as it serves many, unless it runs inside the exec of its only task."""
    site, outer = site_of(labels), first_open(get_innermost())
    if site.model is None and len(models := {member.site.model for member in members}) == 1:
        site = completed(site, models.pop())
    is_hosted = len(members) == 1 and outer is not None and outer.stage == RUNNING and outer in others
    span: Any
    if is_hosted:
        span = start(site, labels, IterationSpan)
        span.host = outer
    else:
        span = IterationSpan(site)
        span.outer = outer.outer if outer is not None and outer.kind == "iteration" else outer
        if labels.attributes is not None:
            add_details(span, None, None, labels.attributes, None)
    iteration: IterationSpan = span
    return iteration


def _take_thread(span: Span, holds_executor: bool) -> None:
    if consumers.is_tracking and (consumer := consumers.with_items()) is not None:
        consumer.drop()  # the engine's tasks have their own waits, which the next traced call must not take
    release_worker_loop()
    worker = this_thread.current[1]
    if type(earlier := worker.holder) is IterationSpan and holds_executor:
        earlier.is_overlapped, worker.holder = True, None


def _join(member: Span, iteration: IterationSpan) -> None:
    generation = generation_of(member)
    generation.failure = None
    if member.stage == QUEUED and member.begin_iterating(iteration):
        generation.has_own_exec = False
        member.site = completed(member.site, iteration.site.model, None, None, None, *_place_of(iteration.site))
    if member.stage == WAITING and HOLD in (member.waits or ()):
        member.iterating = True
        if HOLD in (member.waits or ()):  # unless another thread has ended it meanwhile
            return
        member.iterating = False
    iteration.keep_member_open(member)


def _place_of(site: Site) -> tuple[str | None, str | None]:
    return site.executor, site.pool


def _plain_sizes(sizes: Any, count: int) -> list[Any] | None:
    """Copy the sizes. A tensor's are not read, as that would wait for its device."""
    if type(sizes) is list and _are_counts(given := sizes.copy()) and len(given) == count:  # as usual
        return given
    try:
        if type(sizes).__module__ == "numpy" or (hasattr(sizes, "is_cpu") and sizes.is_cpu):
            sizes = sizes.tolist()
        if not hasattr(sizes, "shape"):
            given = list(sizes)
            if not (are_counts := _are_counts(given)) and not {int}.issuperset(map(type, given)):
                are_counts = _are_counts(given := list(map(values.size, given)))
            if are_counts and len(given) == count:
                return given
    except Exception:
        pass
    warn("sizes", "sizes must have a number on the host for each task, and none below 0; it is left out")
    return None


@twin
def _are_counts(sizes: list[Any], /) -> bool:
    return {int}.issuperset(map(type, sizes)) and min(sizes, default=0) >= 0 and sum(sizes) < 1 << 63


@twin
def _spans_if_all_traced(tasks: list[Any], /) -> list[Any] | None:
    spans = [task._span for task in tasks if type(task) is Task]
    return spans if len(spans) == len(tasks) and all(spans) else None


class _Iteration:
    __slots__ = ("_entered", "_labels", "_sizes", "_tasks")

    def __init__(self, tasks: Any, sizes: object, labels: Labels) -> None:
        is_many = type(tasks) is list or isinstance(tasks, Iterable)
        self._tasks = list(tasks) if is_many else [tasks]  # held, or they would be abandoned
        self._sizes, self._labels = sizes, labels
        self._entered: list[Span | None] = []

    def __enter__(self) -> Task:
        span = None
        if not compiling():
            try:
                span = begin_iteration(*self._members(), self._labels, *style_of(_getframe(1))) if buffer.on else None
            except RecursionError:  # the stack may still have room for the block
                span = None
            if span is None and observers.of_thread:
                observers.tell_thread(None, self._labels.stream)
        self._entered.append(span)
        return NO_TASK if span is None else handle_of(span)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._entered and (span := self._entered.pop()) is not None:
            span.leave(error)

    def _members(self) -> tuple[list[Span], list[Any] | None]:
        tasks = self._tasks
        sizes = None if self._sizes is None else _plain_sizes(self._sizes, len(tasks))
        if (spans := _spans_if_all_traced(tasks)) is not None:
            return spans, sizes
        are_traced = [isinstance(task, Task) and task._span is not None for task in tasks]
        return spans_of(tasks, "iteration"), sizes and [s for s, is_in in zip(sizes, are_traced, strict=True) if is_in]


def iteration(
    tasks: Iterable[Task],
    *,
    sizes: Iterable[int] | None = None,
    model: str | None = None,
    action: str | None = None,
    model_version: str | int | None = None,
    executor: str | None = None,
    pool: str | None = None,
    attributes: AttributeMap = None,
    stream: object = None,
) -> AbstractContextManager[Task, None]:
    """One step of an engine, which processes `sizes` tokens of these tasks. Each stays open until its `complete()`."""
    labels = Labels(model, action, model_version, executor, pool, None, None, attributes, None, None, stream)
    return _Iteration(tasks, sizes, labels)
