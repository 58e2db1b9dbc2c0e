"""Tasks and iterations for an engine whose requests and steps begin and end in different calls of a library."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from gputrace.capture import device_timing
from gputrace.capture.iterations import begin_iteration
from gputrace.capture.labels import Labels, site_of
from gputrace.capture.requests import current_request, parent_in_headers
from gputrace.capture.start import start
from gputrace.core.buffer import buffer
from gputrace.core.identity import plain_parent, surrounding_parent
from gputrace.core.sites import site_for
from gputrace.core.span import RUNNING, Span, reset_innermost, set_innermost
from gputrace.schema.tracecontext import ForeignParent

_BACKDATING = "backdating"


def parent_in(headers: object) -> ForeignParent | None:
    """The parent that a mapping of W3C headers names, if it is valid."""
    if not isinstance(headers, Mapping) or type(traceparent := headers.get("traceparent")) is not str:
        return None
    return parent_in_headers(traceparent, state if type(state := headers.get("tracestate")) is str else "")


def parent_of_call(headers: object) -> tuple[Any, ...] | None:
    """The parent in the headers, or else the surrounding one, as `plain_parent` gives it."""
    given = parent_in(headers)
    if given is not None and current_request() is None:
        return tuple(given)
    around = plain_parent(surrounding_parent())
    # A server passes on the headers of its own request, whose span is the nearer parent.
    return around if given is None or (around is not None and around[0] == given.trace_id) else tuple(given)


def start_queued(labels: Labels, enqueued_ns: int) -> Span:
    """Start a task that has waited since then. It has no handle, so the caller must end it."""
    span = start(site_of(labels), labels)
    span.enqueued_ns, span.outer, span.otel_context = enqueued_ns, None, None
    span.wait_in_queue()
    return span


def begin_engine_step(spans: list[Span], sizes: list[int], model: str) -> Span | None:
    """Enter an iteration that is untimed until `begin_launch`. What its thread does next is no child of it."""
    step = begin_iteration(spans, sizes, Labels(model, "step", stream=False), True, False)
    if step is not None:
        step.leave_scope()
    return step


def begin_launch(step: Span) -> None:
    """Start timing an iteration on the current stream. It has device times only if `end_launch` follows."""
    if step.stage == RUNNING and not step.timings:
        device_timing.observer.on_start(step, None, False)


def end_launch(step: Span) -> None:
    device_timing.observer.on_end(step)


def leave_engine_step(step: Span, error: BaseException | None, ago_ns: int = 0) -> None:
    """Leave an iteration, unless that has been done. Its exec ends `ago_ns` before now."""
    device_timing.stop_timing(step)
    if step.token is None:
        return
    if not ago_ns or error is not None or step.stage != RUNNING:
        step.leave(error)
        return
    step.keep_open(_BACKDATING)  # or the writer might read its end first
    step.leave(None)
    step.completed_ns = max((step.completed_ns or 0) - ago_ns, step.started_ns or 0)
    step.release(_BACKDATING, None)


def muted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function inside which the integrations record nothing, although it is no task."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not buffer.on:
            return function(*args, **kwargs)
        token = set_innermost(Span.muting(site_for(None, None, None, None, None, None)))
        try:
            return function(*args, **kwargs)
        finally:
            reset_innermost(token)

    return call
