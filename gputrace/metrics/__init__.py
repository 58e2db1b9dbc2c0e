"""Metrics of every finished task, whatever the sample rate: pushed over OTLP, or served to Prometheus."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from gputrace.metrics.series import Series
from gputrace.metrics.totals import Totals
from gputrace.schema.record import Attributes, Record
from gputrace.settings.table import Settings


class _Outlet(Protocol):
    def flush(self, deadline: float) -> None: ...
    def close(self, deadline: float) -> None: ...
    def forget(self) -> None: ...


class Metrics:
    """The metrics of one process. Deadlines are on the clock of `time.monotonic()`."""

    def __init__(
        self,
        settings: Settings,
        resource: Attributes,
        queue_depths: Callable[[], Mapping[tuple[str | None, str | None], int]],
        dropped: Callable[[], Mapping[str, int]],
    ) -> None:
        """The two functions are called from threads of ours. It raises `ConfigError` if it cannot serve."""
        self._totals = totals = Totals(str(resource.get("service.name", "unknown_service")))

        def snapshot() -> Series:
            return totals.snapshot(queue_depths(), dropped())

        self._outlet: _Outlet
        if settings.metrics == "otlp":
            from gputrace.metrics.otlp import Pusher

            self._outlet = Pusher(settings, resource, snapshot)
        else:
            from gputrace.metrics.prometheus import Endpoint

            self._outlet = Endpoint(str(settings.metrics).removeprefix("prometheus:"), snapshot)

    def observe(self, tasks: Sequence[tuple[Record, int]]) -> None:
        """Count finished tasks, each with the nanoseconds that it kept an executor busy."""
        self._totals.observe(tasks)

    def count(self, model: str | None, action: str | None, result: str, tasks: int) -> None:
        """Count tasks whose timings were lost."""
        self._totals.count(model, action, result, tasks)

    def flush(self, deadline: float) -> None:
        self._outlet.flush(deadline)

    def close(self, deadline: float) -> None:
        self._outlet.close(deadline)

    def forget(self) -> None:
        """In a forked child: close the descriptors that belong to the parent, without disturbing it."""
        self._outlet.forget()
