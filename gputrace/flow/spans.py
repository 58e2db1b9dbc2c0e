"""The task that records a step, and its place in the trace."""

from collections.abc import Sequence
from time import monotonic_ns

from gputrace.capture.labels import Labels, site_of
from gputrace.capture.placement import check_stream
from gputrace.capture.start import add_details, queued, start
from gputrace.capture.task import begin_exec
from gputrace.capture.wrapping import full_name_of, name_of
from gputrace.core.sites import completed
from gputrace.core.span import QUEUED, Span
from gputrace.flow.calls import Call

_PENDING_WORK = "outstanding"
_MOST_LINKS = 512  # more would not fit in a line of a recording


class StepTask:
    """The task of a step. `earlier` holds the tasks that it follows.

    It goes beside the first of them in the trace if it `continues` that one, or has no parent.
    """

    def __init__(self, call: Call, pool: str, earlier: Sequence[Span], *, continues: bool, may_wait: bool) -> None:
        labels, self._is_labelled = call.labels, True
        if any(map(callable, labels[:-1])):
            if may_wait:  # an argument may be a future that is not yet done
                labels, self._is_labelled = Labels(*[None if callable(label) else label for label in labels]), False
            else:
                labels = call.evaluate(labels._replace(stream=None))
        if continues and labels.parent is None:
            labels = labels._replace(parent=earlier[0])
        span = start(site := site_of(labels, full_name_of(call.function), name_of(call.function)), labels)
        if earlier and span.parent is None:
            labels = labels._replace(parent=earlier[0])
            span = start(site, labels)
        if earlier and labels.parent is earlier[0]:
            _put_beside(span, earlier[0])
        if continues:
            site = earlier[0].site
            same_model = span.site.model in (None, site.model)
            version = site.model_version if same_model else None
            span.site = completed(span.site, model=site.model, model_version=version, executor=site.executor)
        if span.site.executor is None:
            span.site = completed(span.site, pool=pool)
        self._is_ready = False
        self.span, self._task = span, queued(span, monotonic_ns())

    def ready(self, earlier: Sequence[Span]) -> None:
        """Start its queue phase: until now it waited for other steps, and not for a worker."""
        span = self.span
        if self._is_ready or span.stage != QUEUED:
            return
        self._is_ready, span.enqueued_ns = True, monotonic_ns()
        if len(earlier) > _MOST_LINKS:  # the critical path needs those that ended last
            earlier = sorted(earlier, key=lambda other: other.ended_ns or other.completed_ns or 0)[-_MOST_LINKS:]
        if earlier:
            span.links += tuple([(*other.ids(), "after") for other in earlier])
            span.detailed = True

    def enter(self, call: Call, stream: object) -> bool:
        if self.span.stage != QUEUED:  # abandoned meanwhile
            return False
        if not self._is_labelled:
            self._add_computed_labels(call)
        span = begin_exec(self._task, stream, False, True, False)
        if span is not None and span.timings:
            check_stream(span, call.args, call.kwargs, stream)
        return span is not None

    def leave(self, error: BaseException | None, has_pending_work: bool) -> None:
        if has_pending_work:
            self.span.keep_open(_PENDING_WORK)
        self.span.leave(error)

    def end(self, error: BaseException | None, at_ns: int | None) -> None:
        if error is not None:
            self.span.note_error(error)
        self.span.release(_PENDING_WORK, at_ns)

    def cancel(self) -> None:
        if self.span.stage == QUEUED:
            self._task.cancel()

    def _add_computed_labels(self, call: Call) -> None:
        span, site = self.span, self.span.site
        functions = Labels(*[label if callable(label) else None for label in call.labels])
        found = call.evaluate(functions._replace(parent=None, stream=None, after=None))
        known = site.model, site.action, site.model_version, site.function, site.executor, site.pool
        span.site = completed(site_of(found), *known)
        add_details(span, found.action_id, found.size, found.attributes, None)


def _put_beside(span: Span, other: Span) -> None:
    """Make a child of `other` its sibling, if `other` has a parent."""
    span.parent = other.parent or span.parent
    if span.action_id is None and other.action_id is not None:
        span.action_id, span.detailed = other.action_id, True
