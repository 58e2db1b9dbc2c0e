"""One exec for many tasks."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from sys import _getframe

from gputrace.capture.caller_frame import compiling, style_of
from gputrace.capture.labels import AttributeMap, Labels, site_of
from gputrace.capture.start import spans_of, start
from gputrace.capture.task import NO_TASK, Task, handle_of
from gputrace.core import observers
from gputrace.core.recursion import check_room
from gputrace.core.sites import Site, completed
from gputrace.core.span import HOLD, RUNNING, SENT, Span, get_innermost, running
from gputrace.core.span_fields import RawLink

_BATCH = "batch"


class BatchSpan(Span):
    """The span of a batch. Its members end with it, and take over its timings, its result and what was set on it."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.kind = "batch"

    def leave(self, error: BaseException | None, result: object = None) -> None:
        members = self.members
        super().leave(error)
        for member in members:
            if member.stage == RUNNING:
                member.completed_ns = self.completed_ns
                member.stop_running()

    def deliver(self, leaves_group: bool = True) -> None:
        members, self.members = self.members, ()
        super().deliver(leaves_group)
        device = self.device
        for at, member in enumerate(members):
            if member.stage >= SENT:
                continue
            member.batch, member.completed_ns = self, self.completed_ns
            if device is not None:
                member.device = device._replace(share_ns=(device.share_ns + at) // len(members))
            if self.attributes:
                member.attributes = self.attributes | (member.attributes or {})
            if self.marks:
                member.marks = [*(member.marks or ()), *self.marks]
            if self.result == "abandoned":
                member.abandon()
                continue
            if self.result != "ok":
                member.note_result(self.result, self.failure)
                member.stop_holding()
            member.release(_BATCH, self.ended_ns)


def begin_batch(
    spans: list[Span], labels: Labels, function: str | None, hold: bool, holds_executor: bool, in_coroutine: bool
) -> Span | None:
    """Enter one exec for these tasks. Labels that are not given are those that all the members share."""
    check_room()
    members = [span for span in spans if span.start_exec()]
    if not members:
        return None
    site = site_of(labels, function)
    sites = {member.site for member in members}
    shared = {name: {getattr(other, name) for other in sites} for name in ("model", "action", "executor", "pool")}
    site = completed(site, **{name: found.pop() for name, found in shared.items() if len(found) == 1})
    span = start(site, labels, BatchSpan)
    if any(member.within is not span.within for member in members):
        _leave_unit(span, labels.parent is None)
    sizes = [member.size for member in members if member.size is not None]
    if span.size is None and sizes:
        span.size = min(sum(sizes), (1 << 63) - 1)
    span.members, span.batch_size, span.detailed = members, len(members), True
    span.links += tuple([(*member.ids(), "member") for member in members])
    to_batch: tuple[RawLink] = ((*span.ids(), "batch"),)
    inherited = {"model": site.model, "action": site.action, "executor": site.executor, "pool": site.pool}
    member_sites = {other: completed(other, function=function, **inherited) for other in sites}
    for member in members:
        running[member] = None
        member.site, member.batch_size, member.detailed = member_sites[member.site], len(members), True
        member.links += to_batch
        member.keep_open(_BATCH)
        if hold:
            member.keep_open(HOLD)
    span.enter(labels.stream, holds_executor, in_coroutine)
    for member in members:
        member.worker, member.executor, member.started_ns = span.worker, span.executor, span.started_ns
        member.holds_executor, member.outermost = holds_executor, span.outermost
    return span


def _leave_unit(batch: Span, has_default_parent: bool) -> None:
    """Take a batch that serves others out of the request in which its worker happened to be started."""
    batch.within, request = None, get_innermost()
    if has_default_parent and request is not None and request.kind == "request" and batch.parent is not None:
        server_span = (request.parent or request.pending_parent) if request.joined else None
        if batch.parent is request.identity or (isinstance(server_span, tuple) and batch.parent[:2] == server_span[:2]):
            batch.parent = None


class _Batch:
    __slots__ = ("_entered", "_hold", "_labels", "_tasks")

    def __init__(self, tasks: Iterable[Task], labels: Labels, hold: bool) -> None:
        self._tasks = list(tasks) if isinstance(tasks, Iterable) else [tasks]  # held, or they would be abandoned
        self._labels, self._hold = labels, hold
        self._entered: Span | None = None

    def __enter__(self) -> Task:
        if compiling():
            return NO_TASK
        try:
            spans = spans_of(self._tasks, "batch")
            self._entered = begin_batch(spans, self._labels, None, self._hold, *style_of(_getframe(1)))
        except RecursionError:  # the stack may still have room for the block
            return NO_TASK
        if self._entered is None and observers.of_thread:
            observers.tell_thread(None, self._labels.stream)
        return NO_TASK if self._entered is None else handle_of(self._entered)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._entered is not None:
            span, self._entered = self._entered, None
            span.leave(error)


def batch(
    tasks: Iterable[Task],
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
    stream: object = None,
    hold: bool = False,
) -> AbstractContextManager[Task, None]:
    """One exec for many enqueued tasks. The block gets the batch's own task; what is set on it reaches each member."""
    labels = Labels(model, action, model_version, executor, pool, action_id, size, attributes, None, parent, stream)
    return _Batch(tasks, labels, hold)
