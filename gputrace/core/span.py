"""The span of a task, a batch, an iteration or a group, and its stages from the queue to the end.

Only this module changes a stage. There are no locks, because its functions also run in signal handlers and finalisers.
A stage is tested and changed with no call in between, which the GIL makes atomic.
"""

from __future__ import annotations

from contextvars import ContextVar, Token
from itertools import islice
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Self

from gputrace.core import observers, values
from gputrace.core.buffer import buffer
from gputrace.core.contextvar_guard import pin_context
from gputrace.core.generations import Generation, pending_iterations
from gputrace.core.out_of_memory import OutOfMemoryFailure, with_memory
from gputrace.core.span_fields import TRACE_BITS, SpanFields
from gputrace.core.worker import this_thread
from gputrace.native.twins import bind, twin
from gputrace.process.logs import report_fault, warn

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from gputrace.core.sites import Site
    from gputrace.core.values import Failure
    from gputrace.schema.record import Result
    from gputrace.schema.tracecontext import ForeignParent, Identity

# SENT was pickled, and is another process's to export. INHERITED came through a fork, and is still the parent's.
QUEUED, RUNNING, WAITING, SENT, ENDED, INHERITED = range(6)
HOLD = "hold"
STEP_KINDS = ("step", "remainder")
SCOPES = ("group", "request", *STEP_KINDS)  # the kinds that can be innermost and have no exec

innermost: ContextVar[Span | None] = ContextVar("gputrace", default=None)  # the enclosing exec or group
# Python makes a new bound method at each call through an imported name, which the hot paths cannot afford.
get_innermost, _put_finished = innermost.get, buffer.put
running: dict[Span, None] = {}
idle: dict[Span, None] = {}  # open, but not in an exec; oldest first
_oldest_idle: list[Span] = []  # the oldest last. Many are found at once, as a dict is slow to find its first key.


@twin
def set_innermost(scope: Span | None, /) -> Token[Span | None]:
    """Make a span the innermost. This twin and the next also prevent the crash that contextvar_guard.py describes."""
    return innermost.set(scope)


@twin
def reset_innermost(token: Token[Span | None], /) -> None:
    innermost.reset(token)


