"""Find the open work that is stuck, and report it in `open` spans while the process still lives."""

import time
from collections import Counter

from gputrace.core.sites import Label
from gputrace.core.span import QUEUED, SCOPES, SENT, Span
from gputrace.pipeline.progress import Progress, key_of, start_of
from gputrace.pipeline.survey import Survey
from gputrace.schema.metrics import OTHER
from gputrace.schema.open_work import OpenWork, nothing_stuck
from gputrace.schema.record import Attributes, Record

_LOOKS = 10  # in `stuck_after`
_LONGEST_PERIOD_NS = 1_000_000_000
_CPU_SHARE = 0.001  # with very many open spans, it looks less often
_MOST_CREDIT, _CREDIT_NS = 4, 15_000_000_000  # reports at once, and the time in which one more is allowed
_LONGEST_REPEAT_NS = 20_000_000_000
_MOST_ROWS = 5  # that are stuck, and as many that wait
_MOST_QUEUED = 1000  # of the oldest, among which a queue that has stopped is looked for


class StuckFinder:
    """Looks at the open spans now and then. Only the writer uses it, but any thread may read `counts`."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.stuck: dict[Span, str] = {}  # each with what it is stuck on
        self.counts: Counter[Label] = Counter()
        self.is_reported = False  # the latest report lists something
        self._has_changed = self._was_late = False  # the first: since that report
        self._due_ns = self._repeat_ns = self._repeat_after_ns = 0
        self._credit, self._credited_ns = float(_MOST_CREDIT), 0

    def check(self, after_s: float | None, resource: Attributes, *, is_last: bool = False) -> list[Record]:
        """Look if that is due, and return the spans of a report if one is."""
        now_ns = time.monotonic_ns()
        if now_ns < self._due_ns and not is_last and all(span.stage < SENT for span in self.stuck):
            return []
        cpu_ns, after_ns = time.thread_time_ns(), round((after_s or 0) * 1e9)
        period_ns = min(after_ns // _LOOKS, _LONGEST_PERIOD_NS) or _LONGEST_PERIOD_NS
        survey = Survey()
        long_open = [span for span in survey.active if now_ns - start_of(span) >= period_ns] if after_ns else []
        self.progress.look(long_open, next(iter(survey.on_device), None), now_ns)
        # After the whole process was stopped, everything looks stuck until it has had a moment to run.
        self._was_late = not (self._was_late or is_last or self.stuck) and 0 < self._due_ns < now_ns - after_ns // 2
        stuck = self._find(survey, after_ns, now_ns) if after_ns and not self._was_late else {}
        self._has_changed |= _summary(stuck) != _summary(self.stuck) or any(span not in stuck for span in self.stuck)
        self.stuck = stuck
        self.counts = Counter(
            [task.site.label for it in stuck for task in (it.members if it.kind == "batch" else [it])]
        )
        self._due_ns = now_ns + max(period_ns, min(round((time.thread_time_ns() - cpu_ns) / _CPU_SHARE), after_ns // 4))
        return (
            self._report(survey, resource, period_ns, now_ns) if self._is_report_due(after_ns, now_ns, is_last) else []
        )

    def _find(self, survey: Survey, after_ns: int, now_ns: int) -> dict[Span, str]:
        progress, since_ns = self.progress, now_ns - after_ns
        silent = [span for span in progress.silent(after_ns, now_ns) if survey.is_innermost(span)]
        stuck, waiting = {}, []
        for span in sorted(silent, key=start_of):
            if survey.phase(span, True) == "gpu_wait" or survey.is_idle(span):
                continue
            if survey.waits_for_child(span):
                if (
                    span.kind not in SCOPES and progress.all.last_end_ns < since_ns
                ):  # it may hold the worker of its child
                    waiting.append(span)
            elif survey.waits_its_turn(span):
                # A long line that moves is overload. One that does not, or that has passed it by, is not.
                history = progress.history(key_of(span))
                if history.last_end_ns < since_ns or history.latest_start_ns > start_of(span):
                    waiting.append(span)
            else:
                is_device = span in survey.on_device[:1] or survey.place(span).waits_for == "device"
                stuck[span] = "device" if is_device else "host"
        return stuck or dict.fromkeys(waiting or self._stopped_queues(survey, since_ns), "host")

    def _stopped_queues(self, survey: Survey, since_ns: int) -> list[Span]:
        """The oldest task of each queue from which nothing is taken, though no long exec holds a worker."""
        if not survey.queued or start_of(survey.queued[0]) > since_ns:
            return []
        everything = self.progress.all
        if any(span.holds_executor and not survey.is_idle(span) for span in self.progress.watched):
            return []
        oldest = {span.site.label: span for span in reversed(survey.queued[:_MOST_QUEUED])}
        busy = {span.site.model for span in survey.active if span.kind != "request"}
        return [
            span
            for span in oldest.values()
            if start_of(span) <= since_ns and span.site.model not in busy
            if self.progress.history(key_of(span)).last_end_ns < since_ns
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


def _summary(stuck: dict[Span, str]) -> set[object]:
    return {(key_of(span), side) for span, side in stuck.items()}


def _fewer(rows: list[OpenWork]) -> list[OpenWork]:
    if len(rows) <= _MOST_ROWS:
        return rows
    rest = rows[_MOST_ROWS - 1 :]
    others = rest[0]._replace(model=OTHER, action=None, spans=sum(row.spans for row in rest), where=None, stack=None)
    return [*rows[: _MOST_ROWS - 1], others]
