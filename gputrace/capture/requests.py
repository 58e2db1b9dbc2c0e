"""The span of an HTTP request, from its arrival to its last byte. A server's integration begins and finishes it."""

from __future__ import annotations

import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic_ns
from typing import Any

from gputrace.core import unit_context, units, values
from gputrace.core.identity import as_foreign_parent, identity_of, otel
from gputrace.core.sites import site_for
from gputrace.core.span import RUNNING, Span, get_innermost, running, set_innermost
from gputrace.core.values import Failure
from gputrace.core.worker import this_thread
from gputrace.schema.tracecontext import ForeignParent, parse_traceparent

_USUAL_METHODS = "CONNECT,DELETE,GET,HEAD,OPTIONS,PATCH,POST,PUT,QUERY,TRACE"
_METHODS = frozenset((os.environ.get("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS") or _USUAL_METHODS).split(","))
_LONGEST_STATE = 512  # what W3C asks to be passed on
_SERVER_ERROR = 500
_RESPONSE = "response"

# Linux's numbers, which saves importing `socket` into every program.
_IPPROTO_TCP, _TCP_INFO, _CLOCK_MONOTONIC_COARSE = 6, 11, 6
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # `tcpi_last_data_recv`, in milliseconds
_TICK_MS = time.clock_getres(_CLOCK_MONOTONIC_COARSE) * 1000 + 1 if sys.platform == "linux" else None


def arrival_on(socket: Any) -> int | None:
    """When a connection's latest data reached the kernel, or None if it is not a TCP socket on Linux."""
    if _TICK_MS is None:
        return None
    try:
        (age_ms,) = _LAST_DATA_RECEIVED.unpack(socket.getsockopt(_IPPROTO_TCP, _TCP_INFO, _LAST_DATA_RECEIVED.size))
    except (OSError, AttributeError, struct.error):
        return None
    # The kernel counts in ticks, so an age of one may be no wait at all.
    return monotonic_ns() - (age_ms * 1_000_000 if age_ms >= _TICK_MS else 0)


def parent_in_headers(traceparent: str, tracestate: str) -> ForeignParent | None:
    if (parts := parse_traceparent(traceparent)) is None:
        return None
    is_valid = len(tracestate) <= _LONGEST_STATE and tracestate.isascii() and tracestate.isprintable()
    return ForeignParent(*parts, tracestate if is_valid else "")


