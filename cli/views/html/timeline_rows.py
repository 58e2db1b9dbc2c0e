"""Choose the rows of the HTML timeline: the slow and the failed, what they waited behind, and the work around them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gputrace.analysis.report import Report
from gputrace.analysis.table.table import GROUP, REMAINDER, TASK, Ints, Mask, Table
from gputrace.analysis.tail import slowest_first

from .charts import latency_bins
from .subjects import Subjects
from .timeline_causes import Explanations

MOST_FAILURE_ROWS = 40  # in the table, whose buttons lead to the first of each
_SLOWEST, _SLOWEST_OF_EACH, _IN_TURN = 60, 10, 3
_SPIKES_OF_EACH = 8
_FAILED, _FAILED_OF_EACH = 200, 5
_TASKS_OF_A_UNIT = 8
_MOST_STALLS = 8  # holders that are kept for one generation or unit before the work around it


class Choice(NamedTuple):
    kept: Mask
    whole: list[tuple[int, int]] | None  # the periods in which all work is kept; None if it is throughout


def _once(*parts: Iterable[int | None]) -> list[int]:
    return [row for row in dict.fromkeys(itertools.chain(*parts)) if row is not None]


def _spikes(report: Report, table: Table, rows: Ints) -> Ints:
    """The slowest of these rows in each step of the latency chart, slowest first."""
    bins, bin_of = latency_bins(report, rows)
    longest = np.zeros(bins, np.int64)
    np.maximum.at(longest, bin_of, table.total_ns[rows])
    at = np.flatnonzero(table.total_ns[rows] == longest[bin_of])
    return slowest_first(table, rows[at[np.unique(bin_of[at], return_index=True)[1]]], bins)


def _failures(report: Report, table: Table) -> list[int]:
    """The earliest of each sort, and others spread over the recording."""
    earliest = [row.rows[:_FAILED_OF_EACH].tolist() for row in report.failures[:MOST_FAILURE_ROWS]]
    rows = np.concatenate([report.rows[:0], *(row.rows for row in report.failures)])
    rows = rows[np.argsort(table.start_ns[rows], kind="stable")]
    return _once(*itertools.zip_longest(*earliest), rows[:: len(rows) // _FAILED + 1].tolist())


def _keep_context(table: Table, kept: Mask, work: Ints, centres: Sequence[int], budget: int) -> list[tuple[int, int]]:
    began, ended = table.interval_ns("exec", work)[0], table.end_ns(work)
    # At the recording's average pace, these margins use up half of the budget.
    margin_ns = (int(ended.max()) - int(began.min())) * budget // (4 * len(work) * len(centres))
    periods = []
    for row in centres:
        start, total = int(table.start_ns[row]), int(table.total_ns[row])
        for margin in (max(margin_ns, total // 2), total // 4):
            since, until = start - margin, start + total + margin
            new = work[(began < until) & (ended > since)]
            new = new[~kept[new]]
            if len(new) <= budget // 2:
                kept[new] = True
                budget -= len(new)
                periods.append((since, until))
                break
    return sorted(periods)


class Chooser:
    """`lists` has the slowest rows of each subject. The rows in `wanted` are kept before all others."""

    def __init__(self, report: Report, subjects: Subjects, explanations: Explanations, wanted: Sequence[int]) -> None:
        self._report, self._explanations = report, explanations
        self._table = table = report.blame.table
        everything, others = subjects.all[0].rows, [subject.rows for subject in subjects.all[1:]]
        self.leads = np.zeros(len(table), bool)
        self.leads[everything] = True
        tails = [slowest_first(table, rows, _SLOWEST_OF_EACH).tolist() for rows in others]
        spikes = _spikes(report, table, everything)
        tail = slowest_first(table, everything, max(min(_SLOWEST, len(everything) // 4 + 1), len(everything) // 100))
        # Each subject and period has a turn, or one model or incident would hide the rest.
        in_turn = _once(*itertools.islice(itertools.zip_longest(*tails), _IN_TURN))
        leading = _once(wanted, in_turn, tail[:_SLOWEST].tolist(), spikes[np.isin(spikes, tail)].tolist())
        leading = [row for row in leading if self.leads[row]]
        self.lists = [slowest_first(table, np.array(leading, int), len(leading)).tolist(), *tails]
        failed = _failures(report, table)
        self._centres = _once(wanted, failed[:_FAILED_OF_EACH], leading, in_turn)
        other_spikes = (_spikes(report, table, rows)[:_SPIKES_OF_EACH].tolist() for rows in others)
        chosen = _once(self._centres, *itertools.zip_longest(*tails), spikes.tolist(), failed, *other_spikes)
        self._chosen = _once(*map(self._with_family, chosen))
        explanations.add(self._chosen)

    def _with_family(self, row: int) -> list[int]:
        """A task with the unit around it, or a unit with its slowest tasks."""
        members, rows = self._report.causes.members, np.array([row])
        if self._table.kind[row] == TASK:
            return [row, *(unit for unit in members.unit_of(rows).tolist() if unit >= 0)]
        return [row, *slowest_first(self._table, members.tasks_of(rows)[1], _TASKS_OF_A_UNIT).tolist()]

    def choose(self, budget: int) -> Choice:
        """Keep about `budget` rows. Work that the report's filters leave out is still context."""
        report, table, explanations = self._report, self._table, self._explanations
        can_be_drawn = (table.kind < GROUP) | (report.causes.members.is_unit & (table.kind != REMAINDER))
        work = np.flatnonzero(can_be_drawn & (table.start_ns <= report.end_ns))
        work = work[table.end_ns(work) >= report.start_ns]
        kept = np.zeros(len(table), bool)
        kept[self._chosen] = True
        if len(work) <= budget:
            kept[work] = True
        for holders in filter(len, map(explanations.holders, self._chosen)):
            kept[holders[: min(_MOST_STALLS, budget // len(self._centres))]] = True
        room = budget * 2 // 3
        for charges in itertools.chain.from_iterable(explanations.waits.get(row, ()) for row in self._chosen):
            longest = charges.rows[np.argsort(-charges.blocked_ns, kind="stable")]
            new = longest[~kept[longest]][: room // 2]  # one task must not take it all
            kept[new] = True
            room -= len(new)
        whole = (
            _keep_context(table, kept, work, self._centres, budget - int(kept.sum())) if len(work) > budget else None
        )
        others = np.flatnonzero(kept & ((table.kind == TASK) | (table.kind >= GROUP)))
        waited = table.spent_ns("queue", others) + table.spent_ns("gpu_wait", others)
        waited = np.where(table.kind[others] == TASK, waited, table.total_ns[others])
        explanations.add(others[np.argsort(-waited, kind="stable")[: np.count_nonzero(waited)]].tolist())
        return Choice(kept & (table.kind != REMAINDER), whole)
