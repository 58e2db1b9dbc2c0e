"""The life of a task, a batch or a group: how it moves from stage to stage, and ends exactly once.

There are no locks, because these functions also run in signal handlers and finalisers. A stage is tested and changed
with no call in between, which the GIL makes atomic.
"""

from __future__ import annotations

from collections import OrderedDict
from contextvars import ContextVar
from sys import modules
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from gputrace.capture import device_timing
from gputrace.core import failures, steps, values
from gputrace.core.buffer import buffer
from gputrace.core.contextvar_guard import pin_context
from gputrace.core.entry import Entry, Failure, Site, draw_random_ids
from gputrace.core.identity import identity_of
from gputrace.core.worker import this_thread
from gputrace.process.threads import report_fault, warn

if TYPE_CHECKING:
    from collections.abc import Mapping

    from gputrace.schema.record import Result

# SENT was pickled, and is another process's to export. INHERITED came through a fork, and is still the parent's.
QUEUED, RUNNING, WAITING, SENT, ENDED, INHERITED = range(6)
HOLD = "hold"
_DEVICE = "device"

innermost: ContextVar[State | None] = ContextVar("gputrace", default=None)  # the enclosing exec or group
# Python makes a new bound method at each call through an imported name, which the hot paths cannot afford.
get_innermost, set_innermost, reset_innermost = innermost.get, innermost.set, innermost.reset
put_finished = buffer.put
running: dict[State, None] = {}
idle: OrderedDict[State, None] = OrderedDict()  # open, but not in an exec; oldest first


