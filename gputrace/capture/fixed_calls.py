"""The commonest task of all: a call whose labels never change."""

from sys import modules
from time import monotonic_ns

from gputrace.capture.creation import create
from gputrace.capture.identity import otel
from gputrace.capture.seats import this_thread
from gputrace.capture.state import RUNNING, State, innermost, running
from gputrace.pipeline.entry import Site, draw_bits

_new = object.__new__


class FixedCall:
    __slots__ = ("_site", "_stream")

    def __init__(self, site: Site, stream: object) -> None:
        self._site, self._stream = site, stream

    def begin(self, args: object, kwargs: object, holds_executor: bool, in_coroutine: bool) -> State:
        thread, seat = this_thread.current
        site, stream = self._site, self._stream
        if seat.holder is not None or not holds_executor or innermost.get() is not None or otel.current():
            state = create(State, site)
            state.stage = RUNNING
            state.enter(stream, holds_executor, in_coroutine)
            return state
        # With nothing around the call, the three steps above come to this, at two thirds of the cost.
        state = _new(State)
        state.site, state.bits = site, draw_bits(192)
        state.kind, state.stage = "task", RUNNING
        state.seat, state.executor = seat, site.executor or thread._name  # type: ignore[attr-defined]
        state.holds_executor = state.outermost = True
        state.detailed = False
        state.parent = state.identity = state.attributes = state.exported = state.group = state.outer = None
        state.enqueued_ns = state.dequeued_ns = state.started_ns = state.completed_ns = state.ended_ns = None
        state.waits = state.otel_context = state.timing = state.handle = state.token = None
        try:
            running[state], seat.holder = None, state
            state.token = innermost.set(state)
            state.started_ns = monotonic_ns()
            if stream is not None or "torch" in modules or "cupy" in modules:
                state.time_stream(stream, in_coroutine)
        except BaseException as error:
            state.leave(error)
            raise
        return state
