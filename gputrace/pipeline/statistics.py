"""Totals over every task, whatever the sample rate."""

import time
from collections.abc import Sequence

from gputrace.core.buffer import OTHER
from gputrace.core.span import Span
from gputrace.core.worker import Worker
from gputrace.cuda.timeline import Times
from gputrace.pipeline.status import Status

_MOST_MODELS = 1000
_NO_MODEL = ""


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
    """How long the task kept an executor busy: nothing if it was nested, and an even share of its batch's exec."""
    if not span.outermost or span.started_ns is None or span.completed_ns is None:
        return 0
    return (span.completed_ns - span.started_ns) // (span.batch_size or 1)


class Statistics:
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
        models, tasks = self._models, 0
        for span in spans:
            if span.kind != "task":
                continue
            tasks += 1
            tally = models.get(span.site.model) or self._tally(span.site.model)
            tally.processed += 1
            if span.outermost and (worker := span.worker) is not None:
                tally.busy_ns += busy_ns(span)
                if worker.counted_in is not self:
                    self._count_worker(worker, span.site.executor)
            if span.detailed:
                tally.count_result(span.result, 1)
                if span.device is not None:
                    tally.gpu_ns += span.device.share_ns
                    self._count_device(span.device)
        self.processed += tasks

    def _count_worker(self, worker: Worker, name: str | None) -> None:
        """Threads that were given one executor's name are one worker."""
        worker.counted_in = self
        self._workers += name not in self._executors
        if name is not None and len(self._executors) < _MOST_MODELS:
            self._executors.add(name)

    def _count_device(self, device: Times) -> None:
        # Streams overlap, so only time beyond the latest end counts. Work that is reported out of order is missed.
        latest_ns = self._device_ends.get(device.device_uuid, 0)
        if device.end_ns > latest_ns:
            self._device_busy_ns += device.end_ns - max(device.start_ns, latest_ns)
            self._device_ends[device.device_uuid] = device.end_ns

    def count_unrecorded(self, model: str | None, result: str, tasks: int) -> None:
        """Tasks that found the buffer full."""
        tally = self._tally(model)
        tally.processed += tasks
        tally.count_result(result, tasks)
        self.processed += tasks

    def by_model(self) -> dict[str, dict[str, int]]:
        return {model or _NO_MODEL: tally.as_dict() for model, tally in self._models.items()}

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
