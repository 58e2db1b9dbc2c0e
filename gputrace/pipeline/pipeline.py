"""The pipeline of one process: its writer, its destinations and its metrics, under the settings in force."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gputrace.core.buffer import buffer
from gputrace.core.sites import Label
from gputrace.delivery.destination import Destination
from gputrace.errors import ConfigError
from gputrace.pipeline.processor import Processor, Route
from gputrace.pipeline.writer import Writer
from gputrace.process import threads
from gputrace.schema.record import Attributes
from gputrace.settings.table import Settings

_LONGEST_TICK_S = 0.1
_PATIENCE_S = 30.0  # for the writer, which only computes
# A destination is opened with these, and so is opened again when one changes.
_OPENING_SETTINGS = ("spool_dir", "elasticsearch_api_key", "elasticsearch_ca_file")


class OpenSpans(Protocol):
    """The tasks that are still open, which only capture knows."""

    def pending(self) -> int: ...
    def queue_depths(self) -> Mapping[Label, int]: ...


class Pipeline:
    def __init__(self, settings: Settings, resource: Attributes, open_spans: OpenSpans) -> None:
        """Raises `ConfigError`, and leaves nothing running, if a destination cannot be opened."""
        self.settings = Settings()
        self._resource, self._open_spans = resource, open_spans
        self._writer = Writer(self._tick)
        buffer.reset(self._writer.wake)
        self.processor = Processor(resource)
        self._status_due = 0.0
        self.retune(settings)
        self._writer.start()

    def retune(self, settings: Settings) -> None:
        """Follow new settings. Tasks that have finished go by the old ones. If it raises, nothing has changed."""
        processor, before = self.processor, self.settings
        reopen = any(getattr(before, name) != getattr(settings, name) for name in _OPENING_SETTINGS)
        old_routes, old_metrics = processor.routes, processor.metrics
        routes: list[Route] = []
        metrics = old_metrics if settings.metrics == before.metrics else None
        try:
            for target in settings.export:
                known = [r for r in old_routes if r.target == target and not (reopen and isinstance(target, str))]
                routes.append(known[0] if known else Route(target, Destination(target, settings, self._resource)))
            if settings.metrics and metrics is None:
                try:
                    from gputrace.metrics import Metrics

                    metrics = Metrics(settings, self._resource, self._open_spans.queue_depths, self._dropped)
                except ImportError as error:
                    raise ConfigError(f"metrics cannot be loaded: {error}.") from None
        except BaseException:
            _close([route for route in routes if route not in old_routes], time.monotonic() + 1)
            raise

        def switch() -> None:
            processor.drain(yield_gil=False)
            processor.reroute(routes)
            processor.metrics = metrics
            processor.sampler.retune(settings)
            buffer.resize(settings.buffer_size)
            buffer.gpu_timing = settings.gpu_timing
            if settings.stats_interval != before.stats_interval:
                self._status_due = time.monotonic() + (settings.stats_interval or 0)
            self.settings = settings
            for route in routes:
                route.destination.retune(settings)

        self.call(switch)
        deadline = time.monotonic() + before.exit_timeout
        _close([route for route in old_routes if route not in routes], deadline)
        if old_metrics is not None and old_metrics is not metrics:
            old_metrics.close(deadline)

    def call(self, request: Callable[[], object]) -> None:
        """Run `request` on the writer, the one thread that may touch the processor."""
        self._writer.call(request, time.monotonic() + _PATIENCE_S)

    def _dropped(self) -> dict[str, int]:
        return {route.destination.name: route.destination.counts().dropped for route in self.processor.routes}

    def _tick(self) -> float:
        self.processor.drain(yield_gil=True)
        settings, now = self.settings, time.monotonic()
        if settings.stats_interval and now >= self._status_due:
            self._status_due = now + settings.stats_interval
            self.processor.statistics.status(self._open_spans.pending(), settings.capacity).log()
        if len(buffer.entries) > buffer.roomy:
            return 0.0
        return min(settings.flush_interval / 4, settings.stats_interval or _LONGEST_TICK_S, _LONGEST_TICK_S)

    def drain(self, deadline: float) -> bool:
        """Give every finished task to the destinations."""
        drained: list[bool] = []
        self._writer.call(lambda: drained.append(self.processor.drain(yield_gil=False, deadline=deadline)), deadline)
        return drained == [True]

    def hurry(self, deadline: float) -> bool:
        drained = self.drain(deadline)
        for route in self.processor.routes:
            route.destination.hurry()
        if (metrics := self.processor.metrics) is not None:
            metrics.flush(0)  # starts a push, which a hung destination then cannot hold up
        return drained

    def flush(self, deadline: float) -> bool:
        answers = [self.hurry(deadline), *[route.destination.wait(deadline) for route in self.processor.routes]]
        if self.processor.metrics is not None:
            self.processor.metrics.flush(deadline)
        return all(answers)

    def figures(self) -> dict[str, Any]:
        found: list[dict[str, Any]] = []

        def read() -> None:
            self.processor.drain(yield_gil=False)
            found.append(self.processor.figures())

        self.call(read)
        return found[0] if found else self.processor.figures()

    def forget(self) -> None:
        """In a forked child, where its threads are gone and its destinations are the parent's."""
        self._writer.stop()
        if self.processor.metrics is not None:
            self.processor.metrics.forget()
        self.processor.routes, self.processor.metrics = [], None

    def close(self, deadline: float) -> None:
        """Deliver what can be by the deadline, and say how much could not."""
        self.processor.stop_at = deadline - (deadline - time.monotonic()) / 3  # the rest is for writing them
        self.hurry(deadline)
        self._writer.stop()
        unprocessed = buffer.finished_tasks()
        for route in self.processor.routes:
            route.destination.count_loss(unprocessed, "exit")
        self.processor.statistics.processed += unprocessed
        _close(self.processor.routes, deadline, unprocessed)
        if self.processor.metrics is not None:
            self.processor.metrics.close(deadline)


def _close(routes: list[Route], deadline: float, unprocessed: int = 0) -> None:
    """Close destinations side by side: one that hangs takes no time from the others."""
    destinations = [route.destination for route in routes]
    for destination in destinations:
        destination.hurry()
    patience = deadline - min(0.3, (deadline - time.monotonic()) / 4)
    for destination in destinations:
        destination.wait(patience)
    destinations.sort(key=lambda destination: destination.counts().waiting)
    lost = [(destination.close(deadline) + unprocessed, destination.name) for destination in destinations]
    if lost := [(tasks, name) for tasks, name in lost if tasks]:
        (tasks, name), *others = lost
        first = f"{tasks:,} {'task was' if tasks == 1 else 'tasks were'} not delivered within exit_timeout to {name}"
        threads.log(logging.WARNING, first + "".join(f", {tasks:,} to {name}" for tasks, name in others))
