"""What the HTML report can be narrowed to: everything, one sort of unit, or one model and action."""

from typing import NamedTuple

import numpy as np

from gputrace.analysis.failures import FailureRow
from gputrace.analysis.groups import Group
from gputrace.analysis.refusals import admitted
from gputrace.analysis.report import Report, heaviest, heaviest_units
from gputrace.analysis.table.table import ABSENT, REMAINDER, Ints
from gputrace.analysis.units import UnitRow

_MOST_UNITS, _MOST_GROUPS = 12, 30
_FEWEST_GROUP_RUNS = 10  # fewer may only be a wrapper around the whole program


class Subject(NamedTuple):
    name: str
    noun: str  # in the plural
    rows: Ints  # those that have a latency


def _kind(row: UnitRow | Group | FailureRow) -> str:
    return "task" if isinstance(row, Group) else row.kind


def _everything(report: Report) -> Subject:
    """What a person waited for: the units, and the tasks outside them unless those are few."""
    table, tasks = report.blame.table, admitted(report.blame.table, report.rows)
    units = [
        unit
        for unit in report.units
        if unit.kind != "group" or (unit.count >= _FEWEST_GROUP_RUNS and not table.kernels)
    ]
    if not (units := units or ([] if len(tasks) else list(report.units))):
        return Subject("All tasks", "tasks", tasks)
    rows, nouns = np.concatenate([unit.rows for unit in units]), dict.fromkeys(f"{unit.kind}s" for unit in units)
    inside = np.append(table.kind == REMAINDER, False)  # the extra one is for tasks in no unit
    inside[rows] = True
    outside = tasks[~inside[report.causes.members.unit_of(tasks)]]
    if 2 * len(outside) > len(rows):
        rows, nouns = np.concatenate((rows, outside)), nouns | {"tasks": None}
    return Subject(f"All {' and '.join(nouns)}", " and ".join(nouns), rows)


class Subjects:
    """The entries of the page's picker, which knows them by their numbers. The first is everything."""

    def __init__(self, report: Report) -> None:
        table = report.blame.table
        units, groups = heaviest_units(report.units, _MOST_UNITS), heaviest(report.groups, _MOST_GROUPS)
        self.all = [_everything(report)]
        self.leading_kind = self.all[0].noun.split()[0].removesuffix("s")
        self.number_of = np.full(len(table) + 1, ABSENT, np.int8)  # by row; the extra one is for no row
        self._shown_under: dict[object, list[int]] = {}
        chosen: list[UnitRow | Group] = [*units, *groups]
        for number, row in enumerate(chosen, 1):
            name = f"{row.name} ({_kind(row)}s)" if any(row.name == each.name for each in self.all) else row.name
            self.all.append(Subject(name, f"{_kind(row)}s", admitted(table, row.rows)))
            self.number_of[row.rows] = number
            self._shown_under[_kind(row), row.label, row.by_value] = [number]
        for group in groups if units else ():  # a unit and the tasks that ran in it are shown together
            own = self._shown_under["task", group.label, group.by_value]
            for number in np.unique(self.number_of[report.causes.members.unit_of(group.rows)]).tolist():
                if number != ABSENT:
                    unit = units[number - 1]
                    self._shown_under[unit.kind, unit.label, unit.by_value].append(own[0])
                    own.append(number)

    def showing(self, row: UnitRow | Group | FailureRow) -> str:
        """The numbers of the subjects under which a table's row stays in view."""
        return " ".join(map(str, self._shown_under.get((_kind(row), row.label, row.by_value), ())))
