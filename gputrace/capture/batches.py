"""One exec for many tasks."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from sys import _getframe
from typing import Any

from gputrace.capture import steps
from gputrace.capture.creation import add_details, create, states_of
from gputrace.capture.frames import compiling, style_of
from gputrace.capture.identity import identity_of
from gputrace.capture.labels import AttributeMap, Labels
from gputrace.capture.sites import completed, site_for
from gputrace.capture.state import HOLD, RUNNING, SENT, State, running
from gputrace.capture.task import NO_TASK, Task, handle_of
from gputrace.pipeline.buffer import buffer
from gputrace.pipeline.entry import RawLink, Site

_BATCH = "batch"


class BatchState(State):
    """Its members wait for it to end, and then take over its timings, its result and what was set on it."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.kind = "batch"
        self.riders: list[State] = []

    def wants_timing(self) -> bool:
        return buffer.gpu_timing == "sampled" and any(identity_of(rider).sampled for rider in self.riders)

    def leave(self, error: BaseException | None, result: object = None) -> None:
        riders = self.riders
        super().leave(error)
        for rider in riders:
            if rider.stage == RUNNING:
                rider.completed_ns = self.completed_ns
                rider.stop_running()

    def deliver(self) -> None:
        riders, self.riders = self.riders, []
        super().deliver()
        device: Any = self.device
        for at, rider in enumerate(riders):
            if rider.stage >= SENT:
                continue
            rider.batch, rider.completed_ns = self, self.completed_ns
            if device is not None:
                rider.device = device._replace(share_ns=(device.share_ns + at) // len(riders))
            if self.attributes:
                rider.attributes = self.attributes | (rider.attributes or {})
            if self.marks:
                rider.marks = [*(rider.marks or ()), *self.marks]
            if self.result == "abandoned":
                rider.abandon()
                continue
            if self.result != "ok":
                rider.note_result(self.result, self.failure)
                rider.stop_holding()
            rider.release(_BATCH, self.ended_ns)


def begin_batch(
    states: list[State], labels: Labels, function: str | None, hold: bool, holds_executor: bool, in_coroutine: bool
) -> State | None:
    """Enter one exec for these tasks. Labels that are not given are those that all the members share."""
    riders = [state for state in states if state.start_exec()]
    if not riders:
        return None
    site = site_for(labels.model, labels.action, labels.model_version, function, labels.executor, labels.pool)
    sites = {rider.site for rider in riders}
    shared = {name: {getattr(other, name) for other in sites} for name in ("model", "action", "executor", "pool")}
    site = completed(site, **{name: found.pop() for name, found in shared.items() if len(found) == 1})
    state = create(BatchState, site, labels.parent)
    add_details(state, labels.action_id, labels.size, labels.attributes, labels.after)
    sizes = [rider.size for rider in riders if rider.size is not None]
    if state.size is None and sizes:
        state.size = min(sum(sizes), (1 << 63) - 1)
    state.stage, state.riders, state.batch_size = RUNNING, riders, len(riders)
    state.links += tuple([(*rider.ids(), "member") for rider in riders])
    to_batch: tuple[RawLink] = ((*state.ids(), "batch"),)
    inherited = {"model": site.model, "action": site.action, "executor": site.executor, "pool": site.pool}
    member_sites = {other: completed(other, function=function, **inherited) for other in sites}
    for rider in riders:
        running[rider] = None
        rider.site, rider.batch_size, rider.detailed = member_sites[rider.site], len(riders), True
        rider.links += to_batch
        rider.keep_open(_BATCH)
        if hold:
            rider.keep_open(HOLD)
    state.enter(labels.stream, holds_executor, in_coroutine)
    for rider in riders:
        rider.seat, rider.executor, rider.started_ns = state.seat, state.executor, state.started_ns
        rider.holds_executor, rider.outermost = holds_executor, state.outermost
    return state


class _Batch:
    __slots__ = ("_entered", "_hold", "_labels", "_tasks")

    def __init__(self, tasks: Iterable[Task], labels: Labels, hold: bool) -> None:
        self._tasks = list(tasks) if isinstance(tasks, Iterable) else [tasks]  # held, or they would be abandoned
        self._labels, self._hold = labels, hold
        self._entered: State | None = None

    def __enter__(self) -> Task:
        if compiling():
            return NO_TASK
        if steps.running:
            steps.note_stream(self._labels.stream)
        states = states_of(self._tasks, "batch")
        self._entered = begin_batch(states, self._labels, None, self._hold, *style_of(_getframe(1)))
        return NO_TASK if self._entered is None else handle_of(self._entered)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._entered is not None:
            state, self._entered = self._entered, None
            state.leave(error)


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
