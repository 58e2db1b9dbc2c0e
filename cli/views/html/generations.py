"""The HTML report's data on generations: the engines' batch sizes, and what the timeline says of each slow one."""

from typing import Any

import numpy as np

from gputrace.analysis.cause_words import at_place, cause_name
from gputrace.analysis.causes import Share
from gputrace.analysis.generation_course import WAITING, course_of
from gputrace.analysis.generations import own_entries
from gputrace.analysis.iterations import STEPS_IN_TIME
from gputrace.analysis.report import Report
from gputrace.analysis.requests import describe_span
from gputrace.analysis.table.table import ABSENT, Ints, Mask, Table

from ..generations import busiest_iterations
from .names import Names

_MOST_ENGINES = 6
_MOST_CAUSES = 4
_WORTH_NAMING = 0.01


def batch_size_over_time(report: Report, names: Names) -> dict[str, Any] | None:
    if not (rows := busiest_iterations(report, _MOST_ENGINES)):
        return None
    empty = None if report.estimated else 0  # a sample cannot show that an engine was idle
    engines = [
        {
            "name": str(row.label),
            "colour": names.colour(row.label),
            "sizes": [empty if size is None else size for size in row.batch_size_over_time],
        }
        for row in rows
    ]
    return {"bin_ns": max(1, report.end_ns - report.start_ns) / STEPS_IN_TIME, "engines": engines}


def runs_only_in_iterations(table: Table) -> Mask:
    """The generations whose exec is no work of their own, but the period of iterations that they shared."""
    figures, found = table.generations.figures, np.zeros(len(table), bool)
    rows = figures[figures[:, 1] > 0, 0]
    found[rows] = ~table.holds_executor[rows] & (table.phase_ns["gpu"][rows] < 0)
    return found


def _runs(bars: Ints) -> list[tuple[int, int]]:
    """Bars as the first and last of each unbroken run, as a generation may have thousands."""
    bars = np.unique(bars[bars != ABSENT])
    return list(zip(bars[~np.isin(bars - 1, bars)].tolist(), bars[~np.isin(bars + 1, bars)].tolist(), strict=True))


def _causes(causes: tuple[Share, ...]) -> list[tuple[str, bool, float]]:
    """Each cause's words, whether it is the generation's own work, and its share."""
    named = [cause for cause in causes[:_MOST_CAUSES] if cause.share >= _WORTH_NAMING]
    return [(cause_name(cause) + at_place(cause), cause.kind == "work", round(cause.share, 4)) for cause in named]


class GenerationStory:
    """One generation on the timeline. `waited_for` has the iterations that held it up, longest first."""

    def __init__(self, report: Report, table: Table, row: int) -> None:
        self._span, course = describe_span(report.causes, row), course_of(table, row)
        waits = [stretch for stretch in course.stretches if stretch.role in WAITING]
        rows = np.concatenate([course.own[:0], *(stretch.rows for stretch in waits)])
        times = np.concatenate([[], *(np.subtract(*stretch.intervals_ns) for stretch in waits)])
        self.waited_for: Ints = rows[np.argsort(times, kind="stable")]
        self._own = course.own
        self.waited_share = sum(cause.share for cause in self._span.causes if cause.kind not in ("work", "unknown"))

    def data(self, bar_of: Ints) -> dict[str, Any]:
        tokens = self._span.tokens
        assert tokens is not None
        return {
            "iterations": tokens.iterations,
            "tokens": tokens.output_tokens,
            "first_token": tokens.first_token_ns,
            "longest_gap": tokens.token_gap_max_ns,
            "gap_causes": _causes(tokens.token_gap_causes),
            "causes": _causes(self._span.causes),
            "own": _runs(bar_of[self._own]),
            "waited_for": _runs(bar_of[self.waited_for]),
        }


def stories(report: Report, table: Table, rows: list[int]) -> dict[int, GenerationStory]:
    figures = own_entries(table.generations.figures, np.array(rows, int))
    return {row: GenerationStory(report, table, row) for row in figures[figures[:, 1] > 0, 0].tolist()}
