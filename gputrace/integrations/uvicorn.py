"""Make each HTTP request that uvicorn serves a span."""

import functools
import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from gputrace.integrations import api

_SERVER_ERROR = 500


def install(protocol: Any, hooks: api.Hooks) -> None:
    def trace_cycles(run_asgi: Any) -> Any:
        # The protocol calls this as soon as it has parsed the head, and the loop may be slow to start the coroutine.
        @functools.wraps(run_asgi)
        def traced(self: Any, app: Any) -> Any:
            if api.is_on():
                try:
                    arrived_ns = api.arrival_on(self.transport.get_extra_info("socket")) or monotonic_ns()
                    app = _Exchange(self, app, arrived_ns).serve
                except Exception as error:
                    hooks.stand_down_for(error)
            return run_asgi(self, app)

        return traced

    hooks.patch(protocol.RequestResponseCycle, "run_asgi", trace_cycles)


class _Exchange:
    """An ASGI middleware for one request, which ends its span when the response is complete."""

    __slots__ = ("_app", "_arrived_ns", "_cycle", "_headers", "_is_complete", "_request", "_send", "_unsent")

    _request: api.RequestSpan
    _send: Callable[[Any], Any]

    def __init__(self, cycle: Any, app: Any, arrived_ns: int) -> None:
        if type(cycle.disconnected) is not bool:
            raise TypeError("disconnected is not a flag")
        self._cycle, self._app, self._arrived_ns = cycle, app, arrived_ns
        self._headers: object = None
        self._is_complete = False
        self._unsent: float | None = None

    async def serve(self, scope: Any, receive: Any, send: Any) -> Any:
        try:
            self._request, self._send = _begin(scope, self._arrived_ns), send
        except Exception:
            api.report_fault()
        if not hasattr(self, "_request"):
            return await self._app(scope, receive, send)
        try:
            result = await self._app(scope, receive, self.send)
        except BaseException as error:
            self._end_incomplete(error)
            raise
        self._end_incomplete(None)
        return result

    async def send(self, message: Any) -> None:
        await self._send(message)
        try:
            request = self._request
            if message["type"] == "http.response.start":
                if not self._cycle.disconnected:
                    request.status, self._headers = int(message["status"]), message.get("headers")
            elif message["type"] == "http.response.body":
                if message.get("more_body") and self._has_more(len(message.get("body", b""))):
                    return
                self._finish(_unhandled_error(request.status))
        except Exception:
            api.report_fault()

    def _finish(self, error: BaseException | None) -> None:
        cycle, self._is_complete = self._cycle, True
        is_closing = cycle.scope.get("http_version") == "1.0" and cycle.transport.is_closing()
        if is_closing and type(cycle.transport).__module__.startswith("asyncio.") and not (error or cycle.disconnected):
            # An HTTP/1.0 response ends with its connection, which asyncio closes only after the other ready tasks.
            sys.modules["asyncio"].get_running_loop().call_soon(self._request.finish)
        else:
            self._request.finish(error, cycle.disconnected)

    def _has_more(self, sent: int) -> bool:
        """Whether a body in parts is incomplete. A client that has all its bytes may leave before the last message."""
        if self._unsent is None:
            headers = self._headers if isinstance(self._headers, list | tuple) else ()
            self._unsent = next((int(it) for name, it in headers if name.lower() == b"content-length"), float("inf"))
        self._unsent -= sent
        if sent and self._unsent > 0 and not self._cycle.disconnected:
            self._request.note_first_byte()
        return self._unsent > 0

    def _end_incomplete(self, error: BaseException | None) -> None:
        """End a request whose application has left without completing the response."""
        request = self._request
        if self._is_complete or request.ended_ns is not None:
            return
        try:
            if request.status is None and not self._cycle.disconnected:
                request.status = _SERVER_ERROR  # which uvicorn is about to send
            elif error is None and not self._cycle.disconnected:
                request.note_result("failed", api.Failure("_OTHER", "the response was not completed", ""))
            request.finish(error, self._cycle.disconnected)
        except Exception:
            api.report_fault()


def _begin(scope: Any, arrived_ns: int) -> api.RequestSpan:
    parents, states = [], []
    for name, value in scope["headers"]:
        if name == b"traceparent":
            parents.append(value)
        elif name == b"tracestate":
            states.append(value)
    request = api.RequestSpan(scope["method"], scope["scheme"], scope["path"], arrived_ns, True)
    if len(parents) == 1:
        request.continue_trace(parents[0].decode("latin-1"), b",".join(states).decode("latin-1"))
    return request


def _unhandled_error(status: int | None) -> BaseException | None:
    """The exception that a server error answers. A framework sends that response first, and raises afterwards."""
    error = sys.exception() if status is not None and status >= _SERVER_ERROR else None
    # One that only carries a status is how a handler returns it.
    return None if any(kind.__name__ == "HTTPException" for kind in type(error).__mro__) else error
