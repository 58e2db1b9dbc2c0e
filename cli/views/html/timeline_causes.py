"""What the HTML timeline says of a selected row: a task's blockers, a unit's causes, or a generation's tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gputrace.analysis.blame import Charges
from gputrace.analysis.cause_words import at_place, cause_name
from gputrace.analysis.causes import HELD, Share
from gputrace.analysis.generation_course import WAITING, course_of
from gputrace.analysis.intervals import overlap_ns
from gputrace.analysis.report import Report
from gputrace.analysis.requests import TokenDetail, describe_span
from gputrace.analysis.table.table import ABSENT, GROUP, KEPT, TASK, Ints, Mask, Table
from gputrace.schema.causes import task_name

_MOST_WAITS, _MOST_UNITS, _MOST_GENERATIONS = 1000, 500, 300
_MOST_EXAMINED = 5_000_000  # blockers: in a long backlog each task has as many as there were tasks
_MOST_CAUSES = 5
_WORTH_NAMING = 0.01
_NOT_IN_PHASES = ("gc", "compile", *HELD)
_COLOURS = dict.fromkeys((*_NOT_IN_PHASES, "queue", "prefill", "batching", "data", "collective", "device"), "queue")
_COLOURS["unknown"] = "prepare"


def _runs(bars: Ints) -> list[tuple[int, int]]:
    """Bars as the first and last of each unbroken run, as a generation may have thousands."""
    bars = np.unique(bars[bars != ABSENT])
    return list(zip(bars[~np.isin(bars - 1, bars)].tolist(), bars[~np.isin(bars + 1, bars)].tolist(), strict=True))


def _blockers(table: Table, waits: Sequence[Charges]) -> list[tuple[int, str, int, int]]:
    """What a task waited behind, longest first: a label, a phase, the time, and the number of execs."""
    found = []
    for charges in waits:
        labels = table.label[charges.rows]
        time, execs = np.bincount(labels, charges.blocked_ns), np.bincount(labels)
        for label in np.argsort(-time)[: min(_MOST_CAUSES, np.count_nonzero(time))].tolist():
            found.append((label, str(charges.phase), round(float(time[label])), int(execs[label])))
    return sorted(found, key=lambda blocker: -blocker[2])[:_MOST_CAUSES]


class Explanations:
    """Explains the rows that it is given, in their order, until it has as many of each sort as a page can hold."""

    def __init__(self, report: Report) -> None:
        self._report, self._table = report, report.blame.table
        self.waits: dict[int, list[Charges]] = {}
        self._causes: dict[int, tuple[Share, ...]] = {}
        self._holders: dict[int, Ints] = {}
        self._generations: dict[int, tuple[TokenDetail, Ints]] = {}  # with its own iterations
        self._tasks_named: dict[str | None, Ints] = {}
        self._examined = 0
        figures = self._table.generations.figures
        self.is_generation: Mask = np.zeros(len(self._table), bool)
        self.is_generation[figures[figures[:, 1] > 0, 0]] = True
        self._has_causes = self._table.kind >= GROUP
        stored = self._table.stored
        telling = np.array([cause.kind in _NOT_IN_PHASES for cause in stored.causes], bool)
        self._has_causes[stored.rows[telling[stored.cause]]] = True

    def add(self, rows: Iterable[int]) -> None:
        for row in rows:
            if self.is_generation[row]:
                if row not in self._generations and len(self._generations) < _MOST_GENERATIONS:
                    self._add_generation(row)
                continue
            if self._examined > _MOST_EXAMINED:  # a unit's causes come from the same blockers
                continue
            if self._has_causes[row] and row not in self._causes and len(self._causes) < _MOST_UNITS:
                self._add_causes(row)
            if self._table.kind[row] == TASK and row not in self.waits and len(self.waits) < _MOST_WAITS:
                self.waits[row] = list(self._report.blame.charges(np.array([row]), np.ones(1)))
                self._examined += sum(len(charges.rows) for charges in self.waits[row])

    def _add_generation(self, row: int) -> None:
        span, course = describe_span(self._report.causes, row), course_of(self._table, row)
        assert span.tokens is not None
        waits = [stretch for stretch in course.stretches if stretch.role in WAITING]
        rows = np.concatenate([course.own[:0], *(stretch.rows for stretch in waits)])
        times = np.concatenate([[], *(np.subtract(*stretch.intervals_ns) for stretch in waits)])
        self._holders[row] = rows[np.argsort(times, kind="stable")]
        self._causes[row], self._generations[row] = span.causes, (span.tokens, course.own)

    def _add_causes(self, row: int) -> None:
        table = self._table
        complete = not table.estimated or table.kept[row] == KEPT.index("slow")
        causes = self._causes[row] = self._report.causes.shares(np.array([row]), np.ones(1), complete)
        named = [self._named(each.name) for each in causes if each.kind in HELD and each.share >= _WORTH_NAMING]
        if named:
            rows, start = np.concatenate(named), table.start_ns[row]
            rows = rows[
                (table.start_ns[rows] < start + table.total_ns[row]) & (table.process[rows] == table.process[row])
            ]
            held_ns = overlap_ns(*table.interval_ns("exec", rows), start, start + table.total_ns[row])
            rows = rows[np.argsort(-held_ns, kind="stable")[: np.count_nonzero(held_ns)]]
            self._holders[row] = rows[(rows != row) & (self._report.causes.members.unit_of(rows) != row)]

    def _named(self, name: str | None) -> Ints:
        if name not in self._tasks_named:
            has_name = np.array([name is not None and task_name(*label) == name for label in self._table.labels])
            self._tasks_named[name] = np.flatnonzero(has_name[self._table.label] & (self._table.kind == TASK))
        return self._tasks_named[name]

    def holders(self, row: int) -> Ints:
        """The iterations that held up a generation, or the tasks that a unit's causes name, longest first."""
        return self._holders.get(row, self._report.rows[:0])

    def waited_share(self, row: int) -> float:
        """The part of a row's time that is explained by a wait."""
        if row in self._causes:
            return sum(cause.share for cause in self._causes[row] if _COLOURS.get(cause.kind) == "queue")
        blocked_ns = sum(float(charges.blocked_ns.sum()) for charges in self.waits.get(row, ()))
        return blocked_ns / max(1, int(self._table.total_ns[row]))

    def _words(self, causes: tuple[Share, ...]) -> list[tuple[str, str, float]]:
        """Each cause's words, its colour and its share."""
        return [
            (
                cause_name(each) + at_place(each),
                _COLOURS.get(each.kind, "exec"),
                round(each.share, 4),
            )
            for each in causes[:_MOST_CAUSES]
            if each.share >= _WORTH_NAMING
        ]

    def data(self, kept: Mask, bar_of: Ints, most_lit: int) -> dict[str, Any]:
        """By row, for those that are kept."""
        waits = {}
        for row, charged in self.waits.items():
            if kept[row]:
                lit = {}
                for charges in charged:
                    bars = bar_of[charges.rows[np.argsort(-charges.blocked_ns, kind="stable")]]
                    lit[charges.phase] = bars[bars != ABSENT][: most_lit // 8].tolist()
                    most_lit -= len(lit[charges.phase])
                waits[row] = {
                    "causes": _blockers(self._table, charged),
                    "lit": lit,
                    "blockers": sum(len(charges.rows) for charges in charged),
                    "explained_ns": round(sum(float(charges.blocked_ns.sum()) for charges in charged)),
                }
        generations = {
            row: {
                "iterations": tokens.iterations,
                "tokens": tokens.output_tokens,
                "first_token": tokens.first_token_ns,
                "longest_gap": tokens.token_gap_max_ns,
                "gap_causes": self._words(tokens.token_gap_causes),
                "own": _runs(bar_of[own]),
            }
            for row, (tokens, own) in self._generations.items()
            if kept[row]
        }
        return {
            "waits": waits,
            "generations": generations,
            "causes": {row: self._words(causes) for row, causes in self._causes.items() if kept[row]},
            "holders": {row: _runs(bar_of[rows]) for row, rows in self._holders.items() if kept[row]},
        }
