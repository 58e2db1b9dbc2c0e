"""One call of a function in a chain: its exec, and the wait for what it set going."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from gputrace.capture.labels import Labels
from gputrace.core import steps
from gputrace.core.buffer import buffer
from gputrace.core.span import State
from gputrace.cuda import streams
from gputrace.flow.calls import Call
from gputrace.flow.pending_work import Outstanding, chosen_stream
from gputrace.flow.spans import Span
from gputrace.process import threads


class Step:
    """Make it on the thread that submits or pushes it: it takes that thread's stream and place in a trace."""

    outstanding: Outstanding

    def __init__(self, call: Call, pool: str, earlier: Sequence[State], *, continues: bool, may_wait: bool) -> None:
        self.stream = chosen_stream()  # unless its labels name one
        self.result: Any = None
        self.error: BaseException | None = None
        self._call = call  # kept until the device has finished with the arguments
        self._span: Span | None = None
        if buffer.on:
            try:
                self._span = Span(call, pool, earlier, continues=continues and bool(earlier), may_wait=may_wait)
            except Exception:
                threads.report_fault()

    @property
    def state(self) -> State | None:
        return None if self._span is None else self._span.state

    def ready(self, earlier: Sequence[State]) -> None:
        if self._span is not None:
            self._span.ready(earlier)

    def cancel(self) -> None:
        if self._span is not None:
            self._span.cancel()

    def execute(self) -> None:
        """Call the function. Afterwards `stream` is the one to pass on."""
        call = self._call
        if callable(named := call.labels.stream):
            named = call.evaluate(Labels(stream=named)).stream
        stream = self.stream if named is None else named
        current = contextlib.ExitStack()
        try:  # a framework refuses to switch streams on a device that has faulted
            current.enter_context(streams.using(stream))
        except Exception as error:
            self.error, stream = error, False
        self.outstanding = outstanding = Outstanding(stream)
        span = self._span if self._span is not None and self._span.enter(call, stream) else None
        if self.error is None:
            self._invoke()
        has_outstanding_work = outstanding.take_stock()
        if span is not None:
            span.leave(self.error, has_outstanding_work)
        outstanding.watch(has_failed=self.error is not None)
        with contextlib.suppress(Exception):
            current.close()
        if stream is not None and stream is not False:
            self.stream = stream
        elif self.stream is None:
            self.stream = outstanding.last_stream

    def end(self) -> None:
        """The outstanding work is over."""
        if self.error is None:
            self.error = self.outstanding.error
        if self._span is not None:
            self._span.end(self.outstanding.error, self.outstanding.end_ns)

    def _invoke(self) -> None:
        thread = threading.get_ident()
        steps.running[thread] = self.outstanding
        try:
            self.result = self._call.function(*self._call.args, **self._call.kwargs)
        except BaseException as error:
            self.error = error
        finally:
            steps.running.pop(thread, None)
