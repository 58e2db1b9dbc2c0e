"""Divide the time of units or tasks among causes: those that their spans carry, or else those that their tasks show."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.holds import EXECUTORS, STREAMS, HoldSource
from gputrace.analysis.intervals import ranges, split_by, uppermost
from gputrace.analysis.membership import Membership
from gputrace.analysis.nesting import main_parts
from gputrace.analysis.table.short_names import similar_names
from gputrace.analysis.table.table import ABSENT, TASK, Floats, Ints, Mask
from gputrace.schema.causes import UNKNOWN, Cause, prefill_parts, task_name

_CHUNK_ROWS = 32_768  # which bounds the memory
_ROUNDING = 1e-9
HELD = ("lock", "event_loop", "gil")  # causes that name the task that held something

# The layers of a unit's time. Where its tasks overlap, the highest counts.
_WORK, _STREAM_WAIT, _QUEUE_WAIT, _STORED = range(4)

_Times: TypeAlias = defaultdict[Cause, float]


class Share(NamedTuple):
    """A cause, and its part of some time."""

    kind: str
    name: str | None
    where: str | None
    share: float
    inferred: bool

    @property
    def subject(self) -> tuple[str, str | None]:
        return _subject(self.kind, self.name)


def _subject(kind: str, name: str | None) -> tuple[str, str | None]:
    """What makes two causes one. A compilation is named `function: reason`, and the reason holds each new shape."""
    if kind == "prefill":  # each prompt has its own size
        return kind, prefill_parts(name)[0]
    return kind, name.partition(": ")[0] if name and kind == "compile" else name


class _Pieces(NamedTuple):
    """Intervals of tasks, each with the position of the unit that it belongs to."""

    owner: Ints
    task: Ints
    layer: Ints
    start: Ints
    end: Ints

    def take(self, at: Ints | Mask) -> "_Pieces":
        return _Pieces(*(column[at] for column in self))

    def in_view(self, lanes: Ints | None = None) -> "_Pieces":
        """What is left when each piece covers the earlier ones of its unit, or of its lane."""
        at, _, start, end = uppermost(self.owner if lanes is None else lanes, self.start, self.end)
        return self.take(at)._replace(start=start, end=end)


def _joined(*parts: _Pieces) -> _Pieces:
    return _Pieces(*map(np.concatenate, zip(*parts, strict=True)))


def shares_of(times: Mapping[Cause, float], total_ns: float, by_line: bool = False) -> tuple[Share, ...]:
    """Merge causes by kind and name, or the program's code by line, and call the rest of `total_ns` unknown."""
    alike: dict[tuple[str, str | None], list[Cause]] = defaultdict(list)
    unseen = {cause: time for cause, time in times.items() if cause.kind == UNKNOWN.kind}
    times = {cause: time for cause, time in times.items() if cause not in unseen}
    waiting_at = max(unseen, key=unseen.__getitem__, default=UNKNOWN).where
    times[UNKNOWN._replace(where=waiting_at)] = total_ns - sum(times.values())
    times = {cause: time for cause, time in times.items() if time > total_ns * _ROUNDING}
    for cause in sorted(times, key=lambda cause: (-times[cause], cause.where or "")):
        alike[_subject(cause.kind, cause.where if by_line and cause.kind == "code" else cause.name)].append(cause)
    whole, shares, merged = sum(times.values()), [], list(alike.values())
    for causes in alike.values():  # one size of prompt that has most of the time must not take that of the others
        is_sized = causes[0].kind == "prefill" and prefill_parts(causes[0].name)[1]
        if is_sized and causes[1:] and 2 * times[causes[0]] >= sum(map(times.__getitem__, causes)):
            merged.append([causes.pop(0)])
    for causes in merged:
        time, guessed = sum(times[each] for each in causes), sum(times[each] for each in causes if each.inferred)
        where = next((each.where for each in causes if each.where), None)
        kind, name, _, _ = causes[0]
        if kind == "prefill" and len(causes) > 1:
            name = prefill_parts(name)[0]
        shares.append(Share(kind, name, where, round(time / whole, 12), guessed >= time / 2))
    shares.sort(key=lambda each: (-each.share, each.kind, each.name or ""))
    return tuple(shares) or (Share(UNKNOWN.kind, None, None, 1.0, False),)


