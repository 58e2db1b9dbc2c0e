"""Totals over every task, whatever the sample rate, and the two status lines that show them."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from gputrace.core.span import Span
from gputrace.core.worker import Worker
from gputrace.cuda.timeline import Times
from gputrace.pipeline.span_groups import by_kind_and_site, time_held
from gputrace.process import logs
from gputrace.schema.record import OTHER

_HOUR_NS = 3600e9
_MOST_MODELS = 1000
_SHARE = itemgetter(Times._fields.index("share_ns"))
_PERIOD = itemgetter(*map(Times._fields.index, ("start_ns", "end_ns", "device_uuid")))

logger = logging.getLogger("gputrace.status")


@dataclass(frozen=True, slots=True)
class Status:
    processed: int
    failed: int
    succeeded: int
    pending: int
    elapsed_ns: int
    workers: float  # a mean, where they come and go
    executor_busy_ns: int
    devices: float
    device_busy_ns: int
    capacity: int | None

    def lines(self) -> tuple[str, str]:
        """Return the two lines. With the logger's prefix, each stays within 120 characters."""
        tasks = (
            f"Tasks: processed={self.processed:,}, failed={self.failed:,}, "
            f"success={_percent(self.succeeded, self.processed)}, pending={self.pending:,}"
        )
        # `capacity` counts devices where there are any, since they are what is paid for.
        busy_ns, seen = (self.device_busy_ns, self.devices) if self.devices else (self.executor_busy_ns, self.workers)
        device_hours = _hours(self.device_busy_ns) if self.devices else "N/A"
        workers = (
            f"Workers: executor hours={_hours(self.executor_busy_ns)}, device hours={device_hours}, "
            f"efficiency={_percent(busy_ns, seen * self.elapsed_ns)}"
        )
        if self.capacity:
            workers += f", vs capacity={_percent(busy_ns, self.capacity * self.elapsed_ns if seen else 0)}"
        return tasks, workers

    def log(self, prefix: str = "") -> None:
        """Log the lines. They were asked for, so they show at any level of the root logger, or with no logging."""
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        for line in self.lines():
            logs.log(logging.INFO, prefix + line, to=logger)


def _percent(part: int, whole: float) -> str:
    if not whole:
        return "N/A"
    # Rounded down, so that 100% means all.
    return f"{min(part * 1000 // whole, 1000) / 10:.1f}%"


def _hours(nanoseconds: int) -> str:
    hours = nanoseconds / _HOUR_NS
    return f"{hours:,.2f}" if hours >= 1 else f"{hours:.4f}"


class Tally:
    __slots__ = ("abandoned", "busy_ns", "cancelled", "failed", "gpu_ns", "processed")

    def __init__(self) -> None:
        self.processed = self.failed = self.cancelled = self.abandoned = self.busy_ns = self.gpu_ns = 0

    def count_result(self, result: str, tasks: int) -> None:
        if result != "ok":
            setattr(self, result, getattr(self, result) + tasks)

    def as_dict(self) -> dict[str, int]:
        names = ("processed", "failed", "cancelled", "abandoned", "busy_ns", "gpu_ns")
        return {name: getattr(self, name) for name in names}


def busy_ns(span: Span) -> int:
    """How long the task kept an executor busy: nothing if it was nested, or its share of a batch or of iterations."""
    if not span.outermost or span.started_ns is None or span.completed_ns is None:
        summary = span.generation and span.generation.summary
        return summary.busy_ns if summary else 0
    return (span.completed_ns - span.started_ns) // (span.batch_size or 1)


