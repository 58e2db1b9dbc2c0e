"""The pipeline of one process: its writer, its destinations and its other services, under the settings in force."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from gputrace.core import open_spans
from gputrace.core.buffer import buffer
from gputrace.delivery.destination import Destination
from gputrace.errors import ConfigError
from gputrace.pipeline.processor import Processor, Route
from gputrace.process import threads
from gputrace.process.service import Service
from gputrace.schema.record import Attributes
from gputrace.settings.table import Settings

if TYPE_CHECKING:
    from gputrace.metrics import Metrics

_LONGEST_TICK_S = 0.1
_PATIENCE_S = 30.0  # for a call to the writer, which only computes
# A destination is opened with these, and so is opened again when one changes.
_OPENING_SETTINGS = ("spool_dir", "elasticsearch_api_key", "elasticsearch_ca_file")


def _start_metrics(settings: Settings, pipeline: Pipeline) -> Service:
    if settings.metrics == "otlp":
        from gputrace.metrics.otlp import OtlpMetrics

        return OtlpMetrics(settings, pipeline.resource, pipeline.gauges)
    from gputrace.metrics.prometheus import PrometheusMetrics

    return PrometheusMetrics(settings, pipeline.resource, pipeline.gauges)


# A setting, and how to start the service that it turns on. The service is replaced when that setting changes.
_SERVICES: dict[str, Callable[[Settings, Pipeline], Service]] = {
    "metrics": _start_metrics,
}


class Pipeline(Service):
    """The service that runs the processor, on the writer thread. Others use `call`, and so share no lock with it."""

    def __init__(self, settings: Settings, resource: Attributes) -> None:
        """Start it. If a destination cannot be opened, raise `ConfigError` and leave nothing running."""
        super().__init__()
        self.settings = Settings()
        self.resource = resource
        buffer.reset(self.wake)
        self.processor = Processor(resource)
        self._services: dict[str, Service] = {}
        self._status_due = 0.0
        self.retune(settings)
        self.start()

    def retune(self, settings: Settings) -> None:
        """Follow new settings. Tasks that have finished go by the old ones. If it raises, nothing has changed."""
        processor, before = self.processor, self.settings
        watched = (*_OPENING_SETTINGS, *_SERVICES, "stats_interval")
        changed = {name for name in watched if getattr(before, name) != getattr(settings, name)}
        reopen = not changed.isdisjoint(_OPENING_SETTINGS)
        old_routes, old_services = processor.routes, self._services
        routes: list[Route] = []
        services = {name: service for name, service in old_services.items() if name not in changed}
        try:
            for target in settings.export:
                known = [r for r in old_routes if r.target == target and not (reopen and isinstance(target, str))]
                routes.append(known[0] if known else Route(target, Destination(target, settings, self.resource)))
            for name, start in _SERVICES.items():
                try:
                    if getattr(settings, name) and name not in services:
                        services[name] = start(settings, self)
                except ImportError as error:
                    raise ConfigError(f"{name} cannot be loaded: {error}.") from None
        except BaseException:
            started = [service for name, service in services.items() if name in changed]
            _close([route for route in routes if route not in old_routes], started, time.monotonic() + 1)
            raise

        def switch() -> None:
            processor.drain(yield_gil=False)
            processor.reroute(routes)
            self._services, processor.metrics = services, cast("Metrics | None", services.get("metrics"))
            processor.sampler.retune(settings)
            buffer.resize(settings.buffer_size)
            buffer.gpu_timing = settings.gpu_timing
            if "stats_interval" in changed:
                self._status_due = time.monotonic() + (settings.stats_interval or 0)
            self.settings = settings
            for route in routes:
                route.destination.retune(settings)

        self.call(switch, time.monotonic() + _PATIENCE_S)
        replaced = [service for name, service in old_services.items() if name in changed]
        _close([route for route in old_routes if route not in routes], replaced, time.monotonic() + before.exit_timeout)

    def gauges(self) -> tuple[Mapping[tuple[str | None, str | None], int], dict[str, int]]:
        dropped = {route.destination.name: route.destination.counts().dropped for route in self.processor.routes}
        return open_spans.queue_depths(), dropped

    def tick(self) -> float:
        self.processor.drain(yield_gil=True)
        settings, now = self.settings, time.monotonic()
        if settings.stats_interval and now >= self._status_due:
            self._status_due = now + settings.stats_interval
            self.processor.statistics.status(open_spans.pending(), settings.capacity).log()
        if len(buffer.entries) > buffer.roomy:
            return 0.0
        return min(settings.flush_interval / 4, settings.stats_interval or _LONGEST_TICK_S, _LONGEST_TICK_S)

    def drain(self, deadline: float) -> bool:
        """Give every finished task to the destinations, and return whether that was done by the deadline."""
        return bool(self.call(lambda: self.processor.drain(yield_gil=False, deadline=deadline), deadline))

    def begin_flush(self, deadline: float) -> bool:
        """Drain the buffer and start delivering everything, without waiting for the destinations."""
        drained = self.drain(deadline)
        for route in self.processor.routes:
            route.destination.begin_flush()
        for service in self._services.values():
            service.flush(0)  # starts a push, which a hung destination then cannot hold up
        return drained

    def flush(self, deadline: float) -> bool:
        answers = [self.begin_flush(deadline), *[route.destination.flush(deadline) for route in self.processor.routes]]
        for service in self._services.values():
            service.flush(deadline)
        return all(answers)

    def figures(self) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            self.processor.drain(yield_gil=False)
            return self.processor.figures()

        return self.call(read, time.monotonic() + _PATIENCE_S) or self.processor.figures()

    def after_fork(self) -> None:
        self.processor.routes, self.processor.metrics, self._services = [], None, {}

    def close(self, deadline: float) -> None:
        """Deliver what can be by the deadline, and say how much could not."""
        self.processor.stop_at = deadline - (deadline - time.monotonic()) / 3  # the rest is for writing them
        self.begin_flush(deadline)
        self.stop()
        unprocessed = buffer.finished_tasks()
        for route in self.processor.routes:
            route.destination.count_loss(unprocessed, "exit")
        self.processor.statistics.processed += unprocessed
        _close(self.processor.routes, self._services.values(), deadline, unprocessed)


def _close(routes: list[Route], services: Iterable[Service], deadline: float, unprocessed: int = 0) -> None:
    """Close destinations side by side, so that one that hangs takes no time from the others, and then the services."""
    destinations = [route.destination for route in routes]
    for destination in destinations:
        destination.begin_flush()
    patience = deadline - min(0.3, (deadline - time.monotonic()) / 4)
    for destination in destinations:
        destination.flush(patience)
    destinations.sort(key=lambda destination: destination.counts().waiting)
    lost = [(destination.close(deadline) + unprocessed, destination.name) for destination in destinations]
    if lost := [(tasks, name) for tasks, name in lost if tasks]:
        (tasks, name), *others = lost
        first = f"{tasks:,} {'task was' if tasks == 1 else 'tasks were'} not delivered within exit_timeout to {name}"
        threads.log(logging.WARNING, first + "".join(f", {tasks:,} to {name}" for tasks, name in others))
    for service in services:
        service.close(deadline)
