"""Where in the program an open span is now, and what it waits for there."""

import sys
import threading
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gputrace.core.span import RUNNING, Span
from gputrace.core.units import Unit
from gputrace.core.worker import Worker
from gputrace.probes import frames, stacks
from gputrace.probes.origins import origin_of
from gputrace.probes.snapshot import Snapshot, threads_of
from gputrace.probes.stacks import Stack

_MOST_FRAMES = 32
_MOST_TASKS = 16

Wait = Literal["device", "lock", "answer", "item", "loop", "client"]


class Whereabouts(NamedTuple):
    where: str | None = None
    stack: Stack = ()
    waits_for: Wait | None = None  # None if it runs, sleeps or does I/O
    holds_loop: bool = False  # it keeps an event loop from all its other work

    def stack_text(self) -> str | None:
        shown = [each for each in self.stack if origin_of(each[0].co_filename).owner != "gputrace"]
        while len(shown) > 1 and origin_of(shown[-1][0].co_filename).owner == "standard":  # as every thread begins
            shown.pop()
        # The outer frames are the program's, which a deep library must not crowd out.
        if len(shown) > _MOST_FRAMES:
            shown = shown[: _MOST_FRAMES // 2] + shown[-_MOST_FRAMES // 2 :]
        return _valid("\n".join([frames.full_place(*each) for each in shown])) or None


def _valid(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()  # a path may hold any bytes


def _may_use_device() -> bool:
    """Whether a framework may have work on a device that no task has timed."""
    has_cuda = getattr(sys.modules.get("torch.cuda"), "__dict__", {}).get("_initialized")
    return bool(has_cuda) or "cupy" in sys.modules or "jax" in sys.modules


def place_on(stack: Stack, uses_device: bool = False) -> Whereabouts:
    if not stack:
        return Whereabouts()
    where = _valid((frames.place(stack) or frames.library_place(stack))[1])
    wait: Wait | None = None
    if frames.is_idle_loop(stack) or frames.waits_for_item(stack) or frames.is_serving_forever(stack):
        wait = "item"
    elif frames.awaited_lock(stack) is not None:
        wait = "lock"
    elif frames.waits_for_client(stack):
        wait = "client"
    elif frames.waits_for_other(stack):
        wait = "answer"
    elif (uses_device or _may_use_device()) and frames.synchronises(stack):
        wait = "device"
    return Whereabouts(where, stack, wait)


def is_on_thread(span: Span) -> bool:
    """Whether its exec has a thread to itself, as a pool task that is a consumer's loop has, without holding it."""
    return bool(span.holds_executor or span.automatic)


def place_of(span: Span, snapshot: Snapshot, uses_device: bool) -> Whereabouts:
    """Return where a span is. One that is in a queue, or that waits after its exec, is nowhere."""
    if span.stage != RUNNING:
        return Whereabouts()
    if span.kind in ("request", "group"):
        return _of_unit(unit, snapshot, uses_device) if (unit := span.unit or span.within) else Whereabouts()
    if span.worker is None:
        return Whereabouts()
    stack = snapshot.stack(span.worker.ident)
    if is_on_thread(span) or span.kind in ("part", "step"):
        return place_on(stack, uses_device)
    if tasks := snapshot.asyncio_tasks.get(span):
        return _of_coroutines(tasks, span.worker, snapshot, uses_device)
    if _runs(span, stack):
        return place_on(stack, uses_device)
    if span.within is not None and span.within.asyncio_tasks:
        return _of_unit(span.within, snapshot, uses_device)
    return Whereabouts()


def place_between_tasks(worker: Worker | None, snapshot: Snapshot) -> Whereabouts:
    """Where a worker's thread is held up outside any task. A later thread may have been given its `ident`."""
    thread = threading._active.get(worker.ident) if worker else None  # type: ignore[attr-defined]
    if worker is None or thread is None or thread.native_id != worker.thread_id or snapshot.task_on(worker.ident):
        return Whereabouts()
    place = place_on(snapshot.stack(worker.ident))
    return Whereabouts() if place.waits_for == "item" else place


def _of_coroutines(tasks: Sequence[Any], loop_thread: Worker, snapshot: Snapshot, uses_device: bool) -> Whereabouts:
    """Where the asyncio tasks of one span are. One that runs has no await chain, and is on its thread's stack."""
    alive = [task for reference in tasks[-_MOST_TASKS:] if (task := reference()) is not None]
    chains, on_thread = [stacks.of_coroutine(task.get_coro()) for task in alive], snapshot.stack(loop_thread.ident)
    is_loop_busy = bool(on_thread) and not frames.is_idle_loop(on_thread)
    if is_loop_busy and not all(chains):
        return place_on(on_thread, uses_device)._replace(holds_loop=True)
    best = _most_telling([place_on(chain, uses_device) for chain in chains if chain])
    current_task = sys.modules["asyncio.tasks"].current_task
    is_held = is_loop_busy and any(current_task(task.get_loop()) is not None for task in alive[:1])
    return best._replace(waits_for="loop") if is_held else best


def _most_telling(places: Sequence[Whereabouts]) -> Whereabouts:
    """Take one that does more than wait for another, in the program's code."""
    order = {"client": 1, "answer": 2}
    return min(
        places, key=lambda it: (frames.place(it.stack) is None, order.get(it.waits_for or "", 0)), default=Whereabouts()
    )


def _runs(span: Span, stack: Stack) -> bool:
    function = span.site.function
    return function is not None and any(function.endswith(f".{code.co_qualname}") for code, _ in stack)


def _of_unit(unit: Unit, snapshot: Snapshot, uses_device: bool) -> Whereabouts:
    found = [snapshot.stack(ident) for ident in threads_of(unit)]
    blocker = snapshot.blocker_of(unit.worker) if unit.asyncio_tasks else None
    is_ready = False
    for reference in unit.asyncio_tasks[-_MOST_TASKS:][::-1]:
        if (task := reference()) is not None and not task.done():
            stack = stacks.of_coroutine(task.get_coro())
            found.append(stack or snapshot.stack(unit.worker.ident))  # one that is running has no chain of its own
            is_ready |= bool(stack) and blocker is not None
    best = _most_telling([place_on(stack, uses_device) for stack in found if stack])
    if frames.awaits_thread(best.stack) and not threads_of(unit):
        return best._replace(waits_for="lock")
    if best.stack is snapshot.stack(unit.worker.ident):
        return best._replace(holds_loop=blocker is not None)
    return best._replace(waits_for="loop") if is_ready and not threads_of(unit) else best
