"""The pipeline of one process: its writer, its destinations and its other services, under the settings in force."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from gputrace.core import open_spans
from gputrace.core.buffer import buffer
from gputrace.core.sites import Label
from gputrace.delivery.closing import Deadlines, close_all, wait_for_end, write_on
from gputrace.delivery.destination import Destination
from gputrace.errors import ConfigError
from gputrace.pipeline.live import LiveView
from gputrace.pipeline.processor import Processor, Route
from gputrace.probes.device_health import DeviceSampler
from gputrace.probes.watchdog import Watchdog
from gputrace.process import logs
from gputrace.process.service import Service, start_missing_threads
from gputrace.queue_waits import backlog
from gputrace.schema.record import Attributes
from gputrace.settings.table import Settings

if TYPE_CHECKING:
    from gputrace.metrics import Metrics

# A tick on cold caches costs as much as a hundred spans. Many spans need the shorter one, to have time for yielding.
_BUSY_TICK_S, _QUIET_TICK_S, _QUIET_SPANS = 0.1, 0.16, 256
_LATE_AGE = 0.2  # in flush intervals: the age of a span from which the writer no longer yields the GIL
_CALL_TIMEOUT_S = 30.0  # for a call to the writer, which only computes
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
    "device_metrics": lambda _, pipeline: DeviceSampler(pipeline.resource),
    "stall_after": lambda settings, _: Watchdog(settings.stall_after or 0),
}


class Pipeline(Service):
    """The service that runs the processor, on the writer thread. Others use `call`, and so share no lock with it."""

    def __init__(self, settings: Settings, resource: Attributes) -> None:
        """Make it, with nothing open and no thread. Follow with `retune`, which opens the destinations, and `start`."""
        super().__init__()
        self.settings = settings
        self.resource: Attributes = resource
        buffer.reset(self.wake)
        buffer.resize(settings.buffer_size, settings.payload_limit)
        self.processor = Processor(resource)
        self._live_view = LiveView(self.processor)
        self._services: dict[str, Service] = {}
        self._device_sampler: DeviceSampler | None = None
        self._is_open = False
        self._status_due = time.monotonic() + (settings.stats_interval or 0)

    def start(self) -> None:
        if not self.stopped:
            self._live_view.open()
        super().start()

    def retune(self, settings: Settings, *, check_spool: bool = True) -> None:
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
                opened = known or [Route(target, Destination(target, settings, self.resource, check_spool=check_spool))]
                routes.append(opened[0])
            for name, start in _SERVICES.items():
                try:
                    if getattr(settings, name) and name not in services:
                        services[name] = start(settings, self)
                except ImportError as error:
                    raise ConfigError(f"{name} cannot be loaded: {error}.") from None
        except BaseException:
            started = [service for name, service in services.items() if name in changed]
            _close([route for route in routes if route not in old_routes], started, 1)
            raise

        def switch() -> None:
            if self._is_open:
                processor.drain()
            self._is_open = True
            processor.reroute(routes)
            self._services, processor.metrics = services, cast("Metrics | None", services.get("metrics"))
            self._device_sampler = cast("DeviceSampler | None", services.get("device_metrics"))
            processor.causes.watch_with(cast("Watchdog | None", services.get("stall_after")))
            processor.generations.observations.watchdog = processor.causes.watchdog
            processor.sampler.retune(settings)
            buffer.resize(settings.buffer_size, settings.payload_limit)
            buffer.gpu_timing = settings.gpu_timing
            if "stats_interval" in changed:
                self._status_due = time.monotonic() + (settings.stats_interval or 0)
            self.settings = settings
            for route in routes:
                route.destination.drain_buffer = lambda: self.run_if_idle(self._drain_for_destination)
                route.destination.retune(settings)

        self.call(switch, time.monotonic() + _CALL_TIMEOUT_S)
        replaced = [service for name, service in old_services.items() if name in changed]
        _close([route for route in old_routes if route not in routes], replaced, before.exit_timeout)

    def gauges(self) -> tuple[Mapping[Label, int], dict[str, int], Mapping[Label, int]]:
        dropped = {route.destination.name: route.destination.counts().dropped for route in self.processor.routes}
        depths = open_spans.queue_depths() + Counter({each.label: each.number for each in backlog.in_pools()})
        return depths, dropped, self.processor.stuck.counts

    def tick(self) -> float:
        longest_s = _QUIET_TICK_S if len(buffer.entries) < _QUIET_SPANS else _BUSY_TICK_S
        self.processor.drain(yield_s=_LATE_AGE * self.settings.flush_interval)
        self._pass_on_readings()
        if buffer.on and self.has_thread:
            self.processor.report_stuck(self.settings.stuck_after)
            self._live_view.poll()
        logs.log_unsaid()
        if self.has_thread:
            start_missing_threads()
        settings, now = self.settings, time.monotonic()
        if settings.stats_interval and now >= self._status_due:
            self._status_due = now + settings.stats_interval
            self.processor.statistics.status(open_spans.pending(), settings.capacity).log()
        if len(buffer.entries) > buffer.roomy:
            return 0.0
        return min(settings.flush_interval / 4, settings.stats_interval or longest_s, longest_s)

    def _pass_on_readings(self) -> None:
        if self._device_sampler and (readings := self._device_sampler.take()):
            self.processor.offer_readings(readings)

    def _drain_for_destination(self) -> None:
        if len(buffer.entries) <= buffer.roomy:  # a burst is the writer's to work through
            self.processor.drain(yield_s=_LATE_AGE * self.settings.flush_interval)

    def drain(self, deadline: float) -> bool:
        """Give every finished task to the destinations, and return whether that was done by the deadline."""
        return bool(self.call(lambda: self.processor.drain(deadline=deadline), deadline))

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
            self.processor.drain()
            return self.processor.figures()

        return self.call(read, time.monotonic() + _CALL_TIMEOUT_S) or self.processor.figures()

    def after_fork(self) -> None:
        self.processor.routes, self.processor.metrics, self._services = [], None, {}
        self._device_sampler = None

    def report_stuck_at_exit(self, deadline: float) -> None:
        """Bring the last report up to date, before the open spans are abandoned."""
        if self.processor.stuck.is_reported or self.processor.stuck.stuck:
            report = functools.partial(self.processor.report_stuck, self.settings.stuck_after, is_last=True)
            self.call(report, time.monotonic() + (deadline - time.monotonic()) / 4)

    def on_stop(self) -> None:
        self._live_view.close()

    def close_by(self, deadlines: Deadlines) -> None:
        """Deliver what can be by the deadlines, and say how much could not."""
        drained_by = deadlines.network - (deadlines.network - time.monotonic()) / 3  # the rest is for sending them
        if self._device_sampler and self._device_sampler.finish(drained_by):
            self.call(self._pass_on_readings, drained_by)
        self.begin_flush(drained_by)
        write_on([route.destination for route in self.processor.routes], self.drain, deadlines)
        self.processor.stop_at = 0
        self.stop()
        wait_for_end({self: deadlines.disk}, deadlines.stuck_s)  # or the round in progress would be in no count
        self.processor.count_overflow()
        unprocessed = buffer.finished_tasks()
        self.processor.statistics.processed += unprocessed
        close_all([route.destination for route in self.processor.routes], deadlines, unprocessed)
        for service in self._services.values():
            service.close(deadlines.network)
        logs.log_unsaid()


def _close(routes: list[Route], services: Iterable[Service], exit_timeout: float) -> None:
    destinations, deadlines = [route.destination for route in routes], Deadlines.after(exit_timeout)
    write_on(destinations, lambda _: True, deadlines)
    close_all(destinations, deadlines)
    for service in services:
        service.close(deadlines.network)