class Statistics:
    """The counts and busy times of each model, and the workers and devices that have been seen."""

    def __init__(self) -> None:
        self.processed = 0
        self._models: dict[str | None, Tally] = {}
        self._since_ns = time.monotonic_ns()
        self._workers = 0
        self._executors: set[str] = set()
        self._device_busy_ns = 0
        self._device_ends: dict[str, int] = {}

    def _tally(self, model: str | None) -> Tally:
        if model not in self._models and len(self._models) >= _MOST_MODELS:
            model = OTHER
        return self._models.get(model) or self._models.setdefault(model, Tally())

    def count(self, spans: Sequence[Span]) -> None:
        on_devices: list[Times] = []
        for alike in by_kind_and_site(spans):
            if (kind := alike[0].kind) == "task":
                on_devices += self._count_tasks(alike)
            elif kind == "iteration":
                self._count_held(alike)
                # One that has a parent is covered by the exec around it.
                on_devices += [span.device for span in alike if span.device is not None and span.parent is None]
            elif kind == "part":
                on_devices += [span.device for span in alike if span.device is not None]
        self._count_devices(on_devices)

    def _count_tasks(self, alike: list[Span]) -> list[Times]:
        """Count tasks of one site, and return their times on devices."""
        tally = self._tally(alike[0].site.model)
        self.processed += len(alike)
        tally.processed += len(alike)
        tally.busy_ns += self._count_held(alike)
        if not (detailed := [span for span in alike if span.detailed]):
            return []
        for span in detailed:
            if span.result != "ok":
                tally.count_result(span.result, 1)
            if span.generation is not None and (summary := span.generation.summary) is not None:
                tally.busy_ns += 0 if span.outermost else summary.busy_ns
                tally.gpu_ns += summary.device.share_ns if summary.device else 0
        on_devices = [span.device for span in detailed if span.device is not None]
        tally.gpu_ns += sum(map(_SHARE, on_devices))
        return on_devices

    def _count_held(self, alike: list[Span]) -> int:
        """Count the workers that execs of one site held, and return for how long they did."""
        held_ns, workers = time_held(alike)
        for worker in workers:
            if worker.counted_in is not self:
                self._count_worker(worker, alike[0].site.executor)
        return held_ns

    def _count_worker(self, worker: Worker, name: str | None) -> None:
        """Count a new worker. Threads that were given one executor's name count as one."""
        worker.counted_in = self
        self._workers += name not in self._executors
        if name is not None and len(self._executors) < _MOST_MODELS:
            self._executors.add(name)

    def _count_devices(self, times: list[Times]) -> None:
        # Streams overlap, so only time beyond the latest end counts. Work that is reported much later is missed.
        ends, busy_ns = self._device_ends, 0
        for start_ns, end_ns, device in sorted(map(_PERIOD, times)):
            if end_ns > (latest_ns := ends.get(device, 0)):
                busy_ns += end_ns - (start_ns if start_ns > latest_ns else latest_ns)
                ends[device] = end_ns
        self._device_busy_ns += busy_ns

    def count_unrecorded(self, model: str | None, result: str, tasks: int) -> None:
        """Count tasks that found the buffer full."""
        tally = self._tally(model)
        tally.processed += tasks
        tally.count_result(result, tasks)
        self.processed += tasks

    def by_model(self) -> dict[str, dict[str, int]]:
        return {model or "": tally.as_dict() for model, tally in self._models.items()}

    def total(self, name: str) -> int:
        return sum(getattr(tally, name) for tally in self._models.values())

    def device_use(self) -> tuple[int, list[str]]:
        """The devices' busy time, and their UUIDs. Any thread may ask."""
        return self._device_busy_ns, list(self._device_ends)

    def status(self, pending: int, capacity: int | None) -> Status:
        return Status(
            processed=self.processed,
            failed=self.total("failed"),
            succeeded=self.processed - sum(map(self.total, ("failed", "cancelled", "abandoned"))),
            pending=pending,
            elapsed_ns=time.monotonic_ns() - self._since_ns,
            workers=self._workers,
            executor_busy_ns=self.total("busy_ns"),
            devices=len(self._device_ends),
            device_busy_ns=self._device_busy_ns,
            capacity=capacity,
        )
