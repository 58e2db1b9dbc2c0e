"""What keeps a run in which nothing is slow from being called healthy: failures, and tasks that were dropped."""

from collections.abc import Sequence
from dataclasses import replace

from gputrace.analysis.explanation import CALM, Explanation, Sentence
from gputrace.analysis.groups import Group
from gputrace.analysis.table.table import TASK, Table
from gputrace.analysis.units import UnitRow
from gputrace.analysis.wording import percent

_NOTABLE = 0.01  # as large as a tail


def _failures(units: Sequence[UnitRow], groups: Sequence[Group]) -> str | None:
    counts = [(unit.failed, unit.count, unit.name) for unit in units]
    counts += [(group.results["failed"], group.count, group.name) for group in groups]
    if not (notable := [each for each in counts if each[0] >= max(1, _NOTABLE * each[1])]):
        return None
    failed, count, name = max(notable, key=lambda each: each[0])
    return f"{percent(failed / count)} of {name} failed"


def _losses(table: Table) -> str | None:
    dropped = sum(table.dropped.values())
    share = dropped and dropped / (dropped + float(table.weight[table.kind == TASK].sum()))
    return f"{percent(share)} of the tasks were dropped" if share >= _NOTABLE else None


def with_reservations(
    explanation: Explanation, table: Table, units: Sequence[UnitRow], groups: Sequence[Group]
) -> Explanation:
    """Replace the calm sentence, if there is one, where it would mislead."""
    if Sentence(CALM) not in explanation.sentences:
        return explanation
    if not (reasons := [reason for reason in (_failures(units, groups), _losses(table)) if reason]):
        return explanation
    wary = Sentence(f"Nothing in the recording is slow, but {', and '.join(reasons)}.")
    return replace(explanation, sentences=tuple(wary if each.text == CALM else each for each in explanation.sentences))
