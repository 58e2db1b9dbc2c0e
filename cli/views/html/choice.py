"""Choose what the timeline keeps: the slowest tasks, what they waited behind, and then the work around them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.blame import Charges
from gputrace.analysis.report import Report, heaviest
from gputrace.analysis.table.table import GROUP, Ints, Mask, Table
from gputrace.analysis.tail import slowest_first

_SLOWEST = 60
_SLOWEST_OF_EACH = 3
_PERIODS = 120
_MOST_GROUPS = 12
_MOST_EXPLAINED = 1000
_MOST_EXAMINED = 5_000_000  # blockers: in a long backlog each task has as many as there were tasks


@dataclass(frozen=True, eq=False)
class Choice:
    slowest: list[int]  # rows, slowest first
    kept: Mask
    waits: dict[int, list[Charges]]  # for the slowest, and for the kept tasks that waited longest
    whole: list[tuple[int, int]] | None  # the periods in which all work is kept; None if it is throughout


def _slowest(report: Report, table: Table, wanted: Sequence[int]) -> list[int]:
    """By priority. Each group and each period has its turn, or one slow model or one incident would hide the rest."""
    tails = [slowest_first(table, group.rows, _SLOWEST_OF_EACH) for group in heaviest(report.groups, _MOST_GROUPS)]
    in_turn = [row for rank in itertools.zip_longest(*(tail.tolist() for tail in tails)) for row in rank]
    tail = slowest_first(table, report.rows, max(min(_SLOWEST, len(report.rows) // 4 + 1), len(report.rows) // 100))
    period = (table.start_ns[tail] - report.start_ns) // ((report.end_ns - report.start_ns) // _PERIODS + 1)
    peaks = tail[np.sort(np.unique(period, return_index=True)[1])]
    chosen = dict.fromkeys((*wanted, *in_turn, *tail[:_SLOWEST].tolist(), *peaks.tolist()))
    return [row for row in chosen if row is not None]


def _explain(report: Report, rows: Sequence[int], waits: dict[int, list[Charges]]) -> None:
    examined = sum(len(charges.rows) for found in waits.values() for charges in found)
    for row in rows:
        if examined > _MOST_EXAMINED or len(waits) >= _MOST_EXPLAINED:
            return
        if row not in waits:
            waits[row] = list(report.blame.charges(np.array([row]), np.ones(1)))
            examined += sum(len(charges.rows) for charges in waits[row])


def _keep_blockers(kept: Mask, waits: dict[int, list[Charges]], budget: int) -> None:
    for charges in itertools.chain.from_iterable(waits.values()):
        longest = charges.rows[np.argsort(-charges.blocked_ns, kind="stable")]
        new = longest[~kept[longest]][: budget // 2]  # one task must not take it all
        kept[new] = True
        budget -= len(new)


def _keep_context(table: Table, kept: Mask, work: Ints, slowest: Sequence[int], budget: int) -> list[tuple[int, int]]:
    began, ended = table.interval_ns("exec", work)[0], table.end_ns(work)
    # At the recording's average pace, these margins use up half of the budget.
    margin_ns = (int(ended.max()) - int(began.min())) * budget // (4 * len(work) * len(slowest))
    periods = []
    for row in slowest:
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


def choose(report: Report, table: Table, wanted: Sequence[int], budget: int) -> Choice:
    """Keep about `budget` rows, among them `wanted`. Work that the report's filters leave out is still context."""
    work = np.flatnonzero((table.kind != GROUP) & (table.start_ns <= report.end_ns))
    work = work[table.end_ns(work) >= report.start_ns]
    slowest = _slowest(report, table, wanted)
    waits: dict[int, list[Charges]] = {}
    _explain(report, slowest, waits)
    kept = np.zeros(len(table), bool)
    kept[slowest] = True
    whole = None
    if len(work) <= budget:
        kept[work] = True
    _keep_blockers(kept, waits, budget * 2 // 3)
    if len(work) > budget:
        whole = _keep_context(table, kept, work, slowest, budget - int(kept.sum()))
    others = report.rows[kept[report.rows]]
    waited = table.spent_ns("queue", others) + table.spent_ns("gpu_wait", others)
    _explain(report, others[np.argsort(-waited, kind="stable")[: np.count_nonzero(waited)]].tolist(), waits)
    return Choice(slowest_first(table, np.array(slowest), len(slowest)).tolist(), kept, waits, whole)
