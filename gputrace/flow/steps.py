"""One call of a function in a chain: its exec, and the wait for what it set going."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from gputrace.capture.labels import Labels
from gputrace.core import observers
from gputrace.core.buffer import buffer
from gputrace.core.span import Span
from gputrace.cuda import streams
from gputrace.flow.calls import Call
from gputrace.flow.pending_work import PendingWork, chosen_stream
from gputrace.flow.spans import StepTask
from gputrace.process import threads


class Step:
    """Make it on the thread that submits or pushes it: it takes that thread's stream and place in a trace."""

    pending: PendingWork

    def __init__(self, call: Call, pool: str, earlier: Sequence[Span], *, continues: bool, may_wait: bool) -> None:
        self.stream = chosen_stream()  # unless its labels name one
        self.result: Any = None
        self.error: BaseException | None = None
        self._call = call  # kept until the device has finished with the arguments
        self._task: StepTask | None = None
        if buffer.on:
            try:
                self._task = StepTask(call, pool, earlier, continues=continues and bool(earlier), may_wait=may_wait)
            except Exception:
                threads.report_fault()

    @property
    def span(self) -> Span | None:
        return None if self._task is None else self._task.span

    def ready(self, earlier: Sequence[Span]) -> None:
        if self._task is not None:
            self._task.ready(earlier)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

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
        self.pending = pending = PendingWork(stream)
        task = self._task if self._task is not None and self._task.enter(call, stream) else None
        if self.error is None:
            self._invoke()
        has_pending_work = pending.has_any()
        if task is not None:
            task.leave(self.error, has_pending_work)
        pending.watch(has_failed=self.error is not None)
        with contextlib.suppress(Exception):
            current.close()
        if stream is not None and stream is not False:
            self.stream = stream
        elif self.stream is None:
            self.stream = pending.last_stream

    def end(self) -> None:
        """The outstanding work is over."""
        if self.error is None:
            self.error = self.pending.error
        if self._task is not None:
            self._task.end(self.pending.error, self.pending.end_ns)

    def _invoke(self) -> None:
        thread = threading.get_ident()
        observers.of_thread[thread] = self.pending
        try:
            self.result = self._call.function(*self._call.args, **self._call.kwargs)
        except BaseException as error:
            self.error = error
        finally:
            observers.of_thread.pop(thread, None)