class RequestSpan(Span):
    """The span of a request. It has no exec, and its tasks do not keep it open."""

    __slots__ = ("_has_route", "_method", "_mounts", "_pool_task", "status")

    attributes: dict[str, Any]
    unit: units.Unit

    def __init__(self, method: str, scheme: str, path: str, arrived_ns: int | None, in_coroutine: bool) -> None:
        """Begin it, and make it the parent of the tasks that start in this context."""
        is_known = method in _METHODS
        self._method, self._mounts, self._has_route = method if is_known else "HTTP", "", False
        self._pool_task: Span | None = None
        self.status: int | None = None
        super().__init__(site_for(None, self._method, None, None, None, None))
        self.kind, self.detailed = "request", True
        self.attributes = {
            "http.request.method": method if is_known else "_OTHER",
            "url.scheme": values.label(scheme) or "http",
            "url.path": values.label(path) or "/",
        }
        if not is_known:
            self.attributes["http.request.method_original"] = values.label(method) or ""
        self.otel_context = otel.current()  # a span that is current already is left from an earlier request
        self.open_block(_RESPONSE)
        unit = unit_context.open_unit(self, arrived_ns, in_coroutine)
        self.enqueued_ns, self.dequeued_ns, self.worker = unit.arrived_ns, unit.begun_ns, unit.worker
        set_innermost(self)

    def continue_trace(self, traceparent: str, tracestate: str) -> None:
        """Take the parent that the request's headers name, if they are valid."""
        if (parent := parent_in_headers(traceparent, tracestate)) is not None:
            self.pending_parent = parent

    def note_foreign_span(self, context: Any, is_server: bool, is_root: bool) -> None:
        """Join the trace of a span that the program's own tracer has started, unless a task is in ours already."""
        if self.joined or not context.is_valid:
            return
        if is_server:
            self.joined = True
            if self.identity is None:
                self.pending_parent = as_foreign_parent(context)
        elif is_root and self.identity is None and self.pending_parent is None:
            self.random_ids = self.random_ids >> 128 << 128 | context.trace_id

    def adopt(self, pool_task: Span) -> None:
        """Become the parent of the task in which a server's pool handles this request."""
        self._pool_task, pool_task.pending_parent, pool_task.within = pool_task, self, self.unit
        set_innermost(pool_task)

    @contextmanager
    def served_by_this_thread(self, asked_ns: int) -> Iterator[None]:
        """The whole life of a thread that it started. It is the parent of that thread's tasks until it ends."""
        worker, threads = this_thread.current[1], self.unit.started_threads
        set_innermost(self)
        if len(threads) < units.MOST_PARTS:
            threads[worker] = asked_ns
        try:
            yield
        finally:
            threads.pop(worker, None)

    def set_route(self, template: str, is_mount: bool = False) -> None:
        """Name it by the route that matched. The first one counts, as a handler may itself call an application."""
        if self._has_route:
            return
        route = values.label(self._mounts + template + ("/{path}" if is_mount else "")) or "/"
        if is_mount:
            self._mounts += template
        self._has_route, self.attributes["http.route"] = not is_mount, route
        self.site = site_for(None, f"{self._method} {route}", None, None, None, None)
        self.unit.action = self.site.action

    def note_first_byte(self) -> None:
        """Note that a part of the response was sent, and that more is to come."""
        self.progress_ns = monotonic_ns()
        if self.marks is None and self.stage == RUNNING:
            self.marks = [("first_byte", self.progress_ns)]

    def finish(self, error: BaseException | None = None, is_disconnected: bool = False) -> None:
        """End it, unless it has ended. `error` is what kept the response from being made or completed."""
        if self.stage != RUNNING:
            return
        self.release(_RESPONSE, monotonic_ns())
        if (status := self.status) is not None:
            self.attributes["http.response.status_code"] = status
        if is_disconnected:
            self.note_result("cancelled", None)
        elif error is not None:
            self.note_error(error)
        elif status is None or status >= _SERVER_ERROR:
            self.note_result("failed", Failure(str(status or "_OTHER"), "", ""))
        self.stop_running()

    def discard(self) -> None:
        """Leave it unrecorded, as it is no request of the program's. Its tasks are recorded as if it were not there."""
        if self.stage == RUNNING and self.identity is None:
            self.disown()
            running.pop(self, None)
            unit_context.close_unit(self)

    def deliver(self, leaves_group: bool = True) -> None:
        if self._pool_task is not None:
            identity_of(self._pool_task)
            self._pool_task = None
        if self.pending_parent is not None:
            identity_of(self)
        unit_context.close_unit(self)
        super().deliver(leaves_group)


def current_request() -> RequestSpan | None:
    """The open request that the caller is working for."""
    unit = unit_context.current_unit()
    span = unit and unit.span
    return span if type(span) is RequestSpan else None


def begin_on_thread(method: str, scheme: str, path: str, socket: Any, is_pooled: bool) -> RequestSpan:
    """Begin a request that holds its thread. Follow with `finish` and `leave_scope`."""
    outer, arrived_ns = get_innermost(), arrival_on(socket)
    pool_task = outer if is_pooled and outer is not None and outer.automatic and outer.identity is None else None
    if arrived_ns is None and pool_task is not None and pool_task.started_ns and pool_task.enqueued_ns:
        arrived_ns = monotonic_ns() - (pool_task.started_ns - pool_task.enqueued_ns)
    request = RequestSpan(method, scheme, path, arrived_ns, False)
    if pool_task is None:
        request.outer = outer
    else:
        request.adopt(pool_task)
    return request
