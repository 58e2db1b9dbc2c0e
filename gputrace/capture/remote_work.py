"""Tasks for work that a library passed here from another thread or process, with the wait that it measured."""

from collections.abc import Sequence

from gputrace.capture.batches import begin_batch
from gputrace.capture.calls import start_waited
from gputrace.capture.labels import Labels
from gputrace.core.sites import site_for
from gputrace.core.span import Span
from gputrace.queue_waits import consumers
from gputrace.queue_waits.consumers import Arrival

Names = tuple[str | None, str, str | None]  # the model, action and function


def start_arrived(names: Names, arrival: Arrival, action_id: str | None) -> Span:
    """Start the task of one request, which is still in its queue."""
    model, action, function = names
    site = site_for(model, action, None, function, None, arrival.pool)
    return start_waited(site, Labels(action_id=action_id), arrival)


def begin_arrived(spans: Sequence[Span], is_batch: bool = False, in_coroutine: bool = False) -> Span | None:
    """Enter the exec of a task, or of a batch. As in a pool's task, the hooks record children inside it."""
    consumers.of_thread.consumer.drop()  # what earlier work took from a queue is not for this
    span: Span | None
    if is_batch:
        function = spans[0].site.function
        span = begin_batch([*spans], Labels(stream=False), function, False, not in_coroutine, in_coroutine)
    else:
        span = spans[0]
        span.enter(False, not in_coroutine, in_coroutine)
    if span is not None:
        span.automatic = True
    return span
