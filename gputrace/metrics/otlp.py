"""Metrics pushed over OTLP. They are cumulative, so the next push makes up for one that fails.

The SDK encodes them, but they travel as spans do: its own senders draw from the program's `random`, and take a
redirect for success.
"""

import os
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from itertools import groupby
from operator import itemgetter
from typing import Any

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from gputrace.errors import ConfigError
from gputrace.metrics import Gauges, Metrics
from gputrace.metrics.exemplars import Exemplars
from gputrace.metrics.totals import Key, Series, origin_of
from gputrace.process import logs, threads
from gputrace.schema.attributes import SCOPE_NAME
from gputrace.schema.metrics import INSTRUMENTS, LABEL_KEYS, Instrument
from gputrace.schema.record import Attributes
from gputrace.settings import otel, units
from gputrace.settings.table import Settings
from gputrace.version import VERSION

_INTERVAL = "OTEL_METRIC_EXPORT_INTERVAL"
_DEFAULT_INTERVAL_S = 10.0  # a rate over a minute needs several points, which the SDK's 60 s would not give
_CUMULATIVE = sdk.AggregationTemporality.CUMULATIVE
_SERIES_A_SLICE = 15

_Row = tuple[dict[str, str], list[int], list[Exemplar]]  # the labels, figures and exemplars of one series


class OtlpMetrics(Metrics):
    """The service that pushes this process's metrics at an interval, and at each flush."""

    def __init__(self, settings: Settings, resource: Attributes, gauges: Gauges) -> None:
        super().__init__(resource, gauges)
        self._interval_s = otel.read(_interval_s, _INTERVAL) or _DEFAULT_INTERVAL_S
        try:
            _encoder()
            self._sender = _open_sender(settings)
        except otel.VariableError as error:
            logs.warn("metrics variable", f"metrics=otlp sends nothing: {error}")
            self.stopped = True
            return
        # Prometheus tells processes apart by this attribute alone. Workers inherit a given one, so it is extended.
        given, own = resource.get("service.instance.id"), f"{os.getpid()}-{os.urandom(4).hex()}"
        self._resource = {**resource, "service.instance.id": f"{given}-{own}" if given else own}
        self._delivered: Series = {}
        self._pushed_at, self._due_at = 0.0, time.monotonic() + self._interval_s
        self._failing = False
        self.start()

    def tick(self) -> float:
        if time.monotonic() >= self._due_at:
            self._push(only_changes=False)
            self._due_at = time.monotonic() + self._interval_s
        return self._due_at - time.monotonic()

    def flush(self, deadline: float) -> bool:
        """Push what has changed, and return whether that was over by the deadline."""
        if self.stopped:
            return True
        asked_at = time.monotonic()

        def push() -> bool:
            # The flushes that queue up behind a slow push share the next one.
            if not self.stopped and self._pushed_at <= asked_at:
                self._push(only_changes=True)
            return True

        if not self.has_thread:
            self._sender.deadline = deadline
        return bool(self.call(push, deadline))

    def close(self, deadline: float) -> None:
        if self.stopped:
            return
        if not self.flush(deadline):
            logs.warn("metrics", f"the last metrics were not delivered to {self._sender.name} in time")
        self.stop()

    def on_stop(self) -> None:
        self._sender.close()

    def snapshot(self) -> Series:
        """A cumulative point begins at its start time, so it leaves out the energy that the device had used by then."""
        series = super().snapshot()
        for key, first in self._totals.first_energies.copy().items():
            series[key] = [max(0, series.get(key, [first])[0] - first)]
        return series

    def _push(self, *, only_changes: bool) -> None:
        self._pushed_at = time.monotonic()
        exemplars, series = self._exemplars.take(), self.snapshot()
        if not series or (only_changes and series == self._delivered):
            return
        body = request(
            series | {self._start_key: [self._start_ns]}, self._resource, self._start_ns, time.time_ns(), exemplars
        )
        reason = self._sender.send_request(body).reason
        if not reason:
            self._delivered = series
        elif not self._failing and not self.stopped:  # `close` has said so already
            logs.warn("metrics", f"metrics were not delivered to {self._sender.name}: {reason}", every_s=60)
        self._failing = bool(reason)


