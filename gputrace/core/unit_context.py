"""Open and close the unit of a span, and find the unit that a caller is working for."""

from collections.abc import Hashable
from contextvars import ContextVar
from sys import modules
from time import monotonic_ns
from typing import Any
from weakref import ref

from gputrace.core.span import Span, get_innermost
from gputrace.core.units import MOST_PARTS, ThreadCall, Unit, event_loops, recent_thread_calls

# Those that a batch is for, in the context in which a framework runs it.
served_units: ContextVar[tuple[Unit | None, ...]] = ContextVar("gputrace.served", default=())


def open_unit(span: Span, arrived_ns: int | None, in_coroutine: bool) -> Unit:
    """Make a span a unit's own."""
    task = current_asyncio_task() if in_coroutine else None
    span.unit = span.within = unit = Unit(arrived_ns, None if task is None else ref(task))
    unit.span, unit.action = span, span.site.action
    if task is not None:
        if unit.worker not in event_loops:
            for worker, loop in list(event_loops.items()):
                if loop() is None:
                    event_loops.pop(worker, None)
        event_loops[unit.worker] = ref(task.get_loop())
    return unit


def close_unit(span: Span) -> None:
    """Close the unit of a span that is about to be delivered."""
    if span.unit is not None:
        span.unit.close(span.ended_ns or monotonic_ns())


def current_unit() -> Unit | None:
    """The open unit that the caller is working for."""
    scope = get_innermost()
    unit = None if scope is None else scope.within
    return unit if unit is not None and unit.ended_ns is None else None


def ask_thread(limiter: Hashable, tokens: float, function: str) -> ThreadCall:
    """Note that the caller asks for a thread to run a function."""
    call = ThreadCall(limiter, tokens, function)
    recent_thread_calls.append(call)
    for unit in served_units.get() or (current_unit(),):
        if unit is not None and unit.ended_ns is None and len(unit.thread_calls) < MOST_PARTS:
            unit.thread_calls.append(call)
    return call


def current_asyncio_task() -> Any:
    try:
        return modules["asyncio.tasks"].current_task()  # a test may have put a mock at `asyncio.current_task`
    except (RuntimeError, KeyError):  # no loop is running
        return None
