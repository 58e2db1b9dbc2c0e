"""Follow requests through BentoML's adaptive batcher, and leave its health checks and internal calls uncounted."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from gputrace.integrations import api
from gputrace.integrations.api import queue_waits

_stamps: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # by each job's future


def install_batcher(dispatcher: Any, hooks: api.Hooks) -> None:
    def stamp_jobs(init: Any) -> Any:
        @functools.wraps(init)
        def stamped(self: Any, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            if api.is_on():
                with hooks.expecting_shape():
                    _stamps[self.future] = queue_waits.stamp_now()

        return stamped

    def stamp_parts(split_job: Any) -> Any:
        @functools.wraps(split_job)
        def split(self: Any, job: Any, *args: Any, **kwargs: Any) -> Any:
            parts = split_job(self, job, *args, **kwargs)
            with hooks.expecting_shape():
                _stamps.update({part.future: _stamps[job.future] for part in parts if job.future in _stamps})
            return parts

        return split

    def serve_jobs(outbound_call: Any) -> Any:
        @functools.wraps(outbound_call)
        async def serve(self: Any, inputs_info: Any, *args: Any, **kwargs: Any) -> Any:
            stamps = []
            with hooks.expecting_shape():
                stamps = [_stamps.pop(job.future) for job in inputs_info if job.future in _stamps]
            with queue_waits.serving_batch(stamps):
                return await outbound_call(self, inputs_info, *args, **kwargs)

        return serve

    hooks.patch(dispatcher.Job, "__init__", stamp_jobs)
    hooks.patch(dispatcher.CorkDispatcher, "split_job", stamp_parts)
    hooks.patch(dispatcher.CorkDispatcher, "outbound_call", serve_jobs)


def install_server(app: Any, hooks: api.Hooks) -> None:
    def discarding(is_uncounted: Callable[[Any], bool], method: Any) -> Any:
        @functools.wraps(method)
        async def handle(self: Any, *args: Any, **kwargs: Any) -> Any:
            with hooks.expecting_shape():
                if is_uncounted(self) and (request := api.current_request()) is not None:
                    request.discard()
            return await method(self, *args, **kwargs)

        return handle

    for name in ("livez", "readyz", "metrics"):
        hooks.patch(app.ServiceAppFactory, name, functools.partial(discarding, lambda _: True))
    # A service that is not the main one is called only by the others, for a request that they have counted.
    hooks.patch(app.ServiceAppFactory, "api_endpoint_wrapper", functools.partial(discarding, lambda it: not it.is_main))


def install_clients(proxy: Any, hooks: api.Hooks) -> None:
    def note_calls(call: Any) -> Any:
        @functools.wraps(call)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if (unit := api.current_unit()) is not None:
                unit.is_elsewhere = True
            return call(*args, **kwargs)

        return noted

    for client in (proxy.AsyncClient, proxy.SyncClient):
        hooks.patch(client, "call", note_calls)