def _interval_s(text: str) -> float:
    return units.positive_duration(f"{text}ms" if text[-1].isdigit() else text)


def _encoder() -> Callable[[sdk.MetricsData], Any]:
    try:
        from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
    except ValueError as error:  # the SDK reads OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT as it is imported
        raise otel.VariableError(str(error)) from None
    return encode_metrics


def _open_sender(settings: Settings) -> Any:
    """Open a sender to the endpoint that the variables name, or else to the collector that gets the spans."""
    scheme, address = "otlp", ""
    for target in reversed(settings.export):
        if isinstance(target, str) and target.partition(":")[0] in ("otlp", "otlp-grpc"):
            scheme, _, address = target.partition(":")
    if any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip() for name in ("METRICS_ENDPOINT", "ENDPOINT")):
        scheme, address = "otlp" if address else scheme, ""
    for entry in entry_points(group="gputrace.exporters", name=scheme):
        return entry.load()(address.strip().replace("/v1/traces", "/v1/metrics"), settings, "metrics")
    raise ConfigError("metrics=otlp needs gputrace to be installed in the program's own environment.")


def _exemplars_of(exemplars: Exemplars, key: Key) -> list[Exemplar]:
    return [
        Exemplar({}, each.value_ns / 1e9, each.time_ms * 10**6, int(each.span_id, 16), int(each.trace_id, 16))
        for each in exemplars.get(key, {}).values()
    ]


def _metric(instrument: Instrument, rows: list[_Row], start_ns: int, now_ns: int) -> sdk.Metric:
    data: sdk.Histogram | sdk.Gauge | sdk.Sum
    if instrument.kind == "histogram":
        bounds = [instrument.in_unit(bound) for bound in instrument.bounds]
        histograms = [
            sdk.HistogramDataPoint(
                labels, start_ns, now_ns, sum(counts), instrument.in_unit(total), counts, bounds, None, None, examples
            )
            for labels, (*counts, total), examples in rows
        ]
        data = sdk.Histogram(histograms, _CUMULATIVE)
    else:
        points = [sdk.NumberDataPoint(labels, start_ns, now_ns, instrument.in_unit(own[-1])) for labels, own, _ in rows]
        # OpenTelemetry's conventions make an amount of memory a sum that may fall.
        is_gauge = instrument.kind == "gauge" and instrument.unit != "By"
        data = sdk.Gauge(points) if is_gauge else sdk.Sum(points, _CUMULATIVE, instrument.kind == "counter")
    return sdk.Metric(instrument.name, instrument.description, instrument.unit, data)


def metrics_data(
    series: Series, resource: Attributes, start_ns: int, now_ns: int, exemplars: Exemplars | None = None
) -> sdk.MetricsData:
    origin = origin_of(resource)

    def row(key: Key) -> _Row:
        labels = {LABEL_KEYS[label]: value for label, value in INSTRUMENTS[key[0]].labelled(key[1:], origin)}
        return labels, series[key], _exemplars_of(exemplars or {}, key)

    by_name = groupby(sorted(series), itemgetter(0))
    metrics = [_metric(INSTRUMENTS[name], list(map(row, keys)), start_ns, now_ns) for name, keys in by_name]
    scope = sdk.ScopeMetrics(InstrumentationScope(SCOPE_NAME, VERSION), metrics, "")
    return sdk.MetricsData([sdk.ResourceMetrics(Resource(resource), [scope], "")])  # type: ignore[arg-type,unused-ignore]


def request(
    series: Series, resource: Attributes, start_ns: int, now_ns: int, exemplars: Exemplars | None = None
) -> bytes:
    """Encode the series as an OTLP request. It is done in slices, as protobuf messages may simply be joined."""
    entries, parts = sorted(series.items()), []
    for at in range(0, len(entries), _SERIES_A_SLICE):
        data = metrics_data(dict(entries[at : at + _SERIES_A_SLICE]), resource, start_ns, now_ns, exemplars)
        parts.append(_encoder()(data).SerializeToString())
        threads.pause()
    return b"".join(parts)
