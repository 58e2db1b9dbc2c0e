"""Make each HTTP request that gunicorn's sync and gthread workers serve a span."""

import functools
from collections.abc import Callable
from typing import Any

from gputrace.integrations import api

_SERVER_ERROR = 500


def install_sync(module: Any, hooks: api.Hooks) -> None:
    _trace_requests(module.SyncWorker, lambda listener, req, client, addr: _begin(req, client, False), hooks)


def install_threads(module: Any, hooks: api.Hooks) -> None:
    _trace_requests(module.ThreadWorker, lambda req, conn: _begin(req, conn.sock, True), hooks)


def install_responses(wsgi: Any, hooks: api.Hooks) -> None:
    hooks.patch(wsgi.Response, "write", lambda write: _watched(write, hooks, _after_write))
    hooks.patch(wsgi.Response, "write_file", lambda write: _watched(write, hooks, _after_write))
    hooks.patch(wsgi.Response, "close", lambda close: _watched(close, hooks, lambda request, _: request.finish()))


def _trace_requests(worker: type, begin: Callable[..., api.RequestSpan], hooks: api.Hooks) -> None:
    def make(handle_request: Any) -> Any:
        @functools.wraps(handle_request)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            request = None
            if api.is_on():
                with hooks.expecting_shape():
                    request = begin(*args, **kwargs)
            if request is None:
                return handle_request(self, *args, **kwargs)
            try:
                return handle_request(self, *args, **kwargs)
            except BaseException as error:
                if request.status is None and not isinstance(error, OSError):
                    request.status = _SERVER_ERROR  # which gunicorn is about to send
                # Once the head has been sent, gunicorn raises this in place of the application's error.
                request.finish((type(error) is StopIteration and error.__context__) or error)
                raise
            finally:
                request.finish()
                request.leave_scope()

        return traced

    hooks.patch(worker, "handle_request", make)


def _begin(req: Any, socket: Any, is_pooled: bool) -> api.RequestSpan:
    parents = [value for name, value in req.headers if name == "TRACEPARENT"]
    request = api.begin_on_thread(req.method, req.scheme, req.path, socket, is_pooled)
    if len(parents) == 1:
        request.continue_trace(parents[0], ",".join([value for name, value in req.headers if name == "TRACESTATE"]))
    return request


def _watched(method: Any, hooks: api.Hooks, after: Callable[[api.RequestSpan, Any], None]) -> Any:
    """Wrap a method of a response that writes to the client."""

    @functools.wraps(method)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = api.current_request()
        if request is None:
            return method(self, *args, **kwargs)
        try:
            result = method(self, *args, **kwargs)
        except ConnectionError:
            with hooks.expecting_shape():
                request.status = self.status_code if self.headers_sent else None
            request.finish(is_disconnected=True)
            raise
        with hooks.expecting_shape():
            request.status = self.status_code
            after(request, self)
        return result

    return watched


def _after_write(request: api.RequestSpan, response: Any) -> None:
    if response.sent and response.sent != response.response_length:
        request.note_first_byte()
