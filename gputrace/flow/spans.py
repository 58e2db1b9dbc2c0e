"""The task that records a step, and its place in the trace."""

from collections.abc import Sequence
from time import monotonic_ns

from gputrace.capture.labels import Labels, new_state
from gputrace.capture.placement import check_stream
from gputrace.capture.start import add_details
from gputrace.capture.task import begin_exec
from gputrace.capture.trace import queued
from gputrace.capture.wrapping import full_name_of, name_of
from gputrace.core.sites import completed, site_for
from gputrace.core.span import QUEUED, State
from gputrace.flow.calls import Call

_OUTSTANDING = "outstanding"
_MOST_LINKS = 512  # more would not fit in a line of a recording


class Span:
    """`earlier` holds the tasks that it follows. It goes beside the first if it `continues` it, or has no parent."""

    def __init__(self, call: Call, pool: str, earlier: Sequence[State], *, continues: bool, may_wait: bool) -> None:
        labels, self._is_labelled = call.labels, True
        if any(map(callable, labels[:-1])):
            if may_wait:  # an argument may be a future that is not yet done
                labels, self._is_labelled = Labels(*[None if callable(label) else label for label in labels]), False
            else:
                labels = call.evaluate(labels._replace(stream=None))
        if continues and labels.parent is None:
            labels = labels._replace(parent=earlier[0])
        state = new_state(labels, full_name_of(call.function), name_of(call.function))
        if earlier and state.parent is None:
            labels = labels._replace(parent=earlier[0])
            state = new_state(labels, state.site.function, state.site.action)
        if earlier and labels.parent is earlier[0]:
            _put_beside(state, earlier[0])
        if continues:
            site = earlier[0].site
            same_model = state.site.model in (None, site.model)
            version = site.model_version if same_model else None
            state.site = completed(state.site, model=site.model, model_version=version, executor=site.executor)
        if state.site.executor is None:
            state.site = completed(state.site, pool=pool)
        self._is_ready = False
        self.state, self._task = state, queued(state, monotonic_ns())

    def ready(self, earlier: Sequence[State]) -> None:
        """Its queue phase starts here: until now it waited for other steps, and not for a worker."""
        state = self.state
        if self._is_ready or state.stage != QUEUED:
            return
        self._is_ready, state.enqueued_ns = True, monotonic_ns()
        if len(earlier) > _MOST_LINKS:  # the critical path needs those that ended last
            earlier = sorted(earlier, key=lambda other: other.ended_ns or other.completed_ns or 0)[-_MOST_LINKS:]
        if earlier:
            state.links += tuple([(*other.ids(), "after") for other in earlier])
            state.detailed = True

    def enter(self, call: Call, stream: object) -> bool:
        if self.state.stage != QUEUED:  # abandoned meanwhile
            return False
        if not self._is_labelled:
            self._add_computed_labels(call)
        state = begin_exec(self._task, stream, False, True, False)
        if state is not None and state.timing is not None:
            check_stream(state, call.args, call.kwargs)
        return state is not None

    def leave(self, error: BaseException | None, has_outstanding_work: bool) -> None:
        if has_outstanding_work:
            self.state.keep_open(_OUTSTANDING)
        self.state.leave(error)

    def end(self, error: BaseException | None, at_ns: int | None) -> None:
        if error is not None:
            self.state.note_error(error)
        self.state.release(_OUTSTANDING, at_ns)

    def cancel(self) -> None:
        if self.state.stage == QUEUED:
            self._task.cancel()

    def _add_computed_labels(self, call: Call) -> None:
        state, site = self.state, self.state.site
        functions = Labels(*[label if callable(label) else None for label in call.labels])
        found = call.evaluate(functions._replace(parent=None, stream=None, after=None))
        state.site = completed(
            site_for(found.model, found.action, found.model_version, None, found.executor, found.pool),
            **{
                name: getattr(site, name)
                for name in ("model", "action", "model_version", "function", "executor", "pool")
            },
        )
        add_details(state, found.action_id, found.size, found.attributes, None)


def _put_beside(state: State, other: State) -> None:
    """`state` is a child of `other`. Make it a sibling, if `other` has a parent."""
    state.parent = other.parent or state.parent
    if state.action_id is None and other.action_id is not None:
        state.action_id, state.detailed = other.action_id, True
