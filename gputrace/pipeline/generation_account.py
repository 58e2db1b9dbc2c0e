"""One generation's part in its engines' iterations, and what each period of its life went to."""

from __future__ import annotations

from dataclasses import dataclass
from operator import itemgetter

from gputrace.core.span import Span
from gputrace.cuda.timeline import Times
from gputrace.pipeline.claims import Claim
from gputrace.pipeline.engine_observations import EngineObservations
from gputrace.pipeline.engines import Engine, Series
from gputrace.schema.causes import UNKNOWN, Cause, add_times, prefill_parts, task_name
from gputrace.schema.iteration_periods import Period
from gputrace.schema.token_gaps import GapHistogram, LongGap, TokenTimes

_MOST_RUNS = 128
_MOST_PERIODS = 16
_MOST_PREFILLS = 4  # whose sizes are named in one period
_MOST_STALLS = 4


@dataclass(slots=True)
class MemberRun:
    """The iterations in a row of which a generation was a member."""

    series: Series
    start_ns: int
    end_ns: int | None = None
    totals: tuple[int, float, float] = (0, 0, 0)  # the series', before the first


class Account:
    """It is kept up to a cursor, so that its memory does not grow with the generation's length."""

    def __init__(self, span: Span, observations: EngineObservations) -> None:
        self._observations = observations
        self._work = Cause("work", task_name(*span.site.label))
        self._task_id = span.random_ids
        assert span.generation is not None
        began_ns = span.started_ns if span.generation.has_own_exec else None
        self.cursor_ns = began_ns or span.enqueued_ns or span.dequeued_ns or span.started_ns or 0
        self._has_own_exec = span.generation.has_own_exec
        self.is_hosted = self._has_own_exec  # until an iteration runs outside its exec
        self.is_sampled = self.is_recomputing = False
        self.prefilled = 0  # tokens, before its first of output
        self.engine: Engine | None = None
        self.runs: list[MemberRun] = []
        self.periods: list[Period] = []  # on the monotonic clock
        self.iterations, self.busy_ns, self.device_ns = 0, 0.0, 0.0
        self.device: Times | None = None  # of any of its iterations
        self.host_end_ns = 0  # of its latest iteration
        self.wait_times: dict[Cause, int] = {}  # in its queue
        self.times: dict[Cause, int] = {}  # from then up to the cursor
        self.gaps = GapHistogram()
        self.stalls: list[tuple[int, list[Span]]] = []  # its longest waits, and the spans that they were for

    def arrive(self, engine: Engine, at_ns: int, is_hosted: bool, keeps_stalls: bool) -> None:
        """Note an iteration of an engine, of whose series it is not a member."""
        self.is_hosted &= is_hosted
        if self.engine is None:
            self.engine = engine
            if keeps_stalls:
                self.note_stall(self.cursor_ns, at_ns)
            waited = self.advance(at_ns)
            if not self._has_own_exec:
                self.wait_times, self.times = waited, {}
        elif self.engine is not engine:
            # From its last iteration there, it waited for the new engine, whatever the old one went on to do.
            is_member = any(run.end_ns is None for run in self.runs)
            self.advance(at_ns if is_member else min(at_ns, self.host_end_ns))
            self.engine = engine

    def join(self, series: Series, start_ns: int, iteration: Span) -> None:
        if len(self.runs) >= _MOST_RUNS:
            self.advance(start_ns)
            self.runs = [run for at, run in enumerate(self.runs) if run.end_ns is None or at >= _MOST_RUNS // 2]
        self.runs.append(MemberRun(series, start_ns, None, (series.count, series.busy_ns, series.device_ns)))
        self.note_period(iteration, only_prefill=False)

    def leave(self, series: Series) -> None:
        """End its run, whose last iteration is the series' latest."""
        run = next(run for run in reversed(self.runs) if run.series is series and run.end_ns is None)
        run.end_ns = series.periods.ends[-1]
        self.iterations += series.count - run.totals[0]
        self.busy_ns += series.busy_ns - run.totals[1]
        self.device_ns += series.device_ns - run.totals[2]
        if (last := series.latest) is not None:
            self.note_iteration(last)
            for at in reversed(range(len(self.periods))):
                first_ns, last_ns, only_prefill = self.periods[at]
                if not only_prefill:
                    self.periods[at] = Period(first_ns, max(last_ns, last.started_ns or 0), False)
                    break

    def note_iteration(self, iteration: Span) -> None:
        self.host_end_ns = max(self.host_end_ns, iteration.completed_ns or 0)
        self.device = iteration.device or self.device

    def note_period(self, iteration: Span, only_prefill: bool) -> None:
        started_ns = iteration.started_ns or 0
        if len(self.periods) < _MOST_PERIODS:
            self.periods.append(Period(started_ns, started_ns, only_prefill))
        else:
            self.periods[-1] = Period(self.periods[-1].first_ns, started_ns, False)

    def add_tokens(self, times_ns: TokenTimes, keeps_stalls: bool) -> None:
        """Account for the gaps between these times, which follow those given before."""
        if times_ns[0] > self.cursor_ns:  # there were spilled gaps
            self.gaps.usual_causes = add_times(self.gaps.usual_causes, self.advance(times_ns[0]))
        is_next = self.cursor_ns == times_ns[0]
        usual = self.advance(times_ns[-1]) if is_next else self.divide(times_ns[0], times_ns[-1])
        for gap in self.gaps.add(times_ns):
            times = self.divide(gap.start_ns, gap.end_ns)
            usual = add_times(usual, times, -self._explain(gap, times, keeps_stalls))
        self.gaps.usual_causes = add_times(self.gaps.usual_causes, usual)

    def add_spilled(self, gaps: GapHistogram, longest: list[LongGap], keeps_stalls: bool) -> None:
        """Add the gaps that the program summed up itself. Of the long ones, only the longest get causes."""
        self.gaps.merge(gaps)
        for gap in longest:
            times = self.divide(gap.start_ns, gap.end_ns)
            self.gaps.usual_causes = add_times(self.gaps.usual_causes, times, -self._explain(gap, times, keeps_stalls))

    def _explain(self, gap: LongGap, times: dict[Cause, int], keeps_stalls: bool) -> float:
        if keeps_stalls:
            self.note_stall(gap.start_ns, gap.end_ns)
        return self.gaps.explain(gap, times)

    def note_stall(self, start_ns: int, end_ns: int) -> None:
        """Remember what ran in a wait, if it is among the longest, for `keep_slow`."""
        length_ns = end_ns - start_ns
        if self.engine is None or (len(self.stalls) == _MOST_STALLS and length_ns <= self.stalls[-1][0]):
            return
        prefills = sorted(self.engine.prefills_in(start_ns, end_ns), key=itemgetter(1), reverse=True)
        spans = [span for prefill, _ in prefills[:8] if prefill.task_id != self._task_id for span in prefill.spans]
        for series in self.engine.series.values():
            first, stop = series.periods.overlapping(start_ns, end_ns)
            dropped = len(series.periods.ends) - len(series.spans)
            spans += [series.spans[at - dropped] for at in range(max(first, stop - 32, dropped), stop)]
        self.stalls = sorted([*self.stalls, (length_ns, spans)], key=itemgetter(0), reverse=True)[:_MOST_STALLS]

    def advance(self, until_ns: int) -> dict[Cause, int]:
        """Move the cursor, and return what the time up to there went to."""
        if until_ns <= self.cursor_ns:
            return {}
        times, self.cursor_ns = self.divide(self.cursor_ns, until_ns), until_ns
        self.times = add_times(self.times, times)
        return times

    def divide(self, start_ns: int, end_ns: int) -> dict[Cause, int]:
        """Divide a period of its life among causes, which add up to its length."""
        times: dict[Cause, int] = {}
        if start_ns >= end_ns:
            return times
        engine = self.engine
        interruptions, untraced = self._observations.overlapping(start_ns, end_ns, engine.worker if engine else None)
        for since_ns, until_ns, _, held_by, _ in interruptions:
            if since_ns > start_ns:
                self._divide_by_iterations(start_ns, since_ns, untraced, times)
            since_ns, until_ns = max(since_ns, start_ns), min(until_ns, end_ns)
            held_ns = until_ns - since_ns
            # The coroutine that holds the loop may be one that processes a prompt for the engine.
            if held_by.kind == "event_loop" and engine is not None:
                prefill_ns = engine.prefill_periods.within_ns(since_ns, until_ns)
                for cause, time_ns in self._prefills(engine, since_ns, until_ns, prefill_ns):
                    times[cause] = times.get(cause, 0) + time_ns
                held_ns -= prefill_ns
            times[held_by] = times.get(held_by, 0) + held_ns
            start_ns = until_ns
        if start_ns < end_ns:
            self._divide_by_iterations(start_ns, end_ns, untraced, times)
        return times

    def _divide_by_iterations(self, start_ns: int, end_ns: int, untraced: list[Claim], times: dict[Cause, int]) -> None:
        left_ns, own_ns = end_ns - start_ns, 0
        own: dict[Series, int] = {}
        throughout = None  # as usual, there is a series of which it sat out nothing
        for run in self.runs:
            if run.start_ns <= start_ns and (run.end_ns or end_ns) >= end_ns:
                throughout = run.series
                own_ns += throughout.periods.within_ns(start_ns, end_ns)
            elif run.start_ns < end_ns and (run.end_ns or end_ns) > start_ns:
                time_ns = run.series.periods.within_ns(max(start_ns, run.start_ns), min(end_ns, run.end_ns or end_ns))
                own[run.series], own_ns = own.get(run.series, 0) + time_ns, own_ns + time_ns
        parts = [(self._work, own_ns)]
        if (engine := self.engine) is not None:
            if prefill_ns := engine.prefill_periods.within_ns(start_ns, end_ns):
                parts += self._prefills(engine, start_ns, end_ns, prefill_ns)
            for series in engine.series.values():
                if series is not throughout:
                    parts.append((series.as_cause, series.periods.within_ns(start_ns, end_ns) - own.get(series, 0)))
        for since_ns, until_ns, _, cause, _ in untraced:
            if since_ns < end_ns and until_ns > start_ns:
                parts.append((cause, min(until_ns, end_ns) - max(since_ns, start_ns)))
        parts.append((self._work if self.is_hosted else UNKNOWN, left_ns))
        for cause, time_ns in parts:
            if time_ns >= left_ns:
                times[cause] = times.get(cause, 0) + left_ns
                return
            if time_ns > 0:
                times[cause] = times.get(cause, 0) + time_ns
                left_ns -= time_ns

    def _prefills(self, engine: Engine, start_ns: int, end_ns: int, total_ns: int) -> list[tuple[Cause, int]]:
        if not total_ns:
            return [(self._work, 0)]
        by_cause, by_task = engine.prefill_sums(start_ns, end_ns)
        own_ns, times = 0, by_cause.copy()
        for cause, time_ns in by_task.get(self._task_id, ()):
            own_ns, times[cause] = own_ns + time_ns, times[cause] - time_ns
            if not times[cause]:
                del times[cause]
        named = sorted(times.items(), key=itemgetter(1), reverse=True)[:_MOST_PREFILLS]
        if left_ns := total_ns - own_ns - sum([time_ns for _, time_ns in named]):
            models = {prefill_parts(cause.name)[0] for cause, _ in named}
            named.append((Cause("prefill", models.pop() if len(models) == 1 else None), left_ns))
        return [(self._work, own_ns), *named]
