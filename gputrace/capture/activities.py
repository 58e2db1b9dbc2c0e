"""The activity that a wrapper begins for a call, and how it follows a generator or a coroutine."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from time import monotonic_ns
from types import CoroutineType, GeneratorType
from typing import Any, Protocol

from gputrace.capture import device_timing
from gputrace.core.recursion import check_room
from gputrace.core.span import RUNNING, Span, innermost, set_innermost

_FRAMES_TO_RESUME = 4


class Activity(Protocol):
    """A `Span`, or an object that may have the `span` that it entered, and `produced(item)` for what is yielded."""

    def leave(self, error: BaseException | None, result: object = None, /) -> None:
        """The function has returned or raised."""


# Takes the call's arguments, whether it holds its thread, and whether it is a coroutine. Raises only RecursionError.
Begin = Callable[[tuple[Any, ...], dict[str, Any], bool, bool], Activity | None]


def leave(activity: Activity | None, error: BaseException | None) -> None:
    """End an activity, even so near the recursion limit that its error cannot be described."""
    if activity is None:
        return
    try:
        activity.leave(error)
    except RecursionError:
        try:  # noqa: SIM105, as `suppress` needs stack too
            activity.leave(None)  # its result is noted by now
        except RecursionError:
            pass


def leave_begun(before: Span | None, error: BaseException) -> None:
    """End the exec that has become innermost since `before` was, if any has.

    Python runs a signal's handler as soon as a function in C returns, so Ctrl-C can lose what `begin` gave.
    """
    if (span := innermost.get()) is not before and span is not None and span.stage == RUNNING:
        leave(span, error)


class Resumptions:
    """Makes a generator's task innermost only while the generator runs."""

    __slots__ = ("_inside", "_outside", "activity", "produced")

    def __init__(self, begin: Begin | None, args: tuple[Any, ...], kwargs: dict[str, Any], in_coroutine: bool) -> None:
        self._outside: Span | None = innermost.get()
        try:
            check_room(_FRAMES_TO_RESUME)  # beginning may need none
            self.activity = None if begin is None else begin(args, kwargs, False, in_coroutine)
        except RecursionError:
            self.activity = None
        except BaseException as error:
            leave_begun(self._outside, error)
            raise
        self.produced: Callable[[object], None] | None = getattr(self.activity, "produced", None)
        self.__exit__()

    def __enter__(self) -> None:
        self._outside = innermost.get()
        if self._inside is not self._outside and self._inside is not None:
            set_innermost(self._inside)

    def __exit__(self, *_: object) -> None:
        current = innermost.get()
        self._inside: Span | None = None if current is self._outside else current
        if current is not self._outside:
            set_innermost(self._outside)
        self._outside = None

    def passed(self, item: Any) -> Any:
        if self._inside is not None:
            self._inside.progress_ns = monotonic_ns()
        if self.produced is not None:
            self.produced(item)
        return item


def is_unstarted(result: Any) -> bool:
    """Whether a coroutine or a generator is a call that has yet to run. A generator expression is a value instead."""
    if type(result) is CoroutineType:
        return inspect.getcoroutinestate(result) == inspect.CORO_CREATED
    if type(result) is GeneratorType:
        code = result.gi_code
        is_call = code.co_name != "<genexpr>" and not code.co_flags & inspect.CO_ITERABLE_COROUTINE
        return is_call and inspect.getgeneratorstate(result) == inspect.GEN_CREATED
    frame = result.ag_frame  # Python 3.11 has no `getasyncgenstate`
    return frame is not None and frame.f_lineno == frame.f_code.co_firstlineno


class Returned:
    """A coroutine or a generator that a plain function returned, with the call's activity, until its first resume."""

    __slots__ = ("_activity", "_result", "_span")

    def __init__(self, result: Any, activity: Activity) -> None:
        self._result = self._activity = None  # so that `__del__` does nothing if the rest raises
        self._span = span = activity if isinstance(activity, Span) else getattr(activity, "span", None)
        if span is not None:
            _suspend(span, in_coroutine=type(result) is not GeneratorType)
        self._result, self._activity = result, activity

    def take(self) -> Any:
        result, self._result = self._result, None
        return result

    def resume(self, *_: object) -> Activity | None:
        if self._span is not None:
            self._span.token = set_innermost(self._span)
        activity, self._activity = self._activity, None
        return activity

    def __del__(self) -> None:
        """Cancel the task of one that never ran. If the program forgot to await it, Python warns of the follower."""
        if type(self._result) is CoroutineType:
            self._result.close()
        leave(self._activity, GeneratorExit())


def _suspend(span: Span, in_coroutine: bool) -> None:
    """Make the exec of a plain call that of a suspended one, which is not innermost and does not hold its thread."""
    if in_coroutine and span.timings:
        device_timing.stop_timing_current(span)
    span.leave_scope()
    span.token = None
    if span.worker is not None and span.worker.holder is span:
        span.worker.holder = None
    for each in (span, *span.members):
        each.holds_executor = each.outermost = False
