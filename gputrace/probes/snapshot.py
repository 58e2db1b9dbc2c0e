"""One look at the program's threads and coroutines, and what it shows a unit or an event loop to be doing."""

import functools
import gc
import sys
import threading
from contextvars import Context
from typing import Any
from weakref import ref

from gputrace.core.span import Span, innermost, running
from gputrace.core.units import Unit, event_loops, open_units
from gputrace.core.worker import Worker
from gputrace.probes import frames, stacks
from gputrace.probes.asyncio_tasks import all_asyncio_tasks
from gputrace.probes.stacks import Stack
from gputrace.schema.causes import Cause, task_name

# These kinds of sighting are not causes yet.
WAITING = "waiting"  # for another thread or task to answer
AWAITING = "awaiting"  # a sleep or I/O, in a coroutine
AWAITING_LOCK = "awaiting lock"
SLEEPING = "sleeping"

_MOST_TASKS = 16  # of one unit's asyncio tasks, the latest
_MOST_SUSPECTS = 512
_MOST_COROUTINES = 50_000
_ORDER = {kind: at for at, kind in enumerate(("lock", "code", "event_loop", AWAITING_LOCK, AWAITING, WAITING))}

Sighting = tuple[Cause, object]  # with a value that changes whenever the unit moves on


class Snapshot:
    """Takes each stack when it is first needed. It holds code objects and offsets, and is dropped after one look."""

    def __init__(self) -> None:
        self._stacks: dict[int, Stack] = {}
        self._holders: dict[object, Cause] = {}
        self._running_tasks: dict[Worker, ref[Any] | None] = {}

    @functools.cached_property
    def _tasks(self) -> dict[int, Any]:
        """The innermost task that each thread is running."""
        return {
            span.worker.ident: getattr(span, "host", None) or span  # an iteration inside a task's exec is that task
            for span in list(running)
            if span.holds_executor and span.worker is not None
        }

    def take(self, idents: set[int]) -> None:
        if missing := idents - self._stacks.keys():
            self._stacks |= dict.fromkeys(missing, ()) | stacks.of_threads(missing)

    def take_all(self) -> None:
        self.take(set(threading._active))  # type: ignore[attr-defined]

    def take_all_with_tasks(self) -> None:
        """Also note which task each thread and each event loop is in, for a look that is read a moment later."""
        self.take_all()
        self.busy_threads()
        for worker in list(event_loops):
            self._asyncio_task_on(worker)

    def _asyncio_task_on(self, loop_thread: Worker) -> ref[Any] | None:
        if loop_thread not in self._running_tasks:
            loop = event_loops.get(loop_thread, lambda: None)()
            task = loop and sys.modules["asyncio.tasks"].current_task(loop)
            self._running_tasks[loop_thread] = task and ref(task)
        return self._running_tasks[loop_thread]

    def stack(self, ident: int) -> Stack:
        self.take({ident})
        return self._stacks[ident]

    @functools.cached_property
    def asyncio_tasks(self) -> dict[Span, list[Any]]:
        """The asyncio tasks in which each span is innermost."""
        found: dict[Span, list[Any]] = {}
        for task in all_asyncio_tasks()[:_MOST_COROUTINES]:
            if (span := _innermost_in(task)) is not None and not task.done():
                found.setdefault(span, []).append(ref(task))
        return found

    def busy_threads(self) -> set[int]:
        return set(self._tasks)

    def doing(self, kind: str, ident: int) -> Cause:
        """Name what a thread is doing: its task if it has one, or else its function."""
        cause = _code(kind, self.stack(ident))
        span = self._tasks.get(ident)
        return cause._replace(name=task_name(*span.site.label) or cause.name) if span is not None else cause

    def doing_alone(self, ident: int) -> Cause:
        """What a thread does outside any task: its own code, or a wait for a lock."""
        cause = self._thread(ident)[0]
        return cause._replace(kind="code") if cause.kind == WAITING else cause

    def between_tasks(self) -> dict[int, Cause | None]:
        """What each thread that runs the program's code is doing, unless it is in a task or waits for an item."""
        self.take_all()
        return {
            ident: None
            if ident in self._tasks or frames.waits_for_item(stack) or frames.waits_for_other(stack)
            else _code(SLEEPING if frames.sleeps(stack) else "code", stack)
            for ident, stack in self._stacks.items()
            if frames.place(stack) is not None
        }

    def task_on(self, ident: int) -> Any:
        return self._tasks.get(ident)

    def blocker_of(self, loop_thread: Worker) -> tuple[Cause, object] | None:
        """Return what a busy event loop runs, with a weak reference to its asyncio task if it is one."""
        if not (stack := self.stack(loop_thread.ident)) or frames.is_idle_loop(stack):
            return None
        loop = event_loops.get(loop_thread, lambda: None)()
        if loop is None or not loop.is_running():
            return None
        return self.doing("event_loop", loop_thread.ident), self._asyncio_task_on(loop_thread)

    def sight(self, unit: Unit, blocker: tuple[Cause, object] | None) -> Sighting | None:
        """Return what the unit waits for. Of its threads and coroutines, the one that says most is taken."""
        own = threads_of(unit)
        seen = [self._thread(ident) for ident in own if self.stack(ident)]
        has_children = False
        for reference in [*unit.asyncio_tasks[1:][-_MOST_TASKS:][::-1], *unit.asyncio_tasks[:1]]:
            if blocker is not None and blocker[1] is reference:
                sighting: Sighting | None = self._thread(unit.worker.ident)
            else:
                sighting = (task := reference()) and self._coroutine(task, blocker, has_children)
            if sighting is not None:
                seen.append(sighting)
                has_children = True
        started = [worker.ident for worker in list(unit.started_threads)[-_MOST_TASKS:] if worker.ident not in own]
        if started and self._only_waits(unit, blocker):
            seen = [self._thread(ident) for ident in started if self.stack(ident)] + seen
        if not seen:
            return None
        best = min(seen, key=lambda each: (_ORDER[each[0].kind], each[0].where is None))[0]
        if best.where is None:  # a library's thread or task, so the place is where the program waits for it
            best = best._replace(where=next((cause.where for cause, _ in seen if cause.where), None))
        return best, [position for _, position in seen]

    def _only_waits(self, unit: Unit, blocker: tuple[Cause, object] | None) -> bool:
        """Whether it waits for another thread. Otherwise a thread that it started is background work."""
        started = {worker.ident for worker in list(unit.started_threads)}
        if own := [ident for ident in threads_of(unit) if ident not in started]:
            return all(frames.waits_for_other(self.stack(ident)) for ident in own)
        is_waiting = False
        for reference in unit.asyncio_tasks[-_MOST_TASKS:]:
            if (task := reference()) is None or task.done():
                continue
            is_running = blocker is not None and blocker[1] is reference
            stack = self.stack(unit.worker.ident) if is_running else stacks.of_coroutine(task.get_coro())
            if not is_running and (not stack or getattr(task, "_fut_waiter", None) is None):
                return False  # it is ready to run, or was resumed after the look at its loop
            if frames.waits_for_other(stack):
                is_waiting |= not frames.waits_for_client(stack)
            elif is_running or frames.place(stack) is not None:
                return False
        return is_waiting

    def _thread(self, ident: int) -> Sighting:
        stack = self.stack(ident)
        if (lock := frames.awaited_lock(stack)) is not None:
            return self._held_by("lock", lock, stack), stack
        return _code(WAITING if _waits_for_answer(stack, False) else "code", stack), stack

    def _coroutine(self, task: Any, blocker: tuple[Cause, object] | None, has_children: bool) -> Sighting | None:
        if task.done() or not (stack := stacks.of_coroutine(task.get_coro())):
            return None
        future = getattr(task, "_fut_waiter", None)
        if future is None:  # it is ready to run
            return (blocker[0], None) if blocker is not None else None
        if (lock := frames.awaited_lock(stack)) is not None:
            return self._held_by(AWAITING_LOCK, lock, stack), ref(future)
        if frames.awaits_thread(stack) and frames.place(stack) is None:  # only that thread can say what it is doing
            return None
        return _code(WAITING if _waits_for_answer(stack, has_children) else AWAITING, stack), ref(future)

    def _held_by(self, kind: str, lock: Any, waiter: Stack) -> Cause:
        """Name the holder only if one thread or task alone is inside a `with` of the lock's text."""
        if (holder := self._holders.get((kind, lock))) is None:
            suspects = self._thread_holders(lock) if kind == "lock" else self._coroutine_holders(lock)
            holder = self._holders[kind, lock] = suspects[0] if len(suspects) == 1 else Cause(kind)
        return holder if holder.where else holder._replace(where=_code(kind, waiter).where)

    def _thread_holders(self, lock: Any) -> list[Cause]:
        self.take_all()
        return [self.doing("lock", ident) for ident, stack in list(self._stacks.items()) if frames.holds(stack, lock)]

    def _coroutine_holders(self, lock: Any) -> list[Cause]:
        holders = []
        for unit in list(open_units)[:_MOST_SUSPECTS]:
            for task in filter(None, [reference() for reference in unit.asyncio_tasks[-_MOST_TASKS:]]):
                if frames.holds(stack := stacks.of_coroutine(task.get_coro()), lock):
                    cause = _code(AWAITING_LOCK, stack)
                    if busy := threads_of(unit):  # it holds the lock while a thread does its work
                        inner = self.doing(AWAITING_LOCK, busy[-1])
                        cause = inner._replace(where=inner.where or cause.where)
                    holders.append(cause)
        return holders


