"""The running totals of a process's tasks, as plain data that can be added to those of other processes.

benchmarks/metrics.py shows why the SDK's instruments do not keep them.
"""

import _thread
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from operator import add, attrgetter
from typing import TypeAlias

from gputrace.schema import metrics
from gputrace.schema.metrics import BATCH_BOUNDS, DURATION_BOUNDS_NS, NONE, OTHER, Instrument
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES, Record

Key: TypeAlias = tuple[str, ...]  # an instrument's name, then the value of each of its labels
Series: TypeAlias = dict[Key, list[int]]  # one figure; or a histogram's count for each bucket, and then its sum
_TaskFigures: TypeAlias = tuple[list[int], list[int], list[int], list[list[int]]]  # count, busy, batch, durations

MOST_PAIRS = 200  # of a model and an action
MOST_BLOCKERS = 2000  # combinations of such a pair with the pair that it waited behind
_PHASES = (*HOST_PHASES, *STREAM_PHASES)
_durations = attrgetter("total_ns", *(f"{phase}_ns" for phase in _PHASES))
_LONGEST_LABEL = 200
_MOST_SHORTCUTS = 10_000


def add_to(series: Series, key: Key, figures: list[int]) -> None:
    series[key] = list(map(add, series[key], figures)) if key in series else figures


class LabelLimit:
    """A cap on labels. It keeps those that came first and folds the rest into one, always in the same way."""

    def __init__(self, pairs: Iterable[Iterable[str]] = (), blockers: Iterable[Iterable[str]] = ()) -> None:
        self.pairs = set(map(tuple, pairs))
        self.blockers = set(map(tuple, blockers))

    def fold(self, key: Key) -> Key:
        if key[0] == metrics.DROPPED.name:
            return key
        if not _admit(key[1:4], self.pairs, MOST_PAIRS):
            key = (*key[:2], OTHER, OTHER, *key[4:])
        if key[0] == metrics.BLOCKED_TIME.name and not _admit(key[1:], self.blockers, MOST_BLOCKERS):
            key = (*key[:4], OTHER, OTHER)
        return key


def _admit(labels: Key, admitted: set[Key], most: int) -> bool:
    if len(admitted) < most:
        admitted.add(labels)
    return labels in admitted


def _label(text: str | None) -> str:
    return text[:_LONGEST_LABEL].encode(errors="replace").decode() if text else NONE


class Totals:
    """The counters and histograms of this process. Any thread may use them."""

    def __init__(self, service: str) -> None:
        self._service = _label(service)
        self._series: Series = {}
        self._limit = LabelLimit()
        self._lock = _thread.RLock()  # the one lock that gevent leaves alone
        # From labels as records have them to their figures, so that a task costs no more than a look-up or two.
        self._by_task: dict[tuple[str | None, ...], _TaskFigures] = {}
        self._by_labels: dict[tuple[str | None, ...], list[int]] = {}

    def observe(self, tasks: Sequence[tuple[Record, int]]) -> None:
        """Count finished tasks, each with the nanoseconds that it kept an executor busy."""
        with self._lock:
            for task, busy_ns in tasks:
                model, action = task.model, task.action
                labels = (model, action, task.result)
                count, busy, batch_sizes, histograms = self._by_task.get(labels) or self._first_of(*labels)
                count[0] += 1
                busy[0] += busy_ns
                for histogram, duration in zip(histograms, _durations(task)):  # noqa: B905 (a keyword slows zip)
                    if duration is not None:
                        histogram[bisect_left(DURATION_BOUNDS_NS, duration)] += 1
                        histogram[-1] += duration
                if task.batch_size is not None:
                    batch_sizes[bisect_left(BATCH_BOUNDS, task.batch_size)] += 1
                    batch_sizes[-1] += task.batch_size
                if task.gpu_share_ns is not None:
                    self._figures(metrics.DEVICE_TIME, model, action, task.device)[0] += task.gpu_share_ns
                if task.blocker_ns is not None:
                    blame = self._figures(metrics.BLOCKED_TIME, model, action, task.blocker_model, task.blocker_action)
                    blame[0] += task.blocker_ns

    def observe_units(self, units: Sequence[tuple[Record, Mapping[str, int]]]) -> None:
        """Count finished requests and groups, each with its nanoseconds by kind of cause."""
        with self._lock:
            for unit, times_ns in units:
                for kind, time_ns in times_ns.items():
                    self._figures(metrics.CAUSE_TIME, unit.model, unit.action, kind)[0] += time_ns
                if unit.kind == "request":
                    self._figures(metrics.REQUESTS, unit.model, unit.action, "failed")  # so that its rise shows
                    self._figures(metrics.REQUESTS, unit.model, unit.action, unit.result)[0] += 1
                    histogram = self._figures(metrics.REQUEST_DURATION, unit.model, unit.action)
                    histogram[bisect_left(DURATION_BOUNDS_NS, unit.total_ns)] += 1
                    histogram[-1] += unit.total_ns

    def count(self, model: str | None, action: str | None, result: str, tasks: int) -> None:
        """Count tasks whose timings were lost."""
        with self._lock:
            self._figures(metrics.TASKS, model, action, result)[0] += tasks

    def snapshot(self, depths: Mapping[tuple[str | None, str | None], int], dropped: Mapping[str, int]) -> Series:
        """Return a copy of the totals, without the empty histograms: nothing of their kind was measured."""
        with self._lock:
            series = {key: figures.copy() for key, figures in self._series.items() if len(figures) == 1 or any(figures)}
            for (model, action), depth in depths.items():
                key = self._key(metrics.QUEUE_DEPTH, model, action)
                self._series.setdefault(key, [0])  # so that it reads 0 once the queue is empty
                add_to(series, key, [max(depth, 0)])
            for destination, tasks in dropped.items():
                add_to(series, self._key(metrics.DROPPED, destination), [tasks])
        return series

    def _first_of(self, model: str | None, action: str | None, result: str) -> _TaskFigures:
        # Prometheus cannot see the rise of a counter that it never saw at 0.
        self._figures(metrics.TASKS, model, action, "failed")
        self._figures(metrics.QUEUE_DEPTH, model, action)
        phases = [self._figures(metrics.PHASE_DURATION, model, action, phase) for phase in _PHASES]
        found = (
            self._figures(metrics.TASKS, model, action, result),
            self._figures(metrics.EXECUTOR_BUSY, model, action),
            self._figures(metrics.BATCH_SIZE, model, action),
            [self._figures(metrics.TASK_DURATION, model, action), *phases],
        )
        if len(self._by_task) >= _MOST_SHORTCUTS:
            self._by_task.clear()
        self._by_task[model, action, result] = found
        return found

    def _figures(self, instrument: Instrument, *labels: str | None) -> list[int]:
        shortcut = (instrument.name, *labels)
        if (figures := self._by_labels.get(shortcut)) is None:
            if len(self._by_labels) >= _MOST_SHORTCUTS:
                self._by_labels.clear()
            zeros = [0] * (len(instrument.bounds) + 2 if instrument.bounds else 1)
            figures = self._by_labels[shortcut] = self._series.setdefault(self._key(instrument, *labels), zeros)
        return figures

    def _key(self, instrument: Instrument, *labels: str | None) -> Key:
        return self._limit.fold((instrument.name, self._service, *map(_label, labels)))
