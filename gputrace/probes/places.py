"""Where in the program an open span is now, and what it waits for there."""

import dis
import sys
from typing import Literal, NamedTuple

from gputrace.core.span import RUNNING, Span
from gputrace.core.units import Unit
from gputrace.probes import frames, stacks
from gputrace.probes.origins import origin_of
from gputrace.probes.snapshot import Snapshot, threads_of
from gputrace.probes.stacks import Stack

_MOST_FRAMES = 32
_FRAMEWORKS = ("torch", "cupy", "jax")

Wait = Literal["device", "lock", "answer", "item", "loop"]


class Whereabouts(NamedTuple):
    where: str | None = None
    stack: Stack = ()
    waits_for: Wait | None = None  # None if it runs, sleeps or does I/O

    def stack_text(self) -> str | None:
        shown = [each for each in self.stack if origin_of(each[0].co_filename).owner != "gputrace"]
        while len(shown) > 1 and origin_of(shown[-1][0].co_filename).owner == "standard":  # as every thread begins
            shown.pop()
        # The outer frames are the program's, which a deep library must not crowd out.
        if len(shown) > _MOST_FRAMES:
            shown = shown[: _MOST_FRAMES // 2] + shown[-_MOST_FRAMES // 2 :]
        return _valid("\n".join([frames.full_place(*each) for each in shown])) or None

    def is_in_loop_of_program(self) -> bool:
        """Whether one of the program's own frames is in the body of a `for` or a `while`."""
        return any(
            "BACKWARD" in each.opname and each.argval <= offset <= each.offset
            for code, offset in self.stack
            if origin_of(code.co_filename).owner == "program"
            for each in dis.get_instructions(code)
        )


def _valid(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()  # a path may hold any bytes


def place_on(stack: Stack, uses_device: bool = False) -> Whereabouts:
    if not stack:
        return Whereabouts()
    where = _valid((frames.place(stack) or frames.library_place(stack))[1])
    wait: Wait | None = None
    if frames.is_idle_loop(stack) or frames.waits_for_item(stack) or frames.is_serving_forever(stack):
        wait = "item"
    elif frames.awaited_lock(stack) is not None:
        wait = "lock"
    elif frames.waits_for_other(stack):
        wait = "answer"
    elif (uses_device or any(name in sys.modules for name in _FRAMEWORKS)) and frames.synchronises(stack):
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
    if is_on_thread(span) or span.kind in ("part", "step") or _runs(span, stack):
        return place_on(stack, uses_device)
    if span.within is not None and span.within.asyncio_tasks:
        return _of_unit(span.within, snapshot, uses_device)
    # A span does not know its coroutine, so its place is known only if all that run its function agree.
    found = [place_on(each) for each in snapshot.coroutines if _runs(span, each)]
    return found[0] if len({place.where for place in found}) == 1 else Whereabouts()


def _runs(span: Span, stack: Stack) -> bool:
    function = span.site.function
    return function is not None and any(function.endswith(f".{code.co_qualname}") for code, _ in stack)


def _of_unit(unit: Unit, snapshot: Snapshot, uses_device: bool) -> Whereabouts:
    """Of a unit's threads and coroutines, take one that does more than wait for another, in the program's code."""
    found = [snapshot.stack(ident) for ident in threads_of(unit)]
    blocker = snapshot.blocker_of(unit.worker) if unit.asyncio_tasks else None
    is_ready = False
    for reference in unit.asyncio_tasks[-16:][::-1]:
        if (task := reference()) is not None and not task.done():
            stack = stacks.of_coroutine(task.get_coro())
            found.append(stack or snapshot.stack(unit.worker.ident))  # one that is running has no chain of its own
            is_ready |= bool(stack) and blocker is not None
    places = [place_on(stack, uses_device) for stack in found if stack]
    best = min(places, key=lambda it: (frames.place(it.stack) is None, it.waits_for == "answer"), default=Whereabouts())
    if frames.awaits_thread(best.stack) and not threads_of(unit):
        return best._replace(waits_for="lock")
    is_running = best.stack is snapshot.stack(unit.worker.ident) or threads_of(unit)
    return best._replace(waits_for="loop") if is_ready and not is_running else best
