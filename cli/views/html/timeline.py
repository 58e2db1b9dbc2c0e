"""The data behind the HTML timeline, in columns: spans, a bar for each exec and its device work, and their causes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gputrace.analysis.intervals import run_starts
from gputrace.analysis.iterations import iteration_intervals, prefill_of
from gputrace.analysis.report import Report
from gputrace.analysis.requests import is_found_by_span
from gputrace.analysis.table.table import ABSENT, BATCH, GROUP, ITERATION, KINDS, PHASES, RESULTS, TASK, Ints, Mask

from ..failures import error_name
from .names import Names
from .subjects import Subjects
from .timeline_causes import Explanations
from .timeline_rows import Chooser
from .timeline_tracks import tracks

_LIT_PER_ROW = 4  # of the budget, over all the waits


def _first_of_each_exec(rows: Ints, exec_of: Ints, preference: Ints) -> Ints:
    """One row for each exec, in the order of the execs' numbers; a lower `preference` wins."""
    rows = rows[np.lexsort((preference, exec_of[rows]))]
    return rows[run_starts(exec_of[rows])]


def _column(values: Ints | Mask) -> int | list[int]:
    """A column, or its value if it has only one, as most have."""
    values = values.astype(np.int64)
    return int(values[0]) if (values == values[0]).all() else values.tolist()


class PageTimeline:
    """The page knows a span by its row, and an exec by its position in `execs`. It opens on one of `wanted`."""

    def __init__(self, report: Report, names: Names, subjects: Subjects, wanted: Sequence[int]) -> None:
        self._report, self._names, self._subjects = report, names, subjects
        self._table = table = report.blame.table
        self._explanations = Explanations(report)
        self._chooser = Chooser(report, subjects, self._explanations, wanted)
        waiting = list(filter(self._explanations.waited_share, wanted))
        units = [row for row in wanted if table.kind[row] >= GROUP and self._chooser.leads[row]]
        self._opening = units[0] if units else max(waiting, key=self._explanations.waited_share, default=None)
        # The exec of an engine's generation is no work of its own, but the period of the iterations that it shared.
        in_engine = self._explanations.is_generation & ~table.holds_executor & (table.phase_ns["gpu"] < 0)
        self._is_whole = in_engine | (table.kind >= GROUP)
        self._exec_of = np.where(self._is_whole, ABSENT, report.blame.on_executors.exec_of)

    def _spans(self, rows: Ints, bar_of: Ints) -> dict[str, Any]:
        table = self._table
        traces, trace_of = np.unique(table.trace_ids[rows], axis=0, return_inverse=True)
        columns = {name: getattr(table, name)[rows] for name in ("kind", "label", "result", "rank", "step_number")}
        columns |= {phase: table.phase_ns[phase][rows] for phase in PHASES}
        columns |= {
            "start": table.start_ns[rows] - self._report.start_ns,
            "total": table.total_ns[rows],
            "batch": table.batch_size[rows],
            "bar": bar_of[rows],
            "unit": self._report.causes.members.unit_of(rows),
            "subject": self._subjects.number_of[rows],
            "leads": self._chooser.leads[rows],
            "by_span": np.array([is_found_by_span(table, row) for row in rows.tolist()]),
            "trace": trace_of.ravel(),
        }
        return {
            "rows": rows.tolist(),
            "columns": {name: _column(values) for name, values in columns.items()},
            "trace_ids": traces.astype(">u8").tobytes().hex(),  # these two have a fixed width
            "span_ids": table.span_ids[rows].astype(">u8").tobytes().hex(),
        }

    def _prefills(self, rows: Ints) -> dict[int, list[int]]:
        """Of each iteration: its prefilling tasks, their time, and its overlap with the one before."""
        table = self._table
        iterations = rows[table.kind[rows] == ITERATION]
        iterations = iterations[np.argsort(table.start_ns[iterations], kind="stable")]
        overlap_ns = iteration_intervals(table, iterations)[0] - table.start_ns[iterations]
        prefills = np.stack((*prefill_of(table, iterations), overlap_ns), axis=1).clip(0)
        return dict(zip(iterations.tolist(), prefills.tolist(), strict=True))

    def _failures(self, kept: Mask) -> list[dict[str, Any]]:
        return [
            {"error": error_name(row), "rows": rows.tolist(), "knows_if_run": row.never_ran is not None}
            for row in self._report.failures
            if len(rows := row.rows[kept[row.rows]])
        ]

    def data(self, budget: int) -> dict[str, Any]:
        """The timeline with about `budget` rows."""
        report, table, names, exec_of = self._report, self._table, self._names, self._exec_of
        kept, whole = self._chooser.choose(budget)
        ran = np.flatnonzero(kept & (exec_of != ABSENT))
        # A batch's bar stands for its slowest member, and has the batch's own name if there is one.
        execs = _first_of_each_exec(ran, exec_of, np.where(table.kind[ran] == TASK, -table.total_ns[ran], 1))
        is_named_batch = np.array([any(label) for label in table.labels])[table.label[ran]] & (table.kind[ran] == BATCH)
        exec_labels = table.label[_first_of_each_exec(ran, exec_of, np.where(is_named_batch, 0, 1))]
        bar_by_exec = np.full(len(table) + 1, ABSENT, np.int32)  # the extra one is for rows with no exec
        bar_by_exec[exec_of[execs]] = np.arange(len(execs))
        bar_of = bar_by_exec[exec_of]

        rows = np.union1d(execs, np.flatnonzero(kept & (table.kind != BATCH)))
        explained = self._explanations.data(kept, bar_of, budget * _LIT_PER_ROW)
        blockers = {cause[0] for wait in explained["waits"].values() for cause in wait["causes"]}
        labels = {
            code: table.labels[code] for code in sorted({*table.label[rows].tolist(), *exec_labels.tolist(), *blockers})
        }
        drawn = {labels[code] for code in {*exec_labels.tolist(), *table.label[rows[self._is_whole[rows]]].tolist()}}
        key = [(str(label), names.colour(label)) for label in names.leading if label in drawn]
        prefills = self._prefills(rows)
        return {
            "labels": {code: (str(label), names.colour(label)) for code, label in labels.items()},
            "key": [*key, ("prefill", "prefill")] if any(time_ns for _, time_ns, _ in prefills.values()) else key,
            "kinds": KINDS,
            "results": RESULTS,
            "spans": self._spans(rows, bar_of),
            "execs": {"row": execs.tolist(), "label": exec_labels.tolist()},
            "tracks": tracks(table, names, rows[self._is_whole[rows]], execs),
            "slowest": self._chooser.lists,
            "failures": self._failures(kept),
            "failures_in_all": sum(len(row.rows) for row in report.failures),
            "opening": self._opening,
            **explained,
            "prefills": prefills,
            "whole": whole and [(since - report.start_ns, until - report.start_ns) for since, until in whole],
            "execs_in_all": int(np.count_nonzero(np.bincount(exec_of + 1)[1:])),
            "is_profile": report.is_profile,
            "sampled": report.estimated,
        }
