"""The running totals of a process's tasks, as plain data that can be added to those of other processes.

benchmarks/metrics.py shows why the SDK's instruments do not keep them.
"""

import _thread
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from operator import add, attrgetter
from typing import TypeAlias

from gputrace.metrics.readings import figures_of, is_stale
from gputrace.schema import metrics
from gputrace.schema.metrics import BATCH_BOUNDS, DURATION_BOUNDS_NS, INSTRUMENTS, LABEL_KEYS, NONE, Instrument
from gputrace.schema.record import HOST_PHASES, OTHER, STREAM_PHASES, Attributes, Record
from gputrace.schema.token_gaps import totals_of

Key: TypeAlias = tuple[str, ...]  # an instrument's name, then the value of each of its labels
Series: TypeAlias = dict[Key, list[int]]  # one figure; a histogram's buckets and its sum; or as in `figures_of`
ByLabel: TypeAlias = Mapping[tuple[str | None, str | None], int]  # a figure for each model and action
_Labels: TypeAlias = Iterable[Iterable[str]]
_TaskFigures: TypeAlias = tuple[list[int], list[int], list[int], list[list[int]]]  # count, busy, batch, durations

MOST_PAIRS = 200  # of a model and an action
MOST_BLOCKERS = 2000  # combinations of such a pair with the pair that it waited behind
MOST_GEN_AI = 400  # combinations of a model, an operation and a provider, alone or with a type of error
_OTHER_ERROR = "_OTHER"  # OpenTelemetry's word
_PHASES = (*HOST_PHASES, *STREAM_PHASES)
_durations = attrgetter("total_ns", *(f"{phase}_ns" for phase in _PHASES))
_LONGEST_LABEL = 200
_MOST_SHORTCUTS = 10_000


def add_to(series: Series, key: Key, figures: list[int]) -> None:
    if not (instrument := INSTRUMENTS[key[0]]).is_reading:
        series[key] = list(map(add, series[key], figures)) if key in series else figures
    elif not is_stale(instrument, figures):
        series[key] = max(series.get(key, figures), figures)


class LabelLimit:
    """A cap on labels. It keeps those that came first and folds the rest into one, always in the same way."""

    def __init__(self, pairs: _Labels = (), blockers: _Labels = (), gen_ai: _Labels = ()) -> None:
        self.pairs = set(map(tuple, pairs))
        self.blockers = set(map(tuple, blockers))
        self.gen_ai = set(map(tuple, gen_ai))

    def admitted(self) -> list[list[Key]]:
        """Return the arguments that make this limit again."""
        return [[*self.pairs], [*self.blockers], [*self.gen_ai]]

    def fold(self, key: Key) -> Key:
        if key[0] in (metrics.DROPPED.name, metrics.START_TIME.name) or INSTRUMENTS[key[0]].is_reading:
            return key
        if key[0].startswith("gen_ai."):
            if not _admit(key[1:5], self.gen_ai, MOST_GEN_AI):
                key = (*key[:2], OTHER, OTHER, OTHER, *key[5:])
            if any(key[5:]) and not _admit(key[1:], self.gen_ai, MOST_GEN_AI):
                key = (*key[:5], _OTHER_ERROR)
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


def origin_of(resource: Attributes) -> dict[str, str]:
    """Return the labels that say where a process runs."""
    return {label: _label(str(resource[key])) for label, key in metrics.ORIGIN_KEYS.items() if key in resource}


def gen_ai_labels(task: Record) -> list[str]:
    defaults = {
        "request_model": task.model,
        "operation": metrics.DEFAULT_OPERATION,
        "provider": metrics.DEFAULT_PROVIDER,
    }
    return [str(task.attributes.get(LABEL_KEYS[label]) or default or "") for label, default in defaults.items()]


def _error_type(task: Record) -> str:
    if task.result == "failed":
        return task.error_type or _OTHER_ERROR
    return "" if task.result == "ok" else task.result


