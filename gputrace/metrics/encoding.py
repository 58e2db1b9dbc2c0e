"""Series as the SDK's metric data, and as an OTLP request made from that by the SDK's encoder."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from gputrace.metrics.series import Key, Series
from gputrace.process import threads
from gputrace.schema.attributes import SCOPE_NAME
from gputrace.schema.metrics import INSTRUMENTS, LABEL_KEYS, Instrument
from gputrace.schema.record import Attributes
from gputrace.version import VERSION

_CUMULATIVE = sdk.AggregationTemporality.CUMULATIVE
_SERIES_A_SLICE = 15


def _metric(instrument: Instrument, keys: Iterable[Key], series: Series, start_ns: int, now_ns: int) -> sdk.Metric:
    names = [LABEL_KEYS[label] for label in instrument.labels]
    rows = [(dict(zip(names, key[1:], strict=True)), series[key]) for key in keys]
    data: sdk.Histogram | sdk.Gauge | sdk.Sum
    if instrument.kind == "histogram":
        bounds = [instrument.in_unit(bound) for bound in instrument.bounds]
        histograms = [
            sdk.HistogramDataPoint(
                labels, start_ns, now_ns, sum(counts), instrument.in_unit(total), counts, bounds, None, None
            )
            for labels, (*counts, total) in rows
        ]
        data = sdk.Histogram(histograms, _CUMULATIVE)
    else:
        points = [sdk.NumberDataPoint(labels, start_ns, now_ns, instrument.in_unit(value)) for labels, (value,) in rows]
        data = sdk.Gauge(points) if instrument.kind == "gauge" else sdk.Sum(points, _CUMULATIVE, is_monotonic=True)
    return sdk.Metric(instrument.name, instrument.description, instrument.unit, data)


def metrics_data(series: Series, resource: Attributes, start_ns: int, now_ns: int) -> sdk.MetricsData:
    by_name = groupby(sorted(series), itemgetter(0))
    metrics = [_metric(INSTRUMENTS[name], keys, series, start_ns, now_ns) for name, keys in by_name]
    scope = sdk.ScopeMetrics(InstrumentationScope(SCOPE_NAME, VERSION), metrics, "")
    return sdk.MetricsData([sdk.ResourceMetrics(Resource(resource), [scope], "")])  # type: ignore[arg-type,unused-ignore]


def request(series: Series, resource: Attributes, start_ns: int, now_ns: int) -> bytes:
    """It is encoded in slices, as protobuf messages may simply be joined."""
    entries, parts = sorted(series.items()), []
    for at in range(0, len(entries), _SERIES_A_SLICE):
        data = metrics_data(dict(entries[at : at + _SERIES_A_SLICE]), resource, start_ns, now_ns)
        parts.append(encode_metrics(data).SerializeToString())
        threads.pause()
    return b"".join(parts)
