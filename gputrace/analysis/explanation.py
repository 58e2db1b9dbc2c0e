"""Decide what the report says in words: which rows are slow, why, and whether the evidence supports advice."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gputrace.analysis import cause_words
from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.findings import Finding
from gputrace.analysis.generation_sentences import Complaint, generation_complaints
from gputrace.analysis.groups import Group
from gputrace.analysis.sentences import FEWEST_FOR_A_TAIL, has_a_tail, tail_sentence
from gputrace.analysis.step_sentences import explain_loops
from gputrace.analysis.table.table import ABSENT, Table
from gputrace.analysis.units import UnitRow
from gputrace.analysis.wording import counted, duration, percent
from gputrace.schema.causes import START_UP, task_name

CALM = "Nothing stands out: no tail is far above its median, and no wait takes most of the time."
_FEWEST = 10  # before a row has a say in whether the run is healthy
_FEWEST_HELD_UP = 2
_MOST_UNITS, _MOST_GROUPS = 3, 5
_NOTICEABLE_NS = {"request": 20_000_000, "group": 5_000_000, "task": 1_000_000}
_WORTH_ADVICE_NS = 20_000_000
_UNSEEN_NS = 100_000_000
_SLOW = 3  # times the median
_GLARING, _GLARING_NS = 10, 250_000_000  # at which a few outliers make a tail slow
_HOST_WAITS = ("gc", "compile", "event_loop", "gil", "lock")  # for which a worker looks busy, or a stream idle
_ABOUT_WORKERS = ("saturated_executor", "idle_stream", "head_of_line")  # findings, which those waits would mislead
_WAITS = (*_HOST_WAITS, "prefill", "queue", "batching")


class Sentence(NamedTuple):
    text: str
    task: int | None = None  # the row of the slowest task or unit that it is about


@dataclass(frozen=True, slots=True)
class Explanation:
    sentences: tuple[Sentence, ...]  # the most telling last, where a terminal leaves it in view
    advice: str | None  # on the last sentence
    findings: tuple[Finding, ...]

    def without_calm(self) -> Self:
        return replace(self, sentences=tuple(each for each in self.sentences if each.text != CALM))


class _Trouble(NamedTuple):
    """What is wrong with a row: its tail is far above its median, or else one wait takes most of all its time."""

    row: UnitRow | Group
    in_tail: bool
    causes: tuple[Share, ...]
    lost_ns: float  # by one of those that it delays

    @property
    def knock_on(self) -> Share | None:
        """The wait of the row's other units behind its slowest ones' own work, if it adds up to more than that work."""
        own = self.causes[0]
        if isinstance(self.row, Group) or own.kind not in ("work", "code"):
            return None
        largest = next((cause for cause in self.row.causes if cause.name == own.name), own)
        return largest if largest.kind in _WAITS else None

    def is_long_output(self, generations: Container[str | None]) -> bool:
        """Whether the slowest are only those that generate most, and hold up no others."""
        cause = self.causes[0]
        return self.in_tail and cause.kind == "work" and cause.name in generations and self.knock_on is None

    def waits_for(self, generations: Container[str | None]) -> bool:
        """Whether it is mostly a wait for a generation. Those are few and long, so a handful of units shows that."""
        cause = self.causes[0]
        return cause.kind in _WAITS and cause.name in generations and cause.share >= 0.5

    @property
    def advice(self) -> str | None:
        cause, in_tail = self.causes[0], self.row.tail.causes[0]
        proven = cause.subject == in_tail.subject and in_tail.share >= 0.5 and self.lost_ns >= _WORTH_ADVICE_NS
        proven &= self.row.tail.complete or len(self.row.rows) >= FEWEST_FOR_A_TAIL
        # A task's own work is all that its row shows, which is no evidence of what to change.
        proven &= isinstance(self.row, UnitRow) or cause.kind in _WAITS
        return cause_words.advice(self.knock_on or cause) if proven else None

    @property
    def importance(self) -> tuple[bool, bool, float]:
        return self.advice is not None, self.causes[0].kind in _WAITS, self.lost_ns * self.row.count


def _trouble(table: Table, row: UnitRow | Group) -> _Trouble | None:
    if row.total is None:
        return None
    least_ns, usual_ns = _NOTICEABLE_NS[row.kind if isinstance(row, UnitRow) else "task"], row.total.p50
    slowest = table.total_ns[row.tail.rows]
    mean_ns, middle_ns = float(slowest.mean()), int(slowest[len(slowest) // 2])
    # The middle of the tail decides, so that one cold start does not make a service slow.
    if middle_ns >= max(_SLOW * usual_ns, usual_ns + least_ns) or mean_ns >= max(_GLARING * usual_ns, _GLARING_NS):
        return _Trouble(row, True, row.tail.causes, mean_ns - usual_ns)
    if isinstance(row, UnitRow):
        causes, waited = row.causes, sum(cause.share for cause in row.causes if cause.kind in _WAITS)
        if len(row.tail.early):  # one long wait for the server to start says nothing of the rest
            waited -= sum(cause.share for cause in causes if cause.name == START_UP.name)
        if row.kind == "request" and causes[0].kind == "unknown" and causes[0].share * usual_ns >= _UNSEEN_NS:
            waited += causes[0].share  # which may all be a wait, so the run cannot be called healthy
    else:
        causes, waited = row.tail.causes, (row.share("queue") or 0) + (row.share("gpu_wait") or 0)
    if waited >= 0.5 and waited * row.total.mean >= least_ns:
        return _Trouble(row, False, causes, waited * row.total.mean)
    return None


def _unit_sentence(trouble: _Trouble) -> Sentence:
    unit, cause = trouble.row, trouble.causes[0]
    whose = f"the slowest 1% of {unit.name}" if trouble.in_tail else unit.name
    if cause.share < 0.5:
        parts = "; ".join(cause_words.cause_cell(each) + cause_words.at_place(each) for each in trouble.causes[:3])
        return Sentence(f"No one cause has half of the time of {whose}: {parts}.")
    if cause.kind == "unknown":
        seen = f" It was seen waiting at {cause.where}." if cause.where else ""
        return Sentence(f"The recording cannot tell where {percent(cause.share)} of the time of {whose} went.{seen}")
    text = f"{unit.name} is slow because {cause_words.because(cause)}."
    if wait := trouble.knock_on:
        text += f" The others wait for that, so {percent(wait.share)} of all its time is this: "
        text += f"{cause_words.cause_name(wait)}."
    elif not trouble.in_tail:
        text += f" That is {percent(cause.share)} of all its time, or {duration(cause.share * _mean_ns(unit))} each."
    return Sentence(text)


def _start_up_sentences(table: Table, units: Sequence[UnitRow]) -> list[Sentence]:
    waits_ns = [int(total_ns) for unit in units for total_ns in table.total_ns[unit.tail.early]]
    if not waits_ns:
        return []
    text = f"The tails leave out {counted(len(waits_ns), 'request')} that came while the server was starting (inferred)"
    return [Sentence(f"{text}, and took {'up to ' * (len(waits_ns) > 1)}{duration(max(waits_ns))}.")]


def _held_up(causes: Causes, unit: UnitRow) -> Complaint | None:
    """The slowest only generate most, but the other slow ones spend most of their time waiting for a generation."""
    table, usual_ns = causes.table, unit.total.p50 if unit.total else 0
    slow = unit.rows[table.total_ns[unit.rows] >= max(_SLOW * usual_ns, usual_ns + _WORTH_ADVICE_NS)]
    others = np.setdiff1d(slow, unit.tail.rows)
    if table.estimated or len(others) < _FEWEST_HELD_UP:
        return None
    cause = causes.shares(others, table.weight[others], True)[0]
    if cause.kind not in _WAITS or cause.share < 0.5:
        return None
    totals = table.total_ns[others]
    text = (
        f"The slowest of {unit.name} generate most. Another {len(others):,} took up to {duration(int(totals.max()))}, "
        f"against {duration(usual_ns)} as a rule, and their time was {cause_words.cause_cell(cause)}"
        f"{cause_words.at_place(cause)}."
    )
    return Complaint(text, cause_words.advice(cause), None, cause.share * float(totals.sum()))


def _mean_ns(row: UnitRow | Group) -> float:
    return row.total.mean if row.total else 0


def _units_around(causes: Causes, units: Sequence[UnitRow], groups: Sequence[Group]) -> list[UnitRow | None]:
    """For each group, the reported unit that most of its tail ran in, if most of it ran in one."""
    number_of = np.full(len(causes.table) + 1, ABSENT, np.int32)  # the extra one is for tasks in no unit
    for number, unit in enumerate(units):
        number_of[unit.rows] = number
    counts = (np.bincount(number_of[causes.members.unit_of(group.tail.rows)] + 1) for group in groups)
    return [units[int(each[1:].argmax())] if each[1:].sum() >= each[0] else None for each in counts]


def _adds_to(group: Group, unit: UnitRow | None, unit_is_slow: bool) -> bool:
    """Whether a sentence on tasks would neither repeat nor contradict what their unit shows."""
    if unit is None:
        return True
    ours, theirs = group.tail.causes[0], unit.tail.causes[0]
    if has_a_tail(unit):  # a group's tasks add which phase and which worker it was
        return unit_is_slow and (theirs.kind == "unknown" or (unit.kind == "group" and ours.subject == theirs.subject))
    return theirs.kind not in (*_HOST_WAITS, "batching") or theirs.kind == ours.kind


def _says_little(trouble: _Trouble, findings: Sequence[Finding]) -> bool:
    """Whether it is only that a few execs were slow: by little, or as a finding already explains."""
    if not isinstance(group := trouble.row, Group) or (group.tail.phase, trouble.causes[0].kind) != ("exec", "work"):
        return False
    is_explained = any(each.kind in ("head_of_line", "large_size") and group.name in each.text for each in findings)
    return is_explained or trouble.lost_ns < _WORTH_ADVICE_NS


def explain(
    causes: Causes, units: Sequence[UnitRow], groups: Sequence[Group], findings: Sequence[Finding]
) -> Explanation:
    """Explain the slow units, and the slow tasks that no unit speaks for."""
    table = causes.table
    around = _units_around(causes, units, groups) if units else [None] * len(groups)
    loops = [unit for unit in units if unit.kind == "step"]
    generations = {task_name(*group.label) for group in groups if group.generation}
    of_units = [
        each for unit in units if unit.count >= _FEWEST and unit.kind != "step" and (each := _trouble(table, unit))
    ]
    long = [each.row for each in of_units if each.is_long_output(generations) and isinstance(each.row, UnitRow)]
    of_units = [each for each in of_units if not each.is_long_output(generations)]
    complaints = sorted(
        [each for group in groups if group.generation for each in generation_complaints(causes, group)]
        + [held_up for unit in long if (held_up := _held_up(causes, unit))],
        key=lambda each: (each.advice is not None, each.lost_ns),
    )[-_MOST_GROUPS:]
    slow_units = {id(each.row) for each in of_units}
    most = max([unit.count for unit in units] + [group.count for group in groups], default=0)
    of_tasks, healthy = [], not of_units and not complaints and most >= _FEWEST
    for group, unit in zip(groups, around, strict=True):
        is_in_loop = unit is not None and unit.kind == "step"
        if group.count >= _FEWEST and not is_in_loop and (trouble := _trouble(table, group)):
            is_said = group.generation and (complaints or not table.holds_executor[group.rows].all())
            if (is_said and not trouble.in_tail) or trouble.is_long_output(generations):
                continue
            spoken_for = unit is not None and (has_a_tail(unit) or (unit.kind == "request" and unit.count >= _FEWEST))
            healthy &= spoken_for
            if has_a_tail(group) and _adds_to(group, unit, id(unit) in slow_units):
                of_tasks.append(trouble)
    texts, advice = explain_loops(loops) if loops else ([], None)
    of_loops = [Sentence(text) for text in texts]
    if loops and (advice or not (of_units or of_tasks or complaints)):
        return Explanation(tuple(of_loops), advice, tuple(findings))
    if healthy:
        return Explanation((*_start_up_sentences(table, units), Sentence(CALM)), None, ())

    if any(each.causes[0].kind in _HOST_WAITS and each.causes[0].share >= 0.5 for each in (*of_units, *of_tasks)):
        findings = [finding for finding in findings if finding.kind not in _ABOUT_WORKERS]
    if len(of_tasks) + len(of_units) + len(findings) > 1:
        of_tasks = [each for each in of_tasks if not _says_little(each, findings)]
    of_tasks = sorted(of_tasks, key=lambda each: each.importance)[-_MOST_GROUPS:]
    of_units = [each for each in of_units if has_a_tail(each.row) or each.waits_for(generations)]
    of_units.sort(key=lambda each: each.importance)
    said = [*of_tasks, *of_units[-_MOST_UNITS:]]
    sentences = [*of_loops, *_start_up_sentences(table, units)] + [
        Sentence(tail_sentence(table, each.row), int(each.row.tail.rows[0]))
        if isinstance(each.row, Group)
        else _unit_sentence(each)._replace(task=int(each.row.tail.rows[0]))
        for each in said
    ]
    advice = said[-1].advice if said else None
    of_generations = [Sentence(each.text, each.row) for each in complaints]
    if complaints and (complaints[-1].advice or not advice):
        return Explanation((*sentences, *of_generations), complaints[-1].advice, tuple(findings))
    return Explanation((*of_generations, *sentences), advice, tuple(findings))
