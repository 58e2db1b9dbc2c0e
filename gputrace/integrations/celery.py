"""Make each execution of a Celery task a task, whose queue phase began when its message was published."""

import functools
import json
from time import monotonic_ns, time_ns
from typing import Any

from gputrace.integrations import api

# A message's header. The worker replaces it with what it has worked out, and the task never sees either.
_HEADER = "gputrace"
_CONTROL_FLOW = {"RETRY": "Retry", "IGNORED": "Ignore", "REJECTED": "Reject"}  # the states, and their exceptions


def install_publisher(amqp: Any, hooks: api.Hooks) -> None:
    def stamping(as_task: Any) -> Any:
        @functools.wraps(as_task)
        def stamped(*args: Any, **kwargs: Any) -> Any:
            message = as_task(*args, **kwargs)
            if api.is_on():
                with hooks.expecting_shape():
                    headers, parent = message.headers, api.plain_parent(api.surrounding_parent())
                    # As text, since AMQP has no integer as long as a trace's id.
                    headers[_HEADER] = json.dumps([_attempt(headers), time_ns(), parent])
            return message

        return stamped

    hooks.patch(amqp.AMQP, "as_task_v2", stamping)


def _attempt(headers: dict[str, Any]) -> str:
    """What a stamp is valid for. An untraced worker copies it to the message of a retry."""
    return f"{headers.get('id')}/{headers.get('retries')}"


def install_receiver(module: Any, hooks: api.Hooks) -> None:
    def noting(init: Any) -> Any:
        @functools.wraps(init)
        def noted(self: Any, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            if api.is_on():
                with hooks.expecting_shape():
                    self.request_dict[_HEADER] = json.dumps(_arrival_of(self))  # it reaches the process that runs it

        return noted

    hooks.patch(module.Request, "__init__", noting)


def _arrival_of(request: Any) -> dict[str, object]:
    """When a request began to wait, on this host's monotonic clock, with its parent and its pool."""
    now_ns, wall_ns = monotonic_ns(), time_ns()
    try:
        attempt, sent_ns, parent = json.loads(request.request_dict.get(_HEADER))
    except (TypeError, ValueError, RecursionError):
        attempt = sent_ns = parent = None
    if attempt != _attempt(request.request_dict) or type(sent_ns) is not int:
        sent_ns, parent = wall_ns, None
    elif request.delivery_info.get("redelivered") or not 0 < sent_ns <= wall_ns:  # or the publisher's clock is ahead
        sent_ns = wall_ns
    if request.eta is not None:
        sent_ns = max(sent_ns, int(request.eta.timestamp() * 1e9))
    return {"enqueued_ns": now_ns + sent_ns - wall_ns, "parent": parent, "pool": str(request.hostname)}


def install_tracer(module: Any, hooks: api.Hooks) -> None:
    def building(build_tracer: Any) -> Any:
        @functools.wraps(build_tracer)
        def build(name: str, task: Any, *args: Any, **kwargs: Any) -> Any:
            return _traced(build_tracer(name, task, *args, **kwargs), name, task, hooks)

        return build

    hooks.patch(module, "build_tracer", building)


def _traced(tracer: Any, name: str, task: Any, hooks: api.Hooks) -> Any:
    """Wrap what Celery calls for each execution. That also stores the result, and sends a chain's next task."""

    def run(span: api.Span, *call: Any) -> Any:
        outcome = tracer(*call)
        with hooks.expecting_shape():
            if (info := outcome.info) is not None and info.state in _CONTROL_FLOW:
                span.add_attributes({"celery.state": info.state})
            elif info is not None:
                span.note_error(info.retval)
        return outcome

    @functools.wraps(tracer)
    def traced(uuid: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        try:
            span = _begin(name, task, uuid, request.pop(_HEADER, None) if type(request) is dict else None)
        except Exception:
            api.report_fault()
            span = None
        if span is None:
            return tracer(uuid, args, kwargs, request)
        return api.traced_call(span, run, (span, uuid, args, kwargs, request), {})

    return traced


def _begin(name: str, task: Any, uuid: str, received: object) -> api.Span | None:
    if not api.is_on() or api.inside_explicit_task():
        return None
    arrival = api.Arrival(None, None, None, None, False)  # of a task that its caller runs eagerly
    if type(received) is str and received.startswith("{"):  # the publisher's own is a list
        noted = json.loads(received)
        enqueued_ns = min(noted["enqueued_ns"], monotonic_ns())
        arrival = api.Arrival(enqueued_ns, None, api.parent_from(noted["parent"]), noted["pool"], False)
    kind = type(task)
    span = api.start_arrived((None, name, f"{kind.__module__}.{kind.__name__}"), arrival, uuid)
    span.cancelled_by = tuple(_CONTROL_FLOW.values())  # an eager call may let them out
    return api.begin_arrived([span])