class Span(SpanFields):
    """One task, batch or group, with raw stamps from `time.monotonic_ns`. The pipeline makes a `Record` of it."""

    __slots__ = ("__dict__",)

    group: Span | None
    outer: Span | None
    members: Sequence[Span]
    pending_parent: Span | ForeignParent | None

    batch: Span | None = None
    progress_ns = 0  # when it last made a mark, yielded or sent a part of its response
    cancelled_by: tuple[str, ...] = ()  # names of further exceptions that mean no failure
    in_loop: Any = None  # during its exec on a training loop's thread: that loop, and its depth there
    children: Sequence[Span] = ()  # of a step
    is_generate_call = False  # a library's `generate` runs in its exec, and notes its iterations and tokens
    is_target = False  # set only for a target that is called `generate`, whose labels such a call may improve
    input_tokens = 0  # of those calls
    waited_on_own_thread = False  # its queue phase is whatever its thread did first
    is_for_other_process = False  # it was given to a pool of processes, so its queue moves out of sight
    is_copy = False  # unpickled in the process that pickled it

    # The pipeline's own notes.
    skipped_members: list[Span] | None = None  # of a batch
    weight: float | None = None  # of an iteration, if any of its members is sampled

    @classmethod
    def scope_of(cls, site: Site, parent: Identity) -> Self:
        """A scope that gives tasks their parent, whether or not that has ended, and is never exported."""
        scope = cls(site)
        scope.kind, scope.stage, scope.identity = "group", RUNNING, parent
        return scope

    @classmethod
    def muting(cls, site: Site) -> Self:
        """A scope that only mutes the hooks. As it has ended, it is no task's parent and is never exported."""
        scope = cls(site)
        scope.kind, scope.stage, scope.mutes, scope.outer = "group", ENDED, True, get_innermost()
        return scope

    def __deepcopy__(self, memo: object) -> Self:
        """Share it, so that a program can copy an object that holds an open block."""
        return self

    def ids(self) -> tuple[int, int]:
        """The trace's id and the span's."""
        return self.parent.trace_id if self.parent else self.random_ids & TRACE_BITS, self.random_ids >> 128

    def pool(self) -> str | None:
        """The pool that was named, or the thread's unless another executor was named."""
        site = self.site
        return site.pool or (self.worker.pool if self.worker and not site.executor else None)

    @twin
    def wait_in_queue(self) -> None:
        """List it among the open spans that are not in an exec."""
        idle[self] = None
        if len(idle) > buffer.limit:
            _abandon_oldest()

    @twin
    def enter(self, stream: object, holds_executor: bool, in_coroutine: bool, /) -> None:
        """Begin the exec of a new span, or of one that `start_exec` has taken from its queue."""
        if self.stage == QUEUED:
            self.stage = RUNNING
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
            self.token = set_innermost(self)
            self.started_ns = monotonic_ns()
            if observers.of_thread:
                observers.tell_thread(self, stream)
            for observer in observers.everywhere:
                observer.on_start(self, stream, in_coroutine)
        except BaseException as error:  # Ctrl-C, which must not leave it the parent of all that follows
            self.leave(error)
            raise

    def enter_aside(self, stream: object) -> None:
        """Begin an exec that neither holds its thread nor is the parent of what runs inside it."""
        self.enter(stream, False, False)
        reset_innermost(self.token)

    def end_in_past(self, started_ns: int, completed_ns: int) -> None:
        """Deliver a new span, whose exec was at these times."""
        self.stage, self.started_ns, self.completed_ns = ENDED, started_ns, completed_ns
        self.deliver()

    def discard(self) -> None:
        """End it without a record, as it has turned out to be nothing."""
        self.stage = ENDED
        running.pop(self, None)

    def begin_iterating(self, first: Span) -> bool:
        """Take a task from its queue for its first iteration, and hold it open. Returns whether it was in its queue."""
        self.keep_open(HOLD)
        if self.stage != QUEUED:
            return False
        self.stage = WAITING
        self.worker, self.executor, self.holds_executor = first.worker, first.executor, False
        self.started_ns = first.started_ns
        return True

    def open_block(self, reason: object) -> None:
        """Begin a span that has no exec, and that `reason` keeps open."""
        self.stage, self.enqueued_ns = RUNNING, monotonic_ns()
        self.keep_open(reason)
        running[self] = None

    @twin
    def leave(self, error: BaseException | None, result: object = None, /) -> None:
        """End the exec."""
        now = monotonic_ns()
        if error is not None and isinstance(error, GeneratorExit):
            pin_context()
        worker = self.worker
        if worker is not None and worker.holder is self:
            worker.holder = None
        if innermost.get() is self:
            try:
                reset_innermost(self.token)
            except (ValueError, TypeError):  # it was made innermost in another context, or with no token
                set_innermost(self.outer)
        else:
            self.leave_scope()
        if self.stage == RUNNING:
            self.completed_ns = now
            if error is not None:
                self.note_error(error)
        try:
            for observer in observers.everywhere:
                observer.on_end(self)
        finally:
            self.stop_running()
            self.handle = self.token = None

    def leave_scope(self) -> None:
        """Stop being innermost, also where a suspended generator has left a block of its own open inside."""
        scope = innermost.get()
        while scope is not None and scope is not self:
            scope = scope.outer
        if scope is self:
            set_innermost(self.outer)

    @twin
    def stop_running(self) -> None:
        """End the span, unless something keeps it open."""
        if self.stage != RUNNING:
            return
        stage = self.stage = WAITING if self.waits else ENDED
        running.pop(self, None)
        if stage == ENDED:
            self.deliver()
            return
        if self.outermost or self.device is not None:
            buffer.notice(self)
        self.wait_in_queue()
        if self.stage == ENDED:  # another thread released it meanwhile
            idle.pop(self, None)

    @twin
    def keep_open(self, reason: object, /) -> None:
        """Keep the span from ending until `reason` is released."""
        fresh: set[object] = set()
        if self.waits is None:
            self.waits = fresh
        self.waits.add(reason)

    @twin
    def release(self, reason: object, at_ns: int | None, leaves_group: bool = True, /) -> bool:
        """Remove a reason that keeps it open, which ended at `at_ns` if that is known. Returns whether that ends it."""
        if self.stage >= SENT or not self.waits or reason not in self.waits:
            return False
        if reason is HOLD and self.generation is not None:
            self._end_iterating(self.generation)
        if at_ns is not None and (self.ended_ns is None or at_ns > self.ended_ns):
            self.ended_ns = at_ns
        self.waits.discard(reason)
        if self.stage != WAITING or self.waits:
            return False
        self.stage = ENDED
        idle.pop(self, None)
        self.deliver(leaves_group)
        return True

    def _end_iterating(self, generation: Generation) -> None:
        """Give a task the result of its last iteration, and keep it open for those that are still in flight."""
        self.iterating = False
        if generation.failure is not None:
            self.note_result(*generation.failure)
        for iteration in list(pending_iterations):
            if self in iteration.members:
                iteration.keep_member_open(self)

    def end_unstarted(self) -> None:
        """End a task that never ran."""
        now = monotonic_ns()
        if self.stage == QUEUED:
            self.stage = ENDED
            self.ended_ns = now
            idle.pop(self, None)
            self.deliver()

    @twin
    def deliver(self, leaves_group: bool = True, /) -> None:
        """Give the pipeline a span whose stage has just become ENDED."""
        if self.outer is not None:
            self.outer = first_open(self.outer)  # or each task of a long chain would keep all the earlier ones
        self.otel_context = None
        _put_finished(self)
        if self.group is not None and leaves_group:
            self.leave_group()

    def leave_group(self) -> None:
        """Release its group, and the group of each group that this ends. It loops, as groups nest to any depth."""
        span = self
        while (group := span.group) is not None:
            if span.result != "ok" and span.parent is group.identity:  # a nested task's failure may have been handled
                group.note_result(span.result, span.failure)
            if not group.release(span.random_ids, max(span.ended_ns or 0, span.completed_ns or 0) or None, False):
                return
            span = group

    def note_error(self, error: object) -> None:
        """Fail or cancel it. After that only its exec and its device work keep it open."""
        try:
            if values.is_cancellation(error) or type(error).__name__ in self.cancelled_by:
                self.note_result("cancelled", None)
            else:
                self.note_result("failed", with_memory(values.describe(error), error, self, running))
        except Exception:
            self.note_result("failed", None)
            report_fault()
        self.stop_holding()

    def note_result(self, result: Result, failure: Failure | None) -> None:
        if self.stage < SENT and (self.result == "ok" or self.result == "abandoned"):
            self.result, self.failure, self.detailed = result, failure, True
            if type(failure) is OutOfMemoryFailure:
                self.add_attributes(failure.attributes)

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
        if self.generation is not None:
            self._end_iterating(self.generation)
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
        except RecursionError:
            pass
        except Exception:
            warn("mapping", f"attributes must be a mapping, not a {type(attributes).__name__}; they are left out")

    @twin
    def start_exec(self) -> bool:
        """Move a task from its queue to RUNNING, unless that is a misuse."""
        if self.stage == QUEUED or self.take_back():
            self.stage = RUNNING
            idle.pop(self, None)
            return True
        self.misuse("exec")
        return False

    def send(self) -> bool:
        """Leave a task that is in its queue to the process that unpickles it. Returns whether it is that process's."""
        if self.stage == QUEUED:
            self.stage = SENT
            idle.pop(self, None)
            self.leave_group()
        return self.stage == SENT

    def receive(self, is_executable: bool, is_copy: bool) -> None:
        """Take up an unpickled task. Of a copy beside its original, only the one that is used counts."""
        if not is_executable:
            self.stage = ENDED
        elif is_copy:
            self.stage, self.is_copy = SENT, True
        else:
            self.wait_in_queue()

    def disown(self) -> None:
        self.stage, self.iterating = INHERITED, False

    def take_back(self) -> bool:
        """Put a task that was pickled back in this process's queue. Returns whether it is now in its queue."""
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


