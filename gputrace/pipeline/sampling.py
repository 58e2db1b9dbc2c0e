"""Choose the spans to export, and what each stands for."""

from collections.abc import Sequence
from typing import Literal

from gputrace.core.buffer import buffer
from gputrace.core.span import Span
from gputrace.pipeline.blame import Window
from gputrace.pipeline.slowness import Slowness
from gputrace.schema.tracecontext import RANDOM_BITS, threshold_of, weight_of, with_threshold
from gputrace.settings.table import Settings

Kept = Literal["error", "slow", "blocker"] | None
Choice = tuple[Span, float | None, str, Kept]  # with its weight, its trace state, and why it is kept if not sampled


class Sampler:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.sampled_out = 0
        self._keep_errors = True
        self._slowness: Slowness | None = None

    def retune(self, settings: Settings) -> None:
        buffer.thresholds = {model: threshold_of(rate) for model, rate in settings.sample_rate.items()}
        self._keep_errors = settings.keep_errors
        if settings.keep_slow is None:
            self._slowness = None
        elif self._slowness is None or self._slowness.setting != settings.keep_slow:
            self._slowness = Slowness(settings.keep_slow)

    def choose(self, spans: Sequence[Span]) -> list[Choice]:
        """Decide on these spans. The choices may include earlier ones, that a slow task waited behind."""
        chosen: list[Choice] = []
        thresholds, slowness = buffer.thresholds, self._slowness
        default, per_model = thresholds["*"], len(thresholds) > 1
        for span in spans:
            if (source := span.identity or span.parent) is not None:
                sampled, threshold, state = source.sampled, source.threshold, source.state
            else:
                threshold = thresholds.get(span.site.model, default) if per_model else default
                sampled, state = span.random_ids & RANDOM_BITS >= threshold, ""
            if span.kind != "task":
                # A batch's own trace has nothing else in it unless it has a parent or a child, so its members decide.
                if span.wanted or (sampled and (source is not None or span.kind == "group")):
                    self._choose_container(span, chosen)
                continue
            slow = slowness is not None and slowness.is_slow(span.site.label, _total_ns(span))
            if sampled:
                span.exported = True
                certain = not threshold or (self._keep_errors and span.result == "failed")
                chosen.append((span, 1.0 if certain else weight_of(threshold), with_threshold(state, threshold), None))
            elif span.detailed and self._keep_errors and span.result == "failed":
                self._keep(span, "error", chosen)
            elif slowness is not None and (slow or span.wanted or (span.batch is not None and span.batch.wanted)):
                self._keep(span, "slow" if slow else "blocker", chosen)
            else:
                span.exported = False
                self.sampled_out += 1
            if span.detailed and span.batch is not None:
                self._follow_member(span, span.batch, chosen)
            if slow:
                for blocker in self.window.blockers(span):
                    self._rescue(blocker, chosen)
        return chosen

    def _keep(self, span: Span, why: Kept, chosen: list[Choice]) -> None:
        span.exported = True
        source = span.identity or span.parent
        chosen.append((span, float(why == "error"), with_threshold(source.state if source else "", None), why))

    def _choose_container(self, span: Span, chosen: list[Choice]) -> None:
        if span.exported:
            return
        span.exported = True
        if (source := span.identity or span.parent) is not None:
            state = with_threshold(source.state, source.threshold if source.sampled else None)
        else:
            threshold = buffer.threshold(span.site.model)
            state = with_threshold("", threshold if span.random_ids & RANDOM_BITS >= threshold else None)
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
            self.sampled_out -= 1
            self._keep(blocker, "blocker", chosen)


def _total_ns(span: Span) -> int:
    end_ns = max(span.ended_ns or 0, span.completed_ns or 0)
    return end_ns - (span.enqueued_ns or span.dequeued_ns or span.started_ns or end_ns)
