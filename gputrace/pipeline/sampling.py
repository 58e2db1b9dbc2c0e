"""Choose the spans to export, and what each stands for."""

from array import array
from collections.abc import Sequence
from typing import Literal

from gputrace.core.buffer import buffer
from gputrace.core.identity import otel
from gputrace.core.sites import Label
from gputrace.core.span import Span
from gputrace.pipeline.blame import Window
from gputrace.pipeline.hidden import HiddenTasks
from gputrace.pipeline.span_times import length_of
from gputrace.schema.record import OTHER
from gputrace.schema.tracecontext import ParentPolicy, threshold_of, weight_of, with_threshold
from gputrace.settings.table import Settings

Kept = Literal["error", "slow", "blocker"] | None
Choice = tuple[Span, float | None, str, Kept]  # with its weight, its trace state, and why it is kept if not sampled

WEIGHED = ("task", "request", "iteration", "step")  # the kinds that have a weight

_HISTORY = 4096
_MOST_LABELS = 256


class _Percentile:
    """A percentile of the latest tasks of one model and action, worked out again now and then."""

    __slots__ = ("due", "limit_ns", "seen", "totals")

    def __init__(self) -> None:
        self.totals = array("q")
        self.seen = self.due = self.limit_ns = 0

    def update(self, share: float) -> None:
        del self.totals[:-_HISTORY]
        # Rounded down, to keep a task too many and not one too few.
        self.limit_ns = sorted(self.totals)[int(share * (len(self.totals) - 1))]
        self.due = self.seen + min(self.seen // 4, _HISTORY // 4)


class _Slowness:
    """Tells which tasks `keep_slow` calls slow."""

    def __init__(self, keep_slow: float | str) -> None:
        self.setting = keep_slow
        self._share = float(keep_slow[1:]) / 100 if isinstance(keep_slow, str) else None
        self._limit_ns = 0 if isinstance(keep_slow, str) else round(keep_slow * 1e9)
        self._percentiles: dict[Label, _Percentile] = {}

    def is_slow(self, label: Label, total_ns: int) -> bool:
        """Whether a task is slow. Ask for every task, as each one also moves the percentile."""
        if self._share is None:
            return total_ns >= self._limit_ns
        percentile = self._percentiles.get(label)
        if percentile is None:
            key = label if len(self._percentiles) < _MOST_LABELS else (OTHER, OTHER)
            percentile = self._percentiles.setdefault(key, _Percentile())
        slow = total_ns > percentile.limit_ns
        percentile.totals.append(total_ns)
        percentile.seen += 1
        if percentile.seen > percentile.due:
            percentile.update(self._share)
        return slow


class Sampler:
    """Applies the sample rates, `keep_errors` and `keep_slow` to finished spans."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.sampled_out = 0
        self.hidden = HiddenTasks()
        self._keep_errors = True
        self._slowness: _Slowness | None = None

    @property
    def keeps_slow(self) -> bool:
        return self._slowness is not None

    def retune(self, settings: Settings) -> None:
        buffer.thresholds = {model: threshold_of(rate) for model, rate in settings.sample_rate.items()}
        follow = settings.parent_sampling == "follow"
        otel.policy = ParentPolicy(follow, settings.parent_rate, settings.parent_applies_rate)
        self._keep_errors = settings.keep_errors
        if settings.keep_slow is None:
            self._slowness = None
        elif self._slowness is None or self._slowness.setting != settings.keep_slow:
            self._slowness = _Slowness(settings.keep_slow)

    def choose(self, spans: Sequence[Span]) -> list[Choice]:
        """Decide on these spans. The choices may include earlier ones, that a slow task waited behind."""
        chosen: list[Choice] = []
        thresholds, slowness = buffer.thresholds, self._slowness
        default, per_model = thresholds["*"], len(thresholds) > 1
        # Most spans have the weight and the trace state of the one before.
        last_threshold, last_state, last_shows, weight, trace_state = -1, "", False, 1.0, ""
        for span in spans:
            if (source := span.identity or span.parent) is not None:
                sampled, threshold, state, _, shows, parent_weight, hidden = source[2:]
                by_parent = hidden or parent_weight > 1.0
                if by_parent and span.kind == "task" and not (self._keep_errors and span.result == "failed"):
                    self.hidden.count(source)
            else:
                threshold = thresholds.get(span.site.model, default) if per_model else default
                sampled, state, shows = not threshold or span.randomness >= threshold, "", True
            if sampled and (threshold != last_threshold or state != last_state or shows is not last_shows):
                last_threshold, last_state, last_shows = threshold, state, shows
                weight, trace_state = weight_of(threshold), with_threshold(state, threshold if shows else None)
            if span.kind != "task":
                self._choose_other(span, weight if sampled else None, trace_state, chosen)
                continue
            slow = slowness is not None and slowness.is_slow(span.site.label, length_of(span))
            if sampled:
                span.exported = True
                chosen.append(
                    (span, 1.0 if span.result == "failed" and self._keep_errors else weight, trace_state, None)
                )
            elif span.result == "failed" and self._keep_errors:
                self._keep(span, "error", chosen)
            elif slowness is not None and (slow or span.wanted or (span.batch is not None and span.batch.wanted)):
                self._keep(span, "slow" if slow else "blocker", chosen)
            else:
                span.exported = False
                self.sampled_out += 1
            if slow or span.batch_size is not None or span.generation is not None:
                self._follow_task(span, slow, chosen)
        return chosen

    def _follow_task(self, task: Span, slow: bool, chosen: list[Choice]) -> None:
        """Choose what goes with a task that has been decided on: its batch, and if it is slow, its blockers."""
        if task.batch is not None:
            self._follow_member(task, task.batch, chosen)
        for blocker in self._waited_for(task) if slow else ():
            self._rescue(blocker, chosen)
        if (summary := task.generation and task.generation.summary) and not (task.unit and task.unit.tasks):
            summary.stalls.clear()  # or each generation would keep all the earlier ones

    def _choose_other(self, span: Span, weight: float | None, state: str, chosen: list[Choice]) -> None:
        """Decide on a span that is no task, with its `weight` if its trace is sampled."""
        if span.kind == "request" or span.kind == "step":
            self._choose_request(span, weight, state, chosen)
        elif span.kind == "remainder":
            self._choose_container(span, chosen)
            span.children = ()
        elif span.kind == "part" and weight is None:
            span.exported = False
        elif span.kind == "iteration":
            self._choose_iteration(span, chosen)
        # A batch's own trace has nothing else in it unless it has a parent or a child, so its members decide.
        elif span.wanted or (weight is not None and (span.identity or span.parent or span.kind == "group")):
            self._choose_container(span, chosen)

    def _choose_request(self, span: Span, weight: float | None, state: str, chosen: list[Choice]) -> None:
        """Decide on a request or a step, with its `weight` if it is sampled. A slow one brings what it waited for."""
        slow = self._slowness is not None and self._slowness.is_slow(span.site.label, length_of(span))
        kept_error = self._keep_errors and span.result == "failed"
        span.exported = weight is not None
        if weight is not None:
            chosen.append((span, 1.0 if kept_error else weight, state, None))
        elif kept_error or slow:
            self._keep(span, "error" if kept_error else "slow", chosen)
        for child in span.children if slow else ():
            if child.kind == "part":
                self._choose_container(child, chosen)
            else:
                self._rescue(child, chosen)
        if span.children:
            span.children = ()
        for task in span.unit.tasks if slow and span.unit is not None else ():
            self._rescue(task, chosen)
            for blocker in self._waited_for(task) if task.exported else ():
                self._rescue(blocker, chosen)

    def _waited_for(self, task: Span) -> list[Span]:
        summary = task.generation and task.generation.summary
        return [*self.window.blockers(task), *(summary.stalls if summary else ())]

    def _choose_iteration(self, span: Span, chosen: list[Choice]) -> None:
        span.exported = span.weight is not None
        if self._keep_errors and span.result == "failed":
            span.exported = True
            chosen.append((span, 1.0, span.parent.trace_state if span.parent else "", None if span.weight else "error"))
        elif span.weight is not None:
            chosen.append(
                (span, span.weight, span.parent.trace_state if span.parent else with_threshold("", None), None)
            )
        elif span.wanted:
            self._keep(span, "blocker", chosen)

    def _keep(self, span: Span, why: Kept, chosen: list[Choice]) -> None:
        span.exported = True
        source = span.identity or span.parent
        chosen.append((span, float(why == "error"), with_threshold(source.state if source else "", None), why))

    def _choose_container(self, span: Span, chosen: list[Choice]) -> None:
        if span.exported:
            return
        span.exported = True
        if (source := span.identity or span.parent) is not None:
            state = source.trace_state
        else:
            threshold = buffer.threshold(span.site.model)
            state = with_threshold("", threshold if span.randomness >= threshold else None)
        chosen.append((span, None, state, None))

    def _follow_member(self, member: Span, batch: Span, chosen: list[Choice]) -> None:
        member.batch = None  # or the two would form a cycle
        if member.exported:
            self._choose_container(batch, chosen)
        elif self._slowness is not None:
            if batch.skipped_members is None:
                batch.skipped_members = []
            batch.skipped_members.append(member)

    def _rescue(self, blocker: Span, chosen: list[Choice]) -> None:
        """Export it if it was skipped; if it has not been decided on yet, then when it is."""
        blocker.wanted = True
        if blocker.kind == "batch":
            members, blocker.skipped_members = blocker.skipped_members or [], None
            if members:
                self._choose_container(blocker, chosen)
            for member in members:
                self._rescue(member, chosen)
        elif blocker.exported is False:
            self.sampled_out -= blocker.kind == "task"
            self._keep(blocker, "blocker", chosen)