class Totals:
    """The counters and histograms of this process. Any thread may use them."""

    def __init__(self, service: str) -> None:
        self._service = _label(service)
        self.first_energies: dict[Key, int] = {}  # the driver's totals at this process's first readings
        self._series: Series = {}
        self._readings: Series = {}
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
                    device_time = self._figures(metrics.DEVICE_TIME, model, action, task.device, task.device_uuid)
                    device_time[0] += task.gpu_share_ns
                if task.blocker_ns is not None:
                    blame = self._figures(metrics.BLOCKED_TIME, model, action, task.blocker_model, task.blocker_action)
                    blame[0] += task.blocker_ns
                if task.output_tokens is not None:
                    self._observe_generation(task, task.output_tokens)

    def _observe_generation(self, task: Record, tokens: int) -> None:
        self._figures(metrics.OUTPUT_TOKENS, task.model, task.action)[0] += tokens
        buckets = totals_of(task.token_gaps) if task.token_gaps else []
        histogram = self._figures(metrics.TOKEN_GAP, task.model, task.action)
        for gaps, sum_ns in buckets:  # none lies across a bound, so its mean places all its gaps
            histogram[bisect_left(metrics.TOKEN_GAP.bounds, sum_ns // gaps)] += gaps
            histogram[-1] += sum_ns
        labels = gen_ai_labels(task)
        self._add(metrics.GENERATION_DURATION, task.total_ns, *labels, _error_type(task))
        if task.result == "ok" and task.first_token_ns is not None:
            self._add(metrics.FIRST_TOKEN, task.first_token_ns, *labels)
            if buckets and tokens > 1:
                self._add(metrics.TIME_PER_TOKEN, sum(sum_ns for _, sum_ns in buckets) // (tokens - 1), *labels)

    def observe_iterations(self, iterations: Sequence[Record]) -> None:
        """Count the sizes of finished iterations. Their time is counted with their tasks, each of which has a share."""
        with self._lock:
            for iteration in iterations:
                self._add(metrics.ITERATION_SIZE, iteration.batch_size or 0, iteration.model, iteration.action)

    def observe_units(self, units: Sequence[tuple[Record, Mapping[str, int]]]) -> None:
        """Count finished requests, steps and groups, each with its nanoseconds by kind of cause."""
        with self._lock:
            for unit, times_ns in units:
                for kind, time_ns in times_ns.items():
                    self._figures(metrics.CAUSE_TIME, unit.model, unit.action, kind)[0] += time_ns
                if unit.kind == "request":
                    self._figures(metrics.REQUESTS, unit.model, unit.action, "failed")  # so that its rise shows
                    self._figures(metrics.REQUESTS, unit.model, unit.action, unit.result)[0] += 1
                    self._add(metrics.REQUEST_DURATION, unit.total_ns, unit.model, unit.action)
                elif unit.kind == "step":
                    self._add(metrics.STEP_DURATION, unit.total_ns, unit.model, unit.action)

    def observe_parts(self, parts: Sequence[tuple[Record, int]]) -> None:
        """Count the device time of the parts of steps, each with its share of the stream."""
        with self._lock:
            for part, share_ns in parts:
                device_time = self._figures(metrics.DEVICE_TIME, part.model, part.action, part.device, part.device_uuid)
                device_time[0] += share_ns

    def observe_readings(self, readings: Sequence[Record]) -> None:
        with self._lock:
            for reading in readings:
                for instrument, labels, figures in figures_of(reading):
                    self._readings[key := self._key(instrument, *labels)] = figures
                    if instrument is metrics.GPU_ENERGY:
                        self.first_energies.setdefault(key, figures[0])

    def count(self, model: str | None, action: str | None, result: str, tasks: int) -> None:
        """Count tasks whose timings were lost."""
        with self._lock:
            self._figures(metrics.TASKS, model, action, result)[0] += tasks

    def snapshot(self, depths: ByLabel, dropped: Mapping[str, int], stuck: ByLabel) -> Series:
        """Return a copy of the totals, without the empty histograms: nothing of their kind was measured."""
        with self._lock:
            series = {key: figures.copy() for key, figures in self._series.items() if len(figures) == 1 or any(figures)}
            for gauge, counts in (metrics.QUEUE_DEPTH, depths), (metrics.STUCK, stuck):
                for (model, action), count in counts.items():
                    key = self._key(gauge, model, action)
                    self._series.setdefault(key, [0])  # so that it reads 0 once there are none
                    add_to(series, key, [max(count, 0)])
            for destination, tasks in dropped.items():
                add_to(series, self._key(metrics.DROPPED, destination), [tasks])
            for key, figures in self._readings.items():
                add_to(series, key, figures)
        return series

    def key(self, instrument: Instrument, *labels: str | None) -> Key:
        with self._lock:
            return self._key(instrument, *labels)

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

    def _add(self, instrument: Instrument, value: int, *labels: str | None) -> None:
        histogram = self._figures(instrument, *labels)
        histogram[bisect_left(instrument.bounds, value)] += 1
        histogram[-1] += value

    def _figures(self, instrument: Instrument, *labels: str | None) -> list[int]:
        shortcut = (instrument.name, *labels)
        if (figures := self._by_labels.get(shortcut)) is None:
            if len(self._by_labels) >= _MOST_SHORTCUTS:
                self._by_labels.clear()
            zeros = [0] * (len(instrument.bounds) + 2 if instrument.bounds else 1)
            figures = self._by_labels[shortcut] = self._series.setdefault(self._key(instrument, *labels), zeros)
        return figures

    def _key(self, instrument: Instrument, *labels: str | None) -> Key:
        # OpenTelemetry's own metrics leave out a label that has no value.
        may_lack = instrument.name.startswith("gen_ai.")
        values = ["" if may_lack and not label else _label(label) for label in labels]
        return self._limit.fold((instrument.name, self._service, *values))
