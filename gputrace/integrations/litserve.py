"""Make each request that LitServe's inference workers serve a task, from when an API process enqueued it."""

import functools
import operator
import os
import sys
from collections import UserList
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any

from gputrace.integrations import api

_PARENT = "gputrace_parent"
_FIRST_SERVER_ERROR = 500
_MOST_TAKEN = 100_000  # reached only if the hooks that end them have come off


class _QueueView:
    """A wrapper of one of LitServe's queues, pickled as the queue itself. A pool makes no task of its `get`."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._queue,), 0)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        return self._queue.get(*args, **kwargs)


class _RequestSender(_QueueView):
    """The queue of requests, in an API process."""

    def put(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if api.is_on() and _is_request(item) and (parent := api.plain_parent(api.surrounding_parent())):
                # It is unpacked as the tuple is, and passes through processes that may have no gputrace.
                item = UserList(item)
                setattr(item, _PARENT, parent)
        except Exception:
            api.report_fault()
        return self._queue.put(item, *args, **kwargs)

    def put_nowait(self, item: Any) -> Any:
        return self.put(item, False)


def _is_request(item: Any) -> bool:
    """Whether it is a response queue's number, an id, `time.monotonic()` and a payload."""
    return type(item) is tuple and len(item) == 4 and type(item[2]) is float


class _RequestReceiver(_QueueView):
    """The queue of requests in an inference worker, with the requests that were taken and are not yet answered."""

    def __init__(self, queue: Any, lit_api: Any) -> None:
        super().__init__(queue)
        kind = type(lit_api)
        module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
        self._names = (kind.__name__, "predict", f"{module}.{kind.__qualname__}.predict")
        self._pool = f"{lit_api.api_path}@{os.getppid()}"
        self._is_batched = lit_api.max_batch_size > 1
        self._taken: dict[object, api.Arrival] = {}
        self._running: dict[object, tuple[api.Span, set[object]]] = {}  # each one's exec, and its unanswered ids

    def get(self, *args: Any, **kwargs: Any) -> Any:
        item, parent = self._queue.get(*args, **kwargs), None
        if type(item) is UserList and _PARENT in vars(item):
            item, parent = tuple(item), api.parent_from(vars(item)[_PARENT])
        if api.is_on() and _is_request(item) and len(self._taken) < _MOST_TAKEN:
            now_ns = monotonic_ns()
            self._taken[item[1]] = api.Arrival(min(int(item[2] * 1e9), now_ns), now_ns, parent, self._pool, False)
        return item

    def get_nowait(self) -> Any:
        return self.get(False)

    def begin(self, uid: object = None) -> None:
        """Enter the exec of one request of an async worker, or else of all that were taken."""
        uids = [each for each in (list(self._taken) if uid is None else [uid]) if each in self._taken]
        arrivals = [self._taken.pop(each) for each in uids]
        if arrivals and api.is_on():
            spans = [
                api.start_arrived(self._names, arrival, str(each)) for each, arrival in zip(uids, arrivals, strict=True)
            ]
            if (span := api.begin_arrived(spans, self._is_batched or len(spans) > 1, uid is not None)) is not None:
                self._running.update(dict.fromkeys(uids, (span, set(uids))))

    def end(self, uid: object, error: object) -> None:
        """Note a request's last response."""
        status = getattr(error, "status_code", None)
        if type(status) is int and status < _FIRST_SERVER_ERROR:  # the program's answer to a bad request
            error = None
        if (arrival := self._taken.pop(uid, None)) is not None:  # it waited for longer than the timeout
            unstarted = api.start_arrived(self._names, arrival, str(uid))
            unstarted.note_error(error)
            unstarted.end_unstarted()
        elif (running := self._running.pop(uid, None)) is not None:
            span, unanswered = running
            unanswered.discard(uid)
            if error is not None:
                span.note_error(error)
            if not unanswered:
                span.leave(None)


_receiver: ContextVar[_RequestReceiver | None] = ContextVar("gputrace.litserve", default=None)


def install(litserve: Any, hooks: api.Hooks) -> None:
    simple, streaming = sys.modules["litserve.loops.simple_loops"], sys.modules["litserve.loops.streaming_loops"]
    loops = (simple.SingleLoop, simple.BatchedLoop, streaming.StreamingLoop, streaming.BatchedStreamingLoop)

    def sending(get_request_queue: Any) -> Any:
        @functools.wraps(get_request_queue)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            queue = get_request_queue(self, *args, **kwargs)
            with hooks.expecting_shape():
                if all(type(each.loop) in loops for each in self.litapi_connector):  # another may expect a tuple
                    return _RequestSender(queue)
            return queue

        return traced

    def polling(init: Any) -> Any:
        @functools.wraps(init)
        def untraced(self: Any, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            with hooks.expecting_shape():  # the API process waits for responses with `to_thread(queue.get)`
                self._queues = [_QueueView(queue) for queue in self._queues]

        return untraced

    def receiving(run: Any) -> Any:
        @functools.wraps(run)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            if type(self) in loops:
                with hooks.expecting_shape():
                    lit_api, device, worker_id, queue, *rest = args
                    _receiver.set(receiver := _RequestReceiver(queue, lit_api))
                    args = (lit_api, device, worker_id, receiver, *rest)
            return run(self, *args, **kwargs)

        return traced

    def beginning(call_hook: Any) -> Any:
        """The first of the API's methods that a loop calls, `decode_request`, begins the exec."""

        @functools.wraps(call_hook)
        def traced(*args: Any, **kwargs: Any) -> Any:
            if (receiver := _receiver.get()) is not None:
                with hooks.expecting_shape():
                    receiver.begin()
            return call_hook(*args, **kwargs)

        return traced

    def beginning_async(process: Any) -> Any:
        @functools.wraps(process)
        async def traced(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            if (receiver := _receiver.get()) is not None:
                with hooks.expecting_shape():
                    receiver.begin(request[1])
            return await process(self, request, *args, **kwargs)

        return traced

    def ending(put_response: Any) -> Any:
        @functools.wraps(put_response)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = put_response(self, *args, **kwargs)
            if (receiver := _receiver.get()) is not None:
                error = sys.exception()
                with hooks.expecting_shape():
                    note_response(receiver, error, *args, **kwargs)
            return result

        return traced

    def note_response(
        receiver: _RequestReceiver,
        error: BaseException | None,
        transport: object,
        response_queue_id: int,
        uid: object,
        response_data: object,
        status: object,
        response_type: object,
    ) -> None:
        if status == statuses.ERROR:
            receiver.end(uid, error or response_data)
        elif status == statuses.FINISH_STREAMING or (status == statuses.OK and response_type == regular):
            receiver.end(uid, None)

    statuses, regular = simple.LitAPIStatus, simple.LoopResponseType.REGULAR
    hooks.patch(litserve.LitServer, "_get_request_queue", sending)
    hooks.patch(sys.modules["litserve.transport.process_transport"].MPQueueTransport, "__init__", polling)
    hooks.patch(sys.modules["litserve.loops.base"].LitLoop, "put_response", ending)
    hooks.patch(simple.SingleLoop, "_process_single_request", beginning_async)
    hooks.patch(streaming.StreamingLoop, "_process_streaming_request", beginning_async)
    for module in (simple, streaming):
        hooks.patch(module, "_inject_context", beginning)
    for loop in loops:
        hooks.patch(loop, "__call__", receiving)