def first_open(scope: Span | None) -> Span | None:
    while scope is not None and scope.stage >= SENT:
        scope = scope.outer
    return scope


@twin
def inside_explicit_task() -> bool:
    """Whether the caller is inside any exec but a pool's or Dask's. There the automatic hooks record nothing."""
    scope = get_innermost()
    while scope is not None:
        if (scope.stage == RUNNING and scope.kind not in SCOPES and not scope.automatic) or scope.mutes:
            return True
        scope = scope.outer
    return False


def _abandon_oldest() -> None:
    try:
        while not _oldest_idle or _oldest_idle[-1] not in idle:
            if _oldest_idle:
                _oldest_idle.pop()
            elif idle:
                _oldest_idle.extend([*islice(idle, 1 + len(idle) // 256)][::-1])
            else:
                return
        oldest = _oldest_idle.pop()
    except (IndexError, RuntimeError):  # another thread, or a finaliser, has changed them meanwhile
        return
    idle.pop(oldest, None)
    if buffer.on:
        message = f"more than buffer_size={buffer.limit:,} tasks are open; the oldest are exported as abandoned"
        warn("open", message, every_s=60)
    oldest.abandon()


bind(Span=Span, HOLD=HOLD, running=running, idle=idle, abandon_oldest=_abandon_oldest, pin_context=pin_context)
bind(SCOPES=SCOPES, get_innermost=innermost.get, set_innermost=innermost.set, reset_innermost=innermost.reset)
bind(span_globals=globals())
