"""The commonest task of all: a call whose labels never change, with no stream, and no task or span around it."""

from collections.abc import Callable
from sys import modules
from time import monotonic_ns
from typing import Any

from gputrace.capture.placement import check_stream
from gputrace.capture.start import create
from gputrace.core.entry import Site, draw_random_ids
from gputrace.core.identity import otel
from gputrace.core.span import (
    ENDED,
    RUNNING,
    State,
    get_innermost,
    put_finished,
    reset_innermost,
    running,
    set_innermost,
)
from gputrace.core.worker import this_thread

_new = object.__new__


class _Unread(State):
    """A running state with most of its slots unset. Reading any attribute of it makes it a whole `State`.

    Most calls end with nobody having looked at their state, and setting and testing its slots is half of their cost.
    """

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        random_ids = draw_random_ids(192)
        if type(self) is _Unread:  # no call until the class has changed, so no other thread can be here too
            self.random_ids, self.kind, self.detailed = random_ids, "task", False
            self.holds_executor = self.outermost = True
            self.parent = self.identity = self.attributes = self.exported = self.group = self.outer = None
            self.enqueued_ns = self.dequeued_ns = self.completed_ns = self.ended_ns = None
            self.waits = self.otel_context = self.timing = self.handle = None
            self.__class__ = State  # type: ignore[assignment]
        return getattr(self, name)


class FixedCall:
    """A `Begin`, and a quicker way to make a whole call of a plain function."""

    __slots__ = ("_site", "_stream")

    def __init__(self, site: Site, stream: object) -> None:
        self._site, self._stream = site, stream

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], holds_executor: bool, in_coroutine: bool
    ) -> State:
        state = create(State, self._site)
        state.stage = RUNNING
        state.enter(self._stream, holds_executor, in_coroutine)
        if state.timing is not None:
            check_stream(state, args, kwargs)
        return state

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function as a task: the same as `__call__`, the call and `leave`, in that order."""
        thread, worker = this_thread.current
        has_stream = self._stream is not None or "torch" in modules or "cupy" in modules
        if has_stream or worker.holder is not None or get_innermost() is not None or otel.current():
            state = self.__call__(args, kwargs, True, False)
            try:
                result = function(*args, **kwargs)
                state.leave(None)
            except BaseException as error:
                state.leave(error)
                raise
            return result
        state = _new(_Unread)
        state.site = site = self._site
        state.executor = executor = site.executor or thread._name  # type: ignore[attr-defined]
        state.started_ns = started_ns = monotonic_ns()
        state.worker, state.stage, state.token = worker, RUNNING, None
        try:
            running[state], worker.holder = None, state
            state.token = token = set_innermost(state)
            result = function(*args, **kwargs)
            now = monotonic_ns()
            if get_innermost() is state and type(state) is _Unread and state in running:
                state.stage, worker.holder = ENDED, None
                del running[state]
                put_finished((site, 0, worker, executor, None, None, started_ns, now, None))
                reset_innermost(token)
                state.token = None  # it holds the program's context, and a copy of that context holds the state
            else:
                state.leave(None)
        except BaseException as error:
            state.leave(error)
            raise
        return result
