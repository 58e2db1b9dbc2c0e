"""Tell the engine core each request's parent and which aborts are only stop strings, and leave it time to deliver."""

import functools
import inspect
from collections import OrderedDict
from contextvars import ContextVar
from typing import Any

from gputrace.integrations import api
from gputrace.integrations.vllm import messages

_MOST_STOPPED = 4096

_given_headers: ContextVar[Any] = ContextVar("gputrace.vllm", default=None)
_stopped: OrderedDict[str, bool] = OrderedDict()  # the requests that reached a stop string, until they are aborted


def install_async_engine(module: Any, hooks: api.Hooks) -> None:
    def keeping_headers(add_request: Any) -> Any:
        """Unless its own tracing is on, vLLM drops the headers before it builds the request."""
        signature = inspect.signature(add_request)
        at = list(signature.parameters).index("trace_headers")

        @functools.wraps(add_request)
        async def traced(*args: Any, **kwargs: Any) -> Any:
            before = _given_headers.get()
            _given_headers.set(args[at] if at < len(args) else kwargs.get("trace_headers"))
            try:
                return await add_request(*args, **kwargs)
            finally:
                _given_headers.set(before)  # `reset` would raise where a coroutine is closed in another context

        return traced

    hooks.patch(module.AsyncLLM, "add_request", keeping_headers)


def install_inputs(module: Any, hooks: api.Hooks) -> None:
    def adding_parent(assign_request_id: Any) -> Any:
        """Every kind of engine calls this once for each request, in its caller's context."""

        @functools.wraps(assign_request_id.__func__)
        def traced(*args: Any, **kwargs: Any) -> Any:
            if api.is_on():
                with hooks.expecting_shape():
                    request = args[0]
                    if (parent := api.parent_of_call(_given_headers.get() or request.trace_headers)) is not None:
                        request.trace_headers = messages.with_parent(request.trace_headers, parent)
            return assign_request_id(*args, **kwargs)

        return staticmethod(traced)

    hooks.patch(module.InputProcessor, "assign_request_id", adding_parent)


def install_outputs(module: Any, hooks: api.Hooks) -> None:
    def noting_stops(process_outputs: Any) -> Any:
        @functools.wraps(process_outputs)
        def traced(*args: Any, **kwargs: Any) -> Any:
            processed = process_outputs(*args, **kwargs)
            try:
                for request_id in processed.reqs_to_abort if api.is_on() else ():
                    _stopped[request_id] = True
                    if len(_stopped) > _MOST_STOPPED:
                        _stopped.popitem(last=False)
            except Exception as error:
                hooks.stand_down_for(error)
            return processed

        return traced

    hooks.patch(module.OutputProcessor, "process_outputs", noting_stops)


def install_clients(module: Any, hooks: api.Hooks) -> None:
    def marked(args: tuple[Any, ...]) -> tuple[Any, ...]:
        if _stopped and args and type(ids := args[0]) is list:
            with hooks.expecting_shape():
                if stopped := [each for each in ids if _stopped.pop(each, False)]:
                    return messages.with_stopped(ids, stopped), *args[1:]
        return args

    def marking(abort: Any) -> Any:
        @functools.wraps(abort)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            return abort(self, *marked(args), **kwargs)

        @functools.wraps(abort)
        async def traced_async(self: Any, *args: Any, **kwargs: Any) -> Any:
            return await abort(self, *marked(args), **kwargs)

        return traced_async if inspect.iscoroutinefunction(abort) else traced

    hooks.patch(module.InprocClient, "abort_requests", marking)
    hooks.patch(module.SyncMPClient, "abort_requests", marking)
    hooks.patch(module.AsyncMPClient, "abort_requests_async", marking)
    hooks.patch(module.DPLBAsyncMPClient, "_abort_requests", marking)  # once it has chosen each request's engine


def install_process_manager(module: Any, hooks: api.Hooks) -> None:
    def with_grace(shutdown: Any) -> Any:
        """By default `vllm serve` kills the engine core straight after SIGTERM, with its last records unwritten."""

        @functools.wraps(shutdown)
        def traced(*args: Any, **kwargs: Any) -> Any:
            settings = api.settings_in_force()
            if api.is_on() and settings.flush_on_sigterm and isinstance(kwargs.get("timeout"), int | float):
                kwargs["timeout"] = max(kwargs["timeout"], settings.exit_timeout)
            return shutdown(*args, **kwargs)

        return traced

    hooks.patch(module, "shutdown", with_grace)
