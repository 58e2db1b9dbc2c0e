"""Look for stuck work now and then, and report it in `open` spans while the process still lives."""

import time
from collections import Counter

from gputrace.core.sites import Label
from gputrace.core.span import QUEUED, SENT, Span
from gputrace.pipeline.progress import Progress, key_of
from gputrace.pipeline.span_times import start_of
from gputrace.pipeline.stuck_rules import StuckRules
from gputrace.pipeline.survey import Survey
from gputrace.schema.open_work import OpenWork, nothing_stuck
from gputrace.schema.record import OTHER, Attributes, Record

_LOOKS = 10  # in `stuck_after`
_LONGEST_PERIOD_NS = 1_000_000_000
# With many open spans it looks less often: it keeps to the first share if that delays little, and always the second.
_CPU_SHARE, _MOST_CPU_SHARE = 0.001, 0.01
_SPAN_COST_NS = 10_000  # about what a look spends on each span that has been open for long
_MOST_CREDIT, _CREDIT_NS = 4, 15_000_000_000  # reports at once, and the time in which one more is allowed
_LONGEST_REPEAT_NS = 20_000_000_000
_MOST_ROWS = 5  # that are stuck, and as many that wait


class StuckFinder:
    """Looks at the open spans now and then. Only the writer uses it, but any thread may read `counts`."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.stuck: dict[Span, str | None] = {}
        self.counts: Counter[Label] = Counter()
        self._rules = StuckRules(self.progress)
        self.is_reported = False  # the latest report lists something
        self._has_changed = False  # since that report
        self._is_resuming = False
        self._due_ns = self._earliest_ns = self._resumed_ns = self._cpu_ns = self._repeat_ns = self._repeat_after_ns = 0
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
        # One costly look may only have read bytecode or met a collection, unless the number of spans explains it.
        expected_ns = max(self._cpu_ns, len(self.progress.watched) * _SPAN_COST_NS)
        self._earliest_ns, self._cpu_ns = now_ns + round(min(cpu_ns, expected_ns) / _MOST_CPU_SHARE), cpu_ns
        self._due_ns = max(self._earliest_ns, now_ns + max(period_ns, min(round(cpu_ns / _CPU_SHARE), after_ns // 4)))
        return report

    def _look(self, after_ns: int, period_ns: int, resource: Attributes, now_ns: int, is_last: bool) -> list[Record]:
        survey = Survey()
        long_open = [span for span in survey.active if now_ns - start_of(span) >= period_ns] if after_ns else []
        self.progress.look(long_open, next(iter(survey.on_device), None), after_ns // 2, now_ns)
        stuck = self._find(survey, after_ns, now_ns, is_last) if after_ns else {}
        self._has_changed |= _summary(stuck) != _summary(self.stuck) or any(span not in stuck for span in self.stuck)
        self.stuck = stuck
        self.counts = Counter(
            [task.site.label for it in stuck if stuck[it] for task in (it.members if it.kind == "batch" else [it])]
        )
        return (
            self._report(survey, resource, period_ns, now_ns) if self._is_report_due(after_ns, now_ns, is_last) else []
        )

    def _find(self, survey: Survey, after_ns: int, now_ns: int, is_last: bool) -> dict[Span, str | None]:
        """After the whole process was held up everything looks stuck, so nothing is added until it has had time to run.

        That wait is not renewed twice in a row, or a writer that is always late would never find anything.
        """
        if not self._is_resuming and 0 < self._due_ns < now_ns - after_ns // 2:
            self._resumed_ns = now_ns + after_ns // 2
        self._is_resuming = now_ns < self._resumed_ns and not is_last
        if not self._is_resuming:
            return self._rules.find(survey, after_ns, now_ns)
        return {
            span: side
            for span, side in self.stuck.items()
            if span.stage < SENT and now_ns - self.progress.last_ns(span) >= after_ns
        }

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
        members = {member for span in self.stuck for member in span.members}
        behind = [span for span in survey.listed() if span not in self.stuck and self._waits(survey, span, members)]
        rows = survey.rows([*self.stuck, *behind], self.stuck, self.progress, wall_ns - time.monotonic_ns())
        waiting = [row for row in rows if not row.stuck_on and wall_ns - row.start_ns >= period_ns]
        rows = _fewer([row for row in rows if row.stuck_on]) + _fewer(waiting)
        return [row.to_record(resource, wall_ns) for row in rows]

    def _waits(self, survey: Survey, span: Span, members: set[Span]) -> bool:
        if span.stage == QUEUED:
            return span.dequeued_ns is None
        if span.iterating:
            return span in members or survey.waits_its_turn(span)
        phase = survey.phase(span, False)
        return phase == "queue" or (phase == "gpu_wait" and "device" in self.stuck.values())


def _summary(stuck: dict[Span, str | None]) -> set[object]:
    return {(key_of(span), side) for span, side in stuck.items()}


def _fewer(rows: list[OpenWork]) -> list[OpenWork]:
    if len(rows) <= _MOST_ROWS:
        return rows
    rest = rows[_MOST_ROWS - 1 :]
    others = rest[0]._replace(model=OTHER, action=None, spans=sum(row.spans for row in rest), where=None, stack=None)
    return [*rows[: _MOST_ROWS - 1], others]
