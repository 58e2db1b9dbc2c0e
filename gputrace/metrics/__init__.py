"""Metrics of every finished task, whatever the sample rate: pushed over OTLP, or served to Prometheus."""

import time
from collections.abc import Callable, Mapping

from gputrace.metrics.exemplars import ExemplarPicker
from gputrace.metrics.totals import ByLabel, Series, Totals
from gputrace.process.service import Service
from gputrace.schema.metrics import START_TIME
from gputrace.schema.record import Attributes

# Reads the queue depth of each model and action, the tasks that each destination has dropped, and what is stuck.
Gauges = Callable[[], tuple[ByLabel, Mapping[str, int], ByLabel]]


class Metrics(Service):
    """The totals of one process. A subclass publishes them, and raises `ConfigError` if it cannot start."""

    def __init__(self, resource: Attributes, gauges: Gauges) -> None:
        super().__init__()
        self._totals, self._gauges = Totals(str(resource.get("service.name", "unknown_service"))), gauges
        self.observe, self.count = self._totals.observe, self._totals.count
        self.observe_units, self.observe_iterations = self._totals.observe_units, self._totals.observe_iterations
        self.observe_parts, self.observe_readings = self._totals.observe_parts, self._totals.observe_readings
        self._exemplars = ExemplarPicker(self._totals)
        self.note_exported = self._exemplars.note
        self._start_ns, self._start_key = time.time_ns(), self._totals.key(START_TIME)

    def snapshot(self) -> Series:
        return self._totals.snapshot(*self._gauges())
