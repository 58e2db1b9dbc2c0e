"""Decide which open spans are stuck, and which only wait their turn or are open by design."""

from gputrace.core.sites import Label
from gputrace.core.span import SCOPES, Span
from gputrace.pipeline.idle_work import is_background_loop
from gputrace.pipeline.progress import Key, Progress, key_of
from gputrace.pipeline.span_times import start_of
from gputrace.pipeline.survey import Survey
from gputrace.probes import frames

_MOST_QUEUED = 1000  # of the oldest, among which a queue that has stopped is looked for


class StuckRules:
    """The rules of docs/incident.md, and what they remember of each queue between two looks."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._heads: dict[Label, tuple[Span, int]] = {}  # the oldest queued task of each label, and since when

    def find(self, survey: Survey, after_ns: int, now_ns: int) -> dict[Span, str | None]:
        """Each with what it is stuck on; or with None if it waits for another process, which alone can tell."""
        progress, since_ns = self._progress, now_ns - after_ns
        self._note_heads(survey, now_ns)
        # This begins early, so that a loop which rests only some of the time is seen to.
        for span in progress.silent(after_ns // 4, now_ns):
            if self._is_excused(survey, span):
                progress.excuse(span, now_ns)
        silent = [span for span in progress.silent(after_ns, now_ns) if survey.is_innermost(span)]
        stuck: dict[Span, str | None] = {}
        waiting = []
        are_moving: dict[tuple[Key, str | None], bool] = {}
        for span in sorted(silent, key=start_of):
            if survey.phase(span, True) == "gpu_wait":
                continue
            if survey.waits_for_child(span):
                may_hold_its_worker = span.kind not in SCOPES and progress.all.last_end_ns < since_ns
                if may_hold_its_worker and not any(each.is_for_other_process for each in survey.queued[:1]):
                    waiting.append(span)
            elif survey.waits_its_turn(span):
                # A long line that moves is overload. One that does not, or that has passed it by, is not.
                history, line = progress.history(key_of(span)), (key_of(span), survey.place(span).where)
                if line not in are_moving:
                    has_ended = history.last_end_ns >= since_ns
                    are_moving[line] = has_ended or self._is_behind_other_work(survey, span, since_ns)
                if not are_moving[line] or history.has_passed(start_of(span), since_ns, now_ns):
                    waiting.append(span)
            elif span in survey.on_device[:1]:
                stuck[span] = "device"
            elif survey.place(span).waits_for != "device":
                stuck[span] = "host"
            # A wait for a device that is working through earlier launches is long, and no more.
            elif not any(start_of(it) < start_of(span) and it not in silent for it in survey.on_device[:1]):
                stuck[span] = "device"
        heads = [span for span, head_ns in self._heads.values() if head_ns <= since_ns]
        stuck = stuck or dict.fromkeys(waiting or self._stopped_queues(survey, heads, since_ns), "host")
        return stuck or dict.fromkeys([span for span in heads if span.is_for_other_process])

    def _is_excused(self, survey: Survey, span: Span) -> bool:
        if span.kind == "request":
            return survey.place(span).waits_for == "client"
        if survey.is_idle(span):
            return True
        is_new = span.automatic and not self._progress.history(key_of(span)).ended
        return is_new and is_background_loop(survey.place(span)) and not survey.keeps_others_waiting(span)

    def _is_behind_other_work(self, survey: Survey, waiter: Span, since_ns: int) -> bool:
        """Whether a long span may have what it waits for. If that one hangs, it is reported itself."""
        place = survey.place(waiter)
        lock = frames.awaited_lock(place.stack)
        for other in self._progress.watched:
            if other is waiter or other.kind == "step" or survey.waits_its_turn(other):
                continue
            if place.waits_for == "loop":
                is_ahead = other.worker is waiter.worker
            elif lock is not None:
                is_ahead = frames.holds(survey.place(other).stack, lock)
            else:
                is_ahead = other.generation is not None and _may_serve(other, waiter)
            if is_ahead or key_of(other) == key_of(waiter):
                return True
        # A stream that waits for its next token is in the line most of the time, and yet it moves.
        return any(
            other.progress_ns >= since_ns and key_of(other) == key_of(waiter) for other in self._progress.watched
        )

    def _note_heads(self, survey: Survey, now_ns: int) -> None:
        oldest = {span.site.label: span for span in reversed(survey.queued[:_MOST_QUEUED])}
        before, self._heads = self._heads, {}
        for label, span in oldest.items():
            head, since_ns = before.get(label, (span, start_of(span)))
            self._heads[label] = span, since_ns if head is span else now_ns

    def _stopped_queues(self, survey: Survey, heads: list[Span], since_ns: int) -> list[Span]:
        """The oldest task of each queue from which nothing is taken, though no long exec holds a worker."""
        if not heads or any(span.holds_executor and not survey.is_idle(span) for span in self._progress.watched):
            return []
        everything = self._progress.all
        busy = {span.site.model for span in survey.active if span.kind != "request"}
        return [
            span
            for span in heads
            if not span.is_for_other_process
            if span.site.model not in busy and self._progress.history(key_of(span)).last_end_ns < since_ns
            if everything.last_end_ns < since_ns or everything.latest_start_ns > start_of(span)
        ]


def _may_serve(generation: Span, waiter: Span) -> bool:
    """Whether nothing shows that the generation is for another sort of caller."""
    if waiter.kind == "task":
        return waiter.site.model in (None, generation.site.model)
    unit = generation.within.span if generation.within else None
    return unit is None or key_of(unit) == key_of(waiter)