class State(Entry):
    """An entry, and what only matters while it is open."""

    __slots__ = ("group", "handle", "otel_context", "outer", "stage", "timing", "token", "waits")

    automatic = False  # made by an integration, not by the program
    other_timings: tuple[Any, ...] = ()  # beside `timing`, for a pool task that uses several streams
    is_copy = False  # unpickled in the process that pickled it

    def __init__(self, site: Site) -> None:
        self.site = site
        self.random_ids = draw_random_ids(192)
        self.kind = "task"
        self.parent = self.identity = self.worker = self.executor = self.holds_executor = None
        self.enqueued_ns = self.dequeued_ns = self.started_ns = self.completed_ns = self.ended_ns = None
        self.attributes = self.exported = None
        self.outermost = self.detailed = False
        self.stage = QUEUED
        self.waits: set[object] | None = None  # what keeps it open after its exec
        self.group: State | None = None
        self.outer: State | None = None  # what was innermost when its exec began
        self.otel_context: object = None  # and OpenTelemetry's context then
        self.timing: Any = None
        self.token: Any = None  # from making it innermost
        self.handle: Any = None  # its `Task`, during the exec only: for longer, the two would form a cycle

    def wait_in_queue(self) -> None:
        idle[self] = None
        if len(idle) > buffer.limit:
            _abandon_oldest()

    def enter(self, stream: object, holds_executor: bool, in_coroutine: bool) -> None:
        """Begin the exec. The caller has moved the stage to RUNNING, and set `outer` and `otel_context`."""
        thread, worker = this_thread.current
        self.worker = worker
        self.executor = executor = self.site.executor or thread._name  # type: ignore[attr-defined]
        self.holds_executor = holds_executor
        try:
            running[self] = None
            if holds_executor:
                holder = worker.holder
                if holder is None:
                    worker.holder = self
                    self.outermost = True
                elif holder.executor != executor and (self.outer is None or self.outer.executor != executor):
                    self.outermost = True
            self.token = innermost.set(self)
            self.started_ns = monotonic_ns()
            if stream is not None or "torch" in modules or "cupy" in modules:
                self._time_stream(stream, in_coroutine)
        except BaseException as error:  # Ctrl-C, which must not leave it the parent of all that follows
            self.leave(error)
            raise

    def _time_stream(self, stream: object, in_coroutine: bool) -> None:
        if steps.running:
            steps.note_stream(stream)
        if stream is not False and (buffer.gpu_timing == "all" or self.wants_timing()):
            self.timing = device_timing.begin(stream, in_coroutine)

    def wants_timing(self) -> bool:
        """Whether it is timed when not every task is."""
        return buffer.gpu_timing == "sampled" and identity_of(self).sampled

    def stop_timing(self) -> None:
        timings, self.timing, self.other_timings = (self.timing, *self.other_timings), None, ()
        for timing in filter(None, timings):
            device_timing.drop(timing)

    def leave(self, error: BaseException | None, result: object = None) -> None:
        """End the exec."""
        now = monotonic_ns()
        if error is not None and isinstance(error, GeneratorExit):
            pin_context()
        worker = self.worker
        if worker is not None and worker.holder is self:
            worker.holder = None
        if innermost.get() is self:
            try:
                innermost.reset(self.token)
            except (ValueError, TypeError):  # it was made innermost in another context, or with no token
                innermost.set(self.outer)
        else:
            self.leave_scope()
        if self.stage == RUNNING:
            self.completed_ns = now
            if error is None and self.waits is None and self.timing is None:
                self.stage = ENDED
                del running[self]
                if self.parent is None and self.identity is None and self.outermost and not self.detailed:
                    row: Any = (
                        self.site, self.random_ids, worker, self.executor,
                        self.enqueued_ns, self.dequeued_ns, self.started_ns, now, self.attributes,
                    )  # fmt: skip
                    self.outer = self.otel_context = None
                    put_finished(row)
                else:
                    self.deliver()
            else:
                self._await_completion(error)
        elif self.timing is not None and self.stage == ENDED:  # abandoned meanwhile, but its events must go back
            self.stop_timing()
        self.handle = self.token = None

    def leave_scope(self) -> None:
        """Stop being innermost, also where a suspended generator has left a block of its own open inside."""
        scope = innermost.get()
        while scope is not None and scope is not self:
            scope = scope.outer
        if scope is self:
            innermost.set(self.outer)

    def _await_completion(self, error: BaseException | None) -> None:
        if error is not None:
            self.note_error(error)
        timing, self.timing = self.timing, None
        if timing is not None:
            self.keep_open(_DEVICE)
        self.stop_running()
        if timing is not None and self.other_timings:
            others, self.other_timings = self.other_timings, ()
            device_timing.end_all([timing, *others], self._device_done)
        elif timing is not None:
            device_timing.end(timing, self._device_done)

    def stop_running(self) -> None:
        if self.stage != RUNNING:
            return
        self.stage = WAITING
        running.pop(self, None)
        if self.waits:
            if self.outermost:
                buffer.notice(self)
            self.wait_in_queue()
        self.end_if_complete()

    def _device_done(self, outcome: device_timing.Times | BaseException | None) -> None:
        if self.stage != WAITING:
            return
        if isinstance(outcome, BaseException):
            self.note_error(outcome)
            self.release(_DEVICE, monotonic_ns())
        elif outcome is None:
            self.release(_DEVICE, None)
        else:
            self.device = outcome
            self.detailed = True
            self.release(_DEVICE, outcome.end_ns)
            if self.stage == WAITING:
                buffer.notice(self)

    def keep_open(self, reason: object) -> None:
        fresh: set[object] = set()
        if self.waits is None:
            self.waits = fresh
        self.waits.add(reason)

    def release(self, reason: object, at_ns: int | None) -> None:
        """One of the things that kept it open came to an end, at `at_ns` if that is known."""
        if self.stage >= SENT or not self.waits or reason not in self.waits:
            return
        if at_ns is not None and (self.ended_ns is None or at_ns > self.ended_ns):
            self.ended_ns = at_ns
        self.waits.discard(reason)
        self.end_if_complete()

    def end_if_complete(self) -> None:
        if self.stage == WAITING and not self.waits:
            self.stage = ENDED
            idle.pop(self, None)
            self.deliver()

    def end_unstarted(self) -> None:
        """End a task that never ran."""
        now = monotonic_ns()
        if self.stage == QUEUED:
            self.stage = ENDED
            self.ended_ns = now
            idle.pop(self, None)
            self.deliver()

    def deliver(self) -> None:
        """Hand over an entry whose stage has just become ENDED."""
        if self.outer is not None:
            self.outer = first_open(self.outer)  # or each task of a long chain would keep all the earlier ones
        self.otel_context = None
        put_finished(self)
        if self.group is not None:
            self.leave_group()

    def leave_group(self) -> None:
        group = self.group
        if group is None:
            return
        if self.result != "ok" and self.parent is group.identity:  # a nested task's failure may have been handled
            group.note_result(self.result, self.failure)
        group.release(self.random_ids, max(self.ended_ns or 0, self.completed_ns or 0) or None)

    def note_error(self, error: object) -> None:
        """Fail or cancel it. After that only its exec and its device work keep it open."""
        try:
            if failures.is_cancellation(error):
                self.note_result("cancelled", None)
            else:
                self.note_result("failed", failures.describe(error))
        except Exception:
            self.note_result("failed", None)
            report_fault()
        self.stop_holding()

    def note_result(self, result: Result, failure: Failure | None) -> None:
        if self.stage < SENT and (self.result == "ok" or self.result == "abandoned"):
            self.result, self.failure, self.detailed = result, failure, True

    def stop_holding(self) -> None:
        """Stop waiting for the program: for a hold, or for what was given to `complete_when`."""
        at_ns = monotonic_ns() if self.stage == WAITING else None
        for reason in list(self.waits or ()):
            if reason is HOLD or type(reason) is object:
                self.release(reason, at_ns)

    def abandon(self) -> None:
        """End it now, whatever it was waiting for."""
        now = monotonic_ns()
        self.note_result("abandoned", None)
        stage = self.stage
        if stage >= SENT:
            return
        self.stage = ENDED
        if stage == RUNNING and self.started_ns is not None:
            self.completed_ns = now
        else:
            self.ended_ns = now
        running.pop(self, None)
        idle.pop(self, None)
        self.deliver()

    def add_attributes(self, attributes: Mapping[Any, Any]) -> None:
        if self.attributes is None:
            self.attributes = {}
        try:
            values.add_attributes(self.attributes, attributes)
        except Exception:
            warn("mapping", f"attributes must be a mapping, not a {type(attributes).__name__}; they are left out")

    def start_exec(self) -> bool:
        """Move a task from its queue to RUNNING, unless that is a misuse."""
        if self.stage == QUEUED or self.take_back():
            self.stage = RUNNING
            idle.pop(self, None)
            return True
        self.misuse("exec")
        return False

    def take_back(self) -> bool:
        """If it was pickled, it turns out to be this process's after all. Returns whether it is now in its queue."""
        if self.stage == SENT:
            self.stage, self.group = QUEUED, None
            self.wait_in_queue()
        return self.stage == QUEUED

    def misuse(self, what: str) -> None:
        if self.stage == INHERITED:
            why = "belongs to the parent of this forked process (pickle a task to hand it over)"
        else:
            why = "has ended" if self.stage == ENDED else "has already been executed"
        warn(("misuse", what), f"{what} is ignored: the task {self.site.action or ''} of {self.site.model} {why}")


def first_open(scope: State | None) -> State | None:
    while scope is not None and scope.stage >= SENT:
        scope = scope.outer
    return scope


def _abandon_oldest() -> None:
    try:
        oldest, _ = idle.popitem(last=False)
    except KeyError:
        return
    if buffer.on:
        message = f"more than buffer_size={buffer.limit:,} tasks are open; the oldest are exported as abandoned"
        warn("open", message, every_s=60)
    oldest.abandon()
