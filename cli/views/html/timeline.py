"""The data behind the HTML timeline, in columns: tasks, a bar for each exec and its device work, and waits.

It keeps the slowest tasks, what they waited behind, and then the work around them.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gputrace.analysis.blame import Charges
from gputrace.analysis.intervals import run_starts, split_by
from gputrace.analysis.iterations import iteration_intervals, prefill_of
from gputrace.analysis.report import Report, heaviest
from gputrace.analysis.table.table import ABSENT, BATCH, GROUP, ITERATION, PHASES, RESULTS, TASK, Ints, Mask, Table
from gputrace.analysis.tail import slowest_first
from gputrace.readers.files import natural_order
from gputrace.timeline_lanes import Lanes

from .generations import GenerationStory, runs_only_in_iterations, stories
from .names import Names

_SLOWEST = 60
_SLOWEST_OF_EACH = 3
_PERIODS = 120
_MOST_GROUPS = 12
_MOST_EXPLAINED = 1000
_MOST_EXAMINED = 5_000_000  # blockers: in a long backlog each task has as many as there were tasks
_MOST_LEVELS = 32
_MOST_CAUSES = 5
_MOST_STALLS = 8  # iterations that are kept for one generation before the work around it
_LIT_PER_ROW = 4  # of the budget, over all the waits


class Choice(NamedTuple):
    """The rows that the timeline keeps."""

    slowest: list[int]  # rows, slowest first
    kept: Mask
    waits: dict[int, list[Charges]]  # for the slowest, and for the kept tasks that waited longest
    whole: list[tuple[int, int]] | None  # the periods in which all work is kept; None if it is throughout
    generations: dict[int, GenerationStory]  # among the slowest


def _slowest(report: Report, table: Table, wanted: Sequence[int]) -> list[int]:
    """The slowest tasks by priority. Each group and period has a turn, or one model or incident would hide the rest."""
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


def _choose(report: Report, table: Table, is_work: Mask, wanted: Sequence[int], budget: int) -> Choice:
    """Keep about `budget` rows, among them `wanted`. Work that the report's filters leave out is still context."""
    work = np.flatnonzero(is_work & (table.start_ns <= report.end_ns))
    work = work[table.end_ns(work) >= report.start_ns]
    slowest = _slowest(report, table, wanted)
    waits: dict[int, list[Charges]] = {}
    _explain(report, slowest, waits)
    generations = stories(report, table, slowest)
    kept = np.zeros(len(table), bool)
    kept[slowest] = True
    whole = None
    if len(work) <= budget:
        kept[work] = True
    for story in generations.values():
        kept[story.waited_for[: min(_MOST_STALLS, budget // len(slowest))]] = True
    _keep_blockers(kept, waits, budget * 2 // 3)
    if len(work) > budget:
        whole = _keep_context(table, kept, work, slowest, budget - int(kept.sum()))
    others = report.rows[kept[report.rows]]
    waited = table.spent_ns("queue", others) + table.spent_ns("gpu_wait", others)
    _explain(report, others[np.argsort(-waited, kind="stable")[: np.count_nonzero(waited)]].tolist(), waits)
    return Choice(slowest_first(table, np.array(slowest), len(slowest)).tolist(), kept, waits, whole, generations)


def _first_of_each_exec(rows: Ints, exec_of: Ints, preference: Ints) -> Ints:
    """One row for each exec, in the order of the execs' numbers; a lower `preference` wins."""
    rows = rows[np.lexsort((preference, exec_of[rows]))]
    return rows[run_starts(exec_of[rows])]


def _levels(starts: Ints, ends: Ints, families: Sequence[int | None]) -> list[int]:
    """How far down its track each bar is, given bars in order."""
    lanes = Lanes()
    places = [lanes.place(*bar) for bar in zip(starts.tolist(), ends.tolist(), families, strict=True)]
    level_of = {place: level for level, place in enumerate(sorted(set(places)))}
    return [min(level_of[place], _MOST_LEVELS - 1) for place in places]


def _tracks(table: Table, execs: Ints, phase: str, names: Sequence[str], origin_ns: int) -> list[dict[str, Any]]:
    codes = (table.executor if phase == "exec" else table.stream)[execs]
    starts, ends = (time - origin_ns for time in table.interval_ns(phase, execs))
    nests = table.holds_executor[execs] & (table.thread[execs] != ABSENT)
    families = np.where(nests, table.thread[execs], ABSENT) if phase == "exec" else np.zeros(len(execs), int)
    measured = np.flatnonzero(table.phase_ns[phase][execs] >= 0)
    tracks = []
    for code, at in split_by(codes[measured]):
        bars = measured[at][np.lexsort((-ends[measured[at]], starts[measured[at]]))]
        levels = _levels(starts[bars], ends[bars], [None if f == ABSENT else f for f in families[bars].tolist()])
        name = "unnamed" if code == ABSENT else names[code]
        tracks.append({"name": name, "phase": phase, "execs": bars.tolist(), "levels": levels})
    return sorted(tracks, key=lambda track: natural_order(str(track["name"])))


def _causes(table: Table, waits: Sequence[Charges]) -> list[tuple[int, str, int, int]]:
    """What a task waited behind, longest first: a label, a phase, the time, and the number of execs."""
    causes = []
    for charges in waits:
        labels = table.label[charges.rows]
        time, execs = np.bincount(labels, charges.blocked_ns), np.bincount(labels)
        for label in np.argsort(-time)[: min(_MOST_CAUSES, np.count_nonzero(time))].tolist():
            causes.append((label, str(charges.phase), round(float(time[label])), int(execs[label])))
    return sorted(causes, key=lambda cause: -cause[2])[:_MOST_CAUSES]


def _waits(table: Table, waits: dict[int, list[Charges]], bar_of: Ints, most_lit: int) -> dict[int, dict[str, Any]]:
    found = {}
    for row, charged in waits.items():
        lit = {}
        for charges in charged:
            bars = bar_of[charges.rows[np.argsort(-charges.blocked_ns, kind="stable")]]
            lit[charges.phase] = bars[bars != ABSENT][: most_lit // 8].tolist()
            most_lit -= len(lit[charges.phase])
        found[row] = {
            "causes": _causes(table, charged),
            "lit": lit,
            "blockers": sum(len(charges.rows) for charges in charged),
            "explained_ns": round(sum(float(charges.blocked_ns.sum()) for charges in charged)),
        }
    return found


def timeline(report: Report, table: Table, names: Names, wanted: Sequence[int], budget: int) -> dict[str, Any] | None:
    """The timeline's data. The page knows a task by its row, and an exec by its position in `execs`."""
    if not len(report.rows):
        return None
    is_work = (table.kind < GROUP) & ~runs_only_in_iterations(table)
    choice = _choose(report, table, is_work, wanted, budget)
    exec_of = np.where(is_work, report.blame.on_executors.exec_of, ABSENT)
    ran = np.flatnonzero(choice.kept & (exec_of != ABSENT))
    # A batch's bar stands for its slowest member, and has the batch's own name if there is one.
    execs = _first_of_each_exec(ran, exec_of, np.where(table.kind[ran] == TASK, -table.total_ns[ran], 1))
    labelled = np.array([any(label) for label in table.labels])[table.label[ran]]
    exec_labels = table.label[_first_of_each_exec(ran, exec_of, np.where(labelled & (table.kind[ran] == BATCH), 0, 1))]
    bar_by_exec = np.full(len(table) + 1, ABSENT, np.int32)  # the extra one is for rows with no exec
    bar_by_exec[exec_of[execs]] = np.arange(len(execs))
    bar_of = bar_by_exec[exec_of]

    rows = np.union1d(execs, choice.slowest)
    shown = set(rows.tolist())
    waits = _waits(table, {r: w for r, w in choice.waits.items() if r in shown}, bar_of, budget * _LIT_PER_ROW)
    labels = {*table.label[rows].tolist(), *exec_labels.tolist(), *(c[0] for w in waits.values() for c in w["causes"])}
    drawn = {table.labels[code] for code in exec_labels.tolist()}
    tracks = _tracks(table, execs, "exec", names.executors, report.start_ns)
    # In a profiler's trace the executors are the streams.
    taken = {track["name"] for track in tracks}
    streams = [t for t in _tracks(table, execs, "gpu", names.streams, report.start_ns) if t["name"] not in taken]

    iterations = rows[table.kind[rows] == ITERATION]
    iterations = iterations[np.argsort(table.start_ns[iterations], kind="stable")]
    overlap_ns = iteration_intervals(table, iterations)[0] - table.start_ns[iterations]
    prefills = np.stack((*prefill_of(table, iterations), overlap_ns), axis=1).clip(0)
    key = [(str(label), names.colour(label)) for label in names.leading if label in drawn]

    def blocked_share(row: int) -> float:
        if row in choice.generations:
            return choice.generations[row].waited_share
        return float(waits[row]["explained_ns"] / max(1, table.total_ns[row])) if row in waits else 0.0

    return {
        "labels": {code: (str(table.labels[code]), names.colour(table.labels[code])) for code in sorted(labels)},
        "key": [*key, ("prefill", "prefill")] if prefills[:, 1].any() else key,
        "results": RESULTS,
        "tasks": {
            "row": rows.tolist(),
            "label": table.label[rows].tolist(),
            "start": (table.start_ns[rows] - report.start_ns).tolist(),
            "total": table.total_ns[rows].tolist(),
            **{phase: table.phase_ns[phase][rows].tolist() for phase in PHASES},
            "batch": table.batch_size[rows].tolist(),
            "result": table.result[rows].tolist(),
            "bar": bar_of[rows].tolist(),
            "trace": [table.trace_id(row) for row in rows.tolist()],
        },
        "execs": {"row": execs.tolist(), "label": exec_labels.tolist()},
        "tracks": tracks + streams,
        "slowest": choice.slowest,
        "opening": max(filter(blocked_share, wanted), key=blocked_share, default=None),
        "waits": waits,
        "generations": {row: story.data(bar_of) for row, story in choice.generations.items()},
        "prefills": dict(zip(iterations.tolist(), prefills.tolist(), strict=True)),
        "whole": choice.whole and [(a - report.start_ns, b - report.start_ns) for a, b in choice.whole],
        "execs_in_all": int(np.count_nonzero(np.bincount(exec_of + 1)[1:])),
        "sampled": report.estimated,
    }
