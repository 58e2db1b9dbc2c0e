"""One execution of a graph, with one outcome."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from typing import Any, Literal, Self

from gputrace.capture.groups import group
from gputrace.capture.labels import AttributeMap
from gputrace.core.span import SENT, Span
from gputrace.core.values import is_cancellation

Outcome = Literal["ok", "failed", "cancelled"]

_RUN = "run"

current_run: ContextVar[Run | None] = ContextVar("gputrace.flow", default=None)


class Run(Future[None]):
    """A `gputrace.group` that is also a future of all that is submitted in its block, or by what is.

    It is done once the block has exited and the last node has ended. Then it has failed, with the first error, if any
    node failed; otherwise it is cancelled if any node was. Leaving the block does not wait.
    """

    def __init__(
        self,
        action_id: object = None,
        *,
        model: str | None = None,
        action: str | None = "run",
        model_version: str | int | None = None,
        size: int | None = None,
        attributes: AttributeMap = None,
        parent: object = None,
    ) -> None:
        super().__init__()
        self._group = group(
            model=model,
            action=action,
            model_version=model_version,
            action_id=action_id,
            size=size,
            attributes=attributes,
            parent=parent,
        )
        self._span: Span | None = None
        self._lock = threading.Lock()
        self._open: dict[Any, None] = {self: None}  # its block, and its nodes
        self._error: BaseException | None = None
        self._is_entered = self._is_stopped = self._is_incomplete = False

    def __enter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("A Run can be entered only once. Make a new one for each run.")
        self._is_entered = True
        self._span = self._group.__enter__()._span
        if self._span is not None:
            self._span.keep_open(_RUN)
        self._token = current_run.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An exception in the block fails the run and cancels its nodes, since the graph is not whole."""
        current_run.reset(self._token)
        del self._token
        self._group.__exit__(None, None, None)
        if error is not None:
            self.cancel()
        self._part(self, error)

    @property
    def outcome(self) -> Outcome | None:
        """How it ended; None until it has."""
        if not self.done():
            return None
        return "cancelled" if self.cancelled() else "ok" if self.exception() is None else "failed"

    def cancel(self) -> bool:
        """Start no more steps. It ends when those under way have; the result says whether it is cancelled already."""
        with self._lock:
            self._is_stopped = self._is_incomplete = True
            nodes = [node for node in self._open if node is not self]
        for node in nodes:
            node.stop()
        return self.cancelled()

    def _join(self, node: object) -> bool:
        with self._lock:
            if self._open:
                self._open[node] = None
            return bool(self._open)

    def _part(self, member: object, error: BaseException | None) -> None:
        with self._lock:
            if error is not None and is_cancellation(error):
                self._is_incomplete = True
            elif self._error is None:
                self._error = error
            del self._open[member]
            if self._open:
                return
            error, is_incomplete = self._error, self._is_incomplete
        self._end_span(CancelledError() if error is None and is_incomplete else error)
        if error is not None:
            self.set_exception(error)
        elif is_incomplete:
            super().cancel()
            self.set_running_or_notify_cancel()
        else:
            self.set_result(None)

    def _end_span(self, error: BaseException | None) -> None:
        span, self._span = self._span, None
        if span is None or span.stage >= SENT:
            return
        # A group takes the first result of its tasks that is not ok, even a failure that a retry made good.
        span.result, span.failure = "ok", None
        if error is not None:
            span.note_error(error)
        span.release(_RUN, None)