def _innermost_in(task: Any) -> Span | None:
    """Before Python 3.12 only the collector is told a task's context."""
    held = [task.get_context()] if hasattr(task, "get_context") else gc.get_referents(task)
    return next((each.get(innermost) for each in held if type(each) is Context), None)


def threads_of(unit: Unit) -> list[int]:
    """The threads, other than an event loop's, that are working for the unit now."""
    workers = [call.worker for call in unit.thread_calls[-_MOST_TASKS:] if call.ended_ns is None]
    workers += [task.worker for task in unit.tasks[-_MOST_TASKS:] if task.holds_executor and task.completed_ns is None]
    if unit.asyncio_tasks:
        workers = [worker for worker in workers if worker is not unit.worker]
    elif unit.block_ended_ns is None:
        workers.insert(0, unit.worker)
    return list({worker.ident: None for worker in workers if worker is not None})


def _code(kind: str, stack: Stack) -> Cause:
    name, where = frames.place(stack) or (frames.function(stack), None)
    return Cause(kind, name, where)


def _waits_for_answer(stack: Stack, has_children: bool) -> bool:
    """Whether it waits on a bare future or event. Inside a library that the program called, that is its I/O."""
    if not frames.waits_for_other(stack):
        return False
    place = frames.place(stack)
    return has_children or place is None or (frames.function(stack) or "").endswith(f".{place[0]}")
