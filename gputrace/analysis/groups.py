"""The figures of each model and action."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.causes import Causes
from gputrace.analysis.generations import GenerationFigures, summarise_generations
from gputrace.analysis.intervals import split_by
from gputrace.analysis.refusals import admitted
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.table.selection import split_groups
from gputrace.analysis.table.table import ABSENT, PHASES, RESULTS, Ints, Label, Sparse, Table, shorten
from gputrace.analysis.tail import Tail, explain_tail
from gputrace.schema.record import AttributeValue


@dataclass(frozen=True, slots=True)
class Group:
    label: Label
    by_value: AttributeValue | None
    name: str  # for sentences
    count: int
    results: Mapping[str, int]  # by the names in RESULTS
    batches: int
    total: Figures | None  # None if every task was refused, or has weight 0
    phases: Mapping[str, Figures | None]  # by the names in PHASES
    tail: Tail
    marks: Mapping[str, Figures]
    timings: Mapping[str, Figures]
    generation: GenerationFigures | None
    rows: Ints = field(repr=False, compare=False)

    def share(self, phase: str) -> float | None:
        """A phase's part of all the group's time."""
        spent = self.phases[phase]
        return spent.sum / self.total.sum if spent and self.total and self.total.sum else None


def _text(value: AttributeValue) -> str:
    return value if isinstance(value, str) else str(value)  # `str` would turn a `SimilarName` into plain text


def group_name(label: Label, by: str | None, value: AttributeValue | None) -> str:
    if by is None:
        return str(label)
    return f"{label} (no {by})" if value is None else f"{label} ({by}={shorten(_text(value))})"


def _count_batches(blame: Blame, rows: Ints) -> int:
    """The number of execs that ran these tasks. A task that ran alone is a batch of one."""
    table = blame.table
    rows = rows[table.phase_ns["exec"][rows] >= 0]
    if table.estimated:
        return round(float((table.weight[rows] / np.maximum(table.batch_size[rows], 1)).sum()))
    return int(np.count_nonzero(np.bincount(blame.on_executors.exec_of[rows] + 1)[1:]))


def _figures_by_group(table: Table, columns: Mapping[str, Sparse], group_of: Ints) -> dict[int, dict[str, Figures]]:
    """For each group, the figures of each column that it has. `group_of` is negative for rows not reported."""
    found: dict[int, dict[str, Figures]] = {}
    for name, (rows, values) in sorted(columns.items()):
        for group, at in split_by(group_of[rows]):
            if group >= 0 and (result := figures(values[at].astype(np.int64), table.weight[rows[at]])):
                found.setdefault(group, {})[name] = result
    return found


def summarise_groups(causes: Causes, rows: Ints) -> tuple[Group, ...]:
    """The figures and the tail of each group, in the order of their names."""
    blame, table = causes.blame, causes.table
    parts = sorted(split_groups(table, rows), key=lambda part: (part[0].order, value_order(part[1])))
    group_of = np.full(len(table), ABSENT, np.int32)
    for number, (_, _, own) in enumerate(parts):
        group_of[own] = number
    marks, timings = _figures_by_group(table, table.marks, group_of), _figures_by_group(table, table.timings, group_of)
    groups = []
    for number, (label, value, own) in enumerate(parts):
        timed = admitted(table, own)
        if tail := (explain_tail(causes, timed) if 0 < len(timed) < len(own) else None) or explain_tail(causes, own):
            weights, timed_weights = table.weight[own], table.weight[timed]
            results = np.bincount(table.result[own], weights, len(RESULTS)).tolist()
            group = Group(
                label=label,
                by_value=value,
                name=group_name(label, table.by, value),
                count=round(float(weights.sum())),
                results={result: round(count) for result, count in zip(RESULTS, results, strict=True)},
                batches=_count_batches(blame, own),
                total=figures(table.total_ns[timed], timed_weights),
                phases={phase: figures(table.phase_ns[phase][timed], timed_weights) for phase in PHASES},
                tail=tail,
                marks=dict(sorted(marks.get(number, {}).items(), key=lambda item: item[1].p50)),
                timings=timings.get(number, {}),
                generation=summarise_generations(table, own),
                rows=own,
            )
            groups.append(group)
    return tuple(groups)


def value_order(value: AttributeValue | None) -> tuple[int, float, str]:
    if isinstance(value, int | float):
        return 0, value, str(value)
    return 2 if value is None else 1, 0, str(value)
