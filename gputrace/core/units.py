"""Units, which are what a person waits for: a request, or an outermost group. Each knows where its work is running."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from time import monotonic_ns
from typing import TYPE_CHECKING, Any
from weakref import ref

from gputrace.core.recursion import check_room
from gputrace.core.worker import Worker, this_thread

if TYPE_CHECKING:
    from gputrace.schema.causes import Cause

MOST_PARTS = 512  # tasks, thread calls or asyncio tasks that one unit remembers
_FRAMES_TO_START_A_THREAD = 30

open_units: dict[Unit, None] = {}  # oldest first
event_loops: dict[Worker, ref[Any]] = {}  # those that serve requests, by the thread that runs each
recent_thread_calls: deque[ThreadCall] = deque(maxlen=4096)  # of any unit or of none, in the order they were asked
on_first_unit: list[Callable[[], object]] = []  # each is called once, when the next unit opens
first_served_ns: list[int] = []  # when this process began its first request, once it has


class ThreadCall:
    """A call that a unit makes on another thread and that is not a task, as FastAPI does for a plain `def` route."""

    __slots__ = ("asked_ns", "ended_ns", "function", "limiter", "started_ns", "tokens", "worker")

    def __init__(self, limiter: Hashable, tokens: float, function: str) -> None:
        self.limiter, self.function = limiter, function  # the first names what it waits for, with no reference to it
        self.tokens = tokens  # how many calls the limiter lets run at once
        self.asked_ns = monotonic_ns()
        self.started_ns: int | None = None
        self.ended_ns: int | None = None
        self.worker: Worker | None = None

    def start(self) -> None:
        """Note that it has begun, on the calling thread."""
        self.worker, self.started_ns = this_thread.current[1], monotonic_ns()

    def end(self) -> None:
        self.ended_ns = monotonic_ns()


class Unit:
    """What the causes of a unit's time are worked out from. Its span, and those of its tasks, have it as `unit`."""

    __slots__ = (
        *("arrived_ns", "begun_ns", "ended_ns", "worker", "asyncio_tasks", "tasks", "thread_calls"),
        *("action", "is_elsewhere", "sightings", "moves", "span", "block_ended_ns"),
    )

    def __init__(self, arrived_ns: int | None, asyncio_task: ref[Any] | None) -> None:
        """Open it on the thread that handles it. With an `asyncio_task`, that thread is an event loop's."""
        self.begun_ns = monotonic_ns()
        self.arrived_ns = min(arrived_ns or self.begun_ns, self.begun_ns)
        self.ended_ns: int | None = None
        self.worker = this_thread.current[1]
        self.asyncio_tasks = [] if asyncio_task is None else [asyncio_task]  # its own, and then those that it starts
        self.tasks: list[Any] = []  # the spans of its tasks, at any depth
        self.thread_calls: list[ThreadCall] = []
        self.action: str | None = None  # set by its end, to name it where it delays another
        self.is_elsewhere = False  # it gave work to another process, whose tasks only the report can see
        self.sightings: list[tuple[int, int, Cause]] = []  # the watchdog's: from when, until when, and doing what
        self.moves: list[tuple[int, int]] = []  # pairs of its looks between which the unit made progress
        self.span: Any = None  # its own, while it is open
        self.block_ended_ns: int | None = None  # a group's, after which its thread does other things
        open_units[self] = None
        if arrived_ns and not first_served_ns:
            first_served_ns.append(self.begun_ns)
        if on_first_unit:
            announce_work()

    def add_task(self, span: Any) -> None:
        span.unit = self
        if self.ended_ns is None and len(self.tasks) < MOST_PARTS:
            self.tasks.append(span)

    def add_asyncio_task(self, task: object) -> None:
        if 0 < len(self.asyncio_tasks) < MOST_PARTS and type(task).__weakrefoffset__:
            self.asyncio_tasks.append(ref(task))

    def close(self, at_ns: int) -> None:
        self.ended_ns, self.span = at_ns, None
        open_units.pop(self, None)


def announce_work() -> None:
    """Tell those that wait for a unit, as one has opened or an engine has begun an iteration."""
    try:
        check_room(_FRAMES_TO_START_A_THREAD)
    except RecursionError:  # a later unit will have the room
        return
    while on_first_unit:
        on_first_unit.pop()()


def forget_all() -> None:
    """Forget the parent's units, in a forked child."""
    open_units.clear()
    event_loops.clear()
    recent_thread_calls.clear()
    first_served_ns.clear()
