"""Find the open work that is stuck, and report it in `open` spans while the process still lives."""

import time
from collections import Counter

from gputrace.core.sites import Label
from gputrace.core.span import QUEUED, SCOPES, SENT, Span
from gputrace.pipeline.idle_work import is_background_loop
from gputrace.pipeline.progress import Key, Progress, key_of, start_of
from gputrace.pipeline.survey import Survey
from gputrace.probes import frames
from gputrace.schema.metrics import OTHER
from gputrace.schema.open_work import OpenWork, nothing_stuck
from gputrace.schema.record import Attributes, Record

_LOOKS = 10  # in `stuck_after`
_LONGEST_PERIOD_NS = 1_000_000_000
# With many open spans it looks less often: it keeps to the first share if that delays little, and always the second.
_CPU_SHARE, _MOST_CPU_SHARE = 0.001, 0.01
_MOST_CREDIT, _CREDIT_NS = 4, 15_000_000_000  # reports at once, and the time in which one more is allowed
_LONGEST_REPEAT_NS = 20_000_000_000
_MOST_ROWS = 5  # that are stuck, and as many that wait
_MOST_QUEUED = 1000  # of the oldest, among which a queue that has stopped is looked for


class StuckFinder:
    """Looks at the open spans now and then. Only the writer uses it, but any thread may read `counts`."""

    def __init__(self) -> None:
        self.progress = Progress()
        # Each with what it is stuck on; or with None if it waits for another process, which knows whether it is stuck.
        self.stuck: dict[Span, str | None] = {}
        self.counts: Counter[Label] = Counter()
        self._heads: dict[Label, tuple[Span, int]] = {}  # the oldest queued task of each label, and since when
        self.is_reported = False  # the latest report lists something
        self._has_changed = self._was_late = False  # the first: since that report
        self._due_ns = self._earliest_ns = self._repeat_ns = self._repeat_after_ns = 0
        self._credit, self._credited_ns = float(_MOST_CREDIT), 0

    def check(self, after_s: float | None, resource: Attributes, *, is_last: bool = False) -> list[Record]:
        """Look if that is due, and return the spans of a report if one is."""
        now_ns = time.monotonic_ns()
        is_due = now_ns >= self._due_ns or (now_ns >= self._earliest_ns and any(it.stage >= SENT for it in self.stuck))
        if not (is_due or is_last):
            return []
        cpu_ns, after_ns = time.thread_time_ns(), round((after_s or 0) * 1e9)
        period_ns = min(after_ns // _LOOKS, _LONGEST_PERIOD_NS) or _LONGEST_PERIOD_NS
        is_off = not (after_ns or self.stuck or self.progress.watched)
        report = [] if is_off else self._look(after_ns, period_ns, resource, now_ns, is_last)
        cpu_ns = time.thread_time_ns() - cpu_ns
        self._earliest_ns = now_ns + round(cpu_ns / _MOST_CPU_SHARE)
        self._due_ns = max(self._earliest_ns, now_ns + max(period_ns, min(round(cpu_ns / _CPU_SHARE), after_ns // 4)))
        return report

    def _look(self, after_ns: int, period_ns: int, resource: Attributes, now_ns: int, is_last: bool) -> list[Record]:
        survey = Survey()
        long_open = [span for span in survey.active if now_ns - start_of(span) >= period_ns] if after_ns else []
        self.progress.look(long_open, next(iter(survey.on_device), None), after_ns // 2, now_ns)
        # After the whole process was stopped, everything looks stuck until it has had a moment to run.
        self._was_late = not (self._was_late or is_last or self.stuck) and 0 < self._due_ns < now_ns - after_ns // 2
        stuck = self._find(survey, after_ns, now_ns) if after_ns and not self._was_late else {}
        self._has_changed |= _summary(stuck) != _summary(self.stuck) or any(span not in stuck for span in self.stuck)
        self.stuck = stuck
        self.counts = Counter(
            [task.site.label for it in stuck if stuck[it] for task in (it.members if it.kind == "batch" else [it])]
        )
        return (
            self._report(survey, resource, period_ns, now_ns) if self._is_report_due(after_ns, now_ns, is_last) else []
        )

    def _find(self, survey: Survey, after_ns: int, now_ns: int) -> dict[Span, str | None]:
        progress, since_ns = self.progress, now_ns - after_ns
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
                    are_moving[line] = history.last_end_ns >= since_ns or self._is_behind_other_work(
                        survey, span, since_ns
                    )
                if not are_moving[line] or (
                    history.latest_start_ns > start_of(span) and history.long_end_ns < since_ns
                ):
                    waiting.append(span)
            else:
                is_device = span in survey.on_device[:1] or survey.place(span).waits_for == "device"
                stuck[span] = "device" if is_device else "host"
        heads = [span for span, head_ns in self._heads.values() if head_ns <= since_ns]
        stuck = stuck or dict.fromkeys(waiting or self._stopped_queues(survey, heads, since_ns), "host")
        return stuck or dict.fromkeys([span for span in heads if span.is_for_other_process])

    def _is_excused(self, survey: Survey, span: Span) -> bool:
        if span.kind == "request":
            return survey.place(span).waits_for == "client"
        if survey.is_idle(span):
            return True
        is_new = span.automatic and not self.progress.history(key_of(span)).ended
        return is_new and is_background_loop(survey.place(span)) and not survey.keeps_others_waiting(span)

    def _is_behind_other_work(self, survey: Survey, waiter: Span, since_ns: int) -> bool:
        """Whether a long span may have what it waits for. If that one hangs, it is reported itself."""
        place = survey.place(waiter)
        lock = frames.awaited_lock(place.stack)
        for other in self.progress.watched:
            if other is waiter or other.kind == "step" or survey.waits_its_turn(other):
                continue
            if place.waits_for == "loop":
                is_ahead = other.worker is waiter.worker
            elif lock is not None:
                is_ahead = frames.holds(survey.place(other).stack, lock)
            else:
                is_ahead = other.generation is not None
            if is_ahead or key_of(other) == key_of(waiter):
                return True
        # A stream that waits for its next token is in the line most of the time, and yet it moves.
        return any(other.progress_ns >= since_ns and key_of(other) == key_of(waiter) for other in self.progress.watched)

    def _note_heads(self, survey: Survey, now_ns: int) -> None:
        oldest = {span.site.label: span for span in reversed(survey.queued[:_MOST_QUEUED])}
        before, self._heads = self._heads, {}
        for label, span in oldest.items():
            head, since_ns = before.get(label, (span, start_of(span)))
            self._heads[label] = span, since_ns if head is span else now_ns

    def _stopped_queues(self, survey: Survey, heads: list[Span], since_ns: int) -> list[Span]:
        """The oldest task of each queue from which nothing is taken, though no long exec holds a worker."""
        if not heads or any(span.holds_executor and not survey.is_idle(span) for span in self.progress.watched):
            return []
        everything = self.progress.all
        busy = {span.site.model for span in survey.active if span.kind != "request"}
        return [
            span
            for span in heads
            if not span.is_for_other_process
            if span.site.model not in busy and self.progress.history(key_of(span)).last_end_ns < since_ns
            if everything.last_end_ns < since_ns or everything.latest_start_ns > start_of(span)
        ]

    def _is_report_due(self, after_ns: int, now_ns: int, is_last: bool) -> bool:
        self._credit = min(self._credit + (now_ns - self._credited_ns) / _CREDIT_NS, _MOST_CREDIT)
        self._credited_ns = now_ns
        if not self.stuck:
            return self.is_reported
        # A repeat brings the ages and the counts up to date, and leaves credit for news.
        is_repeat_due = now_ns >= self._repeat_ns and self._credit >= 2
        if not (is_last or is_repeat_due or (self._has_changed and self._credit >= 1)):
            return False
        self._credit -= 1
        self._repeat_after_ns = after_ns if self._has_changed else min(2 * self._repeat_after_ns, _LONGEST_REPEAT_NS)
        self._repeat_ns = now_ns + self._repeat_after_ns
        return True

    def _report(self, survey: Survey, resource: Attributes, period_ns: int, now_ns: int) -> list[Record]:
        self.is_reported, self._has_changed, wall_ns = bool(self.stuck), False, time.time_ns()
        if not self.stuck:
            return [nothing_stuck(resource, wall_ns)]
        behind = [span for span in survey.listed() if span not in self.stuck and self._waits(survey, span)]
        rows = survey.rows([*self.stuck, *behind], self.stuck, self.progress, wall_ns - time.monotonic_ns())
        waiting = [row for row in rows if not row.stuck_on and wall_ns - row.start_ns >= period_ns]
        rows = _fewer([row for row in rows if row.stuck_on]) + _fewer(waiting)
        return [row.to_record(resource, wall_ns) for row in rows]

    def _waits(self, survey: Survey, span: Span) -> bool:
        if span.stage == QUEUED:
            return span.dequeued_ns is None
        phase = survey.phase(span, False)
        return phase == "queue" or (phase == "gpu_wait" and "device" in self.stuck.values()) or span.iterating


def _summary(stuck: dict[Span, str | None]) -> set[object]:
    return {(key_of(span), side) for span, side in stuck.items()}


def _fewer(rows: list[OpenWork]) -> list[OpenWork]:
    if len(rows) <= _MOST_ROWS:
        return rows
    rest = rows[_MOST_ROWS - 1 :]
    others = rest[0]._replace(model=OTHER, action=None, spans=sum(row.spans for row in rest), where=None, stack=None)
    return [*rows[: _MOST_ROWS - 1], others]