def _named_as_tasks(causes: Iterable[Cause], task_names: Iterable[str | None]) -> list[Cause]:
    """Call a holder `Embed/forward`, and not `Embed.forward` as when the watchdog saw it just as its task began."""
    tasks: dict[str | None, str] = {name.replace("/", "."): name for name in task_names if name}
    return [cause._replace(name=tasks.get(cause.name, cause.name)) if cause.kind in HELD else cause for cause in causes]


class Causes:
    """Answers what the time of any units or tasks of a table went to."""

    def __init__(self, blame: Blame) -> None:
        self.blame, self.table = blame, blame.table
        self.members = Membership(self.table)
        self._names = [task_name(*label) for label in self.table.labels]
        self._similar = similar_names([*self._names, *(cause.name for cause in self.table.stored.causes)])
        self._stored = _named_as_tasks(self.table.stored.causes, self._names)
        self._is_unknown = np.array([cause.kind == UNKNOWN.kind for cause in self.table.stored.causes], bool)
        self._has_stored = np.zeros(len(self.table), bool)
        self._has_stored[self.table.stored.rows] = True

    @cached_property
    def _main(self) -> Ints:
        return main_parts(self.table)

    def shares(self, rows: Ints, weights: Floats, complete: bool, by_line: bool = False) -> tuple[Share, ...]:
        """The causes of these rows' time, largest first. `complete` says that sampling kept what they waited behind."""
        times: _Times = defaultdict(float)
        for at in range(0, len(rows), _CHUNK_ROWS):
            self._add(times, rows[at : at + _CHUNK_ROWS], weights[at : at + _CHUNK_ROWS], complete)
        return self.told_apart(shares_of(times, float((self.table.total_ns[rows] * weights).sum()), by_line))

    def told_apart(self, shares: tuple[Share, ...]) -> tuple[Share, ...]:
        """These shares, with names that are shortened unlike any other cause's."""
        return tuple(each._replace(name=self._similar.get(each.name, each.name)) for each in shares)

    def _add(self, times: _Times, rows: Ints, weights: Floats, complete: bool) -> None:
        table = self.table
        unknown_ns = table.total_ns[rows] - self._add_stored(times, rows, weights)
        owner, tasks = self.members.tasks_of(rows)
        # A span's own causes already cover the tasks of its process.
        unseen = ~self._has_stored[rows[owner]] | (table.process[tasks] != table.process[rows[owner]])
        if not unseen.any():
            return
        work, waits = self._pieces(rows, owner[unseen], tasks[unseen])
        work = work.take(np.lexsort((table.span_ids[work.task], -work.end, work.start))).in_view()  # the innermost
        pieces = _joined(work, waits).in_view()
        covered = np.bincount(pieces.owner, pieces.end - pieces.start, len(rows))
        weights = weights * np.clip(unknown_ns / np.maximum(covered, 1), 0, 1)

        stored = pieces.take(pieces.layer == _STORED)
        part = (stored.end - stored.start) / np.maximum(table.total_ns[stored.task], 1)
        self._add_stored(times, stored.task, weights[stored.owner] * part)
        own = pieces.take(pieces.layer == _WORK)
        self._add_labels(times, "work", self._work_labels(rows, own), (own.end - own.start) * weights[own.owner])
        for layer, source in ((_QUEUE_WAIT, EXECUTORS), (_STREAM_WAIT, STREAMS)):
            if len((waits := pieces.take(pieces.layer == layer)).task):
                self._add_waits(times, source, rows, weights, waits, work, complete and not table.dropped)

    def _add_stored(self, times: _Times, rows: Ints, weights: Floats) -> Floats:
        """Add the causes that these rows carry, and return how much of each row they explain."""
        stored, total = self.table.stored, self.table.total_ns[rows]
        if not self._has_stored[rows].any():
            return np.zeros(len(rows))
        first, stop = (np.searchsorted(stored.rows, rows.astype(np.int32) + step) for step in (0, 1))
        entries, owner = ranges(first, stop), np.repeat(np.arange(len(rows)), stop - first)
        scale = np.minimum(1, total / np.maximum(np.bincount(owner, stored.time_ns[entries], len(rows)), 1))
        codes, time_ns = stored.cause[entries], stored.time_ns[entries] * scale[owner]
        sums = np.bincount(codes, time_ns * weights[owner])
        for code in np.flatnonzero(sums).tolist():
            times[self._stored[code]] += float(sums[code])
        return np.bincount(owner, time_ns * ~self._is_unknown[codes], len(rows)).astype(float)

    def _add_labels(self, times: _Times, kind: str, labels: Ints, time_ns: Floats, inferred: bool = False) -> None:
        sums = np.bincount(labels, time_ns)
        for label in np.flatnonzero(sums).tolist():
            times[Cause(kind, self._names[label], None, inferred)] += float(sums[label])

    def _pieces(self, rows: Ints, owner: Ints, tasks: Ints) -> tuple[_Pieces, _Pieces]:
        """The work of these tasks, and all that may cover it with the lowest layer first, cut to their units."""
        table = self.table
        since, until = table.start_ns[rows[owner]], table.end_ns(rows[owner])

        def cut(layer: int, start: Ints, end: Ints) -> _Pieces:
            pieces = _Pieces(owner, tasks, np.full(len(tasks), layer), start.clip(since, until), end.clip(since, until))
            return pieces.take(pieces.end > pieces.start)

        work, above = [], []
        for layer, source, phase in ((_STREAM_WAIT, STREAMS, "gpu"), (_QUEUE_WAIT, EXECUTORS, "exec")):
            work.append(cut(_WORK, *table.interval_ns(phase, tasks)))
            waits = cut(layer, *table.interval_ns(source.phase, tasks))
            waits = waits.take(np.lexsort((table.span_ids[waits.task], waits.end)))
            if len(waits.task) and len(tasks) > np.count_nonzero(np.bincount(owner)):
                # A wait behind another of the unit's own tasks is that task's work.
                both = _joined(waits, work[-1].take(table.holds_executor[work[-1].task] | (source is STREAMS)))
                both = both.in_view(both.owner << 32 | (source.place_of(table, both.task) + 1))
                waits = both.take(both.layer == layer)
            above.append(waits)
        stored = cut(_STORED, table.start_ns[tasks], table.end_ns(tasks))
        stored = stored.take(self._has_stored[stored.task])
        return _joined(*work), _joined(*above, stored.take(np.argsort(stored.start, kind="stable")))

    def _work_labels(self, rows: Ints, work: _Pieces) -> Ints:
        """What to call each piece of work. The tasks nested in a batch are not the unit's, so they name its exec."""
        tasks = work.task
        if len(tasks) and self.table.kind[rows[0]] != TASK:
            main = self._main[tasks]
            tasks = np.where(self.members.unit_of(main) == self.members.unit_of(tasks), tasks, main)
        return self.table.label[tasks]

    def _add_waits(
        self, times: _Times, source: HoldSource, rows: Ints, weights: Floats, waits: _Pieces, work: _Pieces, whole: bool
    ) -> None:
        """Blame the waits. What no task is blamed for is `batching`, or the work that went on meanwhile, or unknown."""
        table = self.table
        both = _joined(work, waits)
        at, under, start, end = uppermost(both.owner, both.start, both.end, len(work.task))
        waits = both.take(at)._replace(start=start, end=end)
        labels = np.concatenate([self._work_labels(rows, work), [ABSENT]])[under]
        # Where the recording has gaps, the worker may not have been idle.
        batched = (table.batch_size[waits.task] > 0) & (whole and source is EXECUTORS)
        labels[batched] = table.label[waits.task[batched]]
        for code, at in split_by(labels * 4 + batched * 2 + table.queue_inferred[waits.task]):
            own, inferred = waits.take(at), bool(code & 1) and source is EXECUTORS
            rest = float(((own.end - own.start) * weights[own.owner]).sum())
            for charges in self.blame.charges_during(source, own.task, own.start, own.end, weights[own.owner]):
                blockers = self._main[charges.rows] if source is EXECUTORS else charges.rows
                self._add_labels(times, "queue", table.label[blockers], charges.blocked_ns, inferred)
                rest -= float(charges.blocked_ns.sum())
            if code >= 0 and rest > 0:
                times[Cause("batching" if code & 2 else "work", self._names[code >> 2], None, bool(code & 2))] += rest
