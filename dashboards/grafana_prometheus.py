"""Grafana's dashboard on Prometheus. Metrics count every task, so nothing here is weighted."""

from typing import Any

from grafana_foundation_sdk.builders import prometheus
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from gputrace.schema import metrics
from gputrace.schema.metrics import Instrument, prometheus_label
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES

from . import grafana
from .panels import FILTERS, PANELS

_WHO = ("model", "action")
_BLOCKER = ("blocker_model", "blocker_action")
_RANGE = "$__range"
_BUCKETED = "interpolated within the histogram's buckets"

# A panel that the dashboards of spans have too takes their description, unless it has one here.
_DESCRIPTIONS = {panel.title: panel.description for panel in PANELS} | {
    "Throughput": "Tasks that ended each second, whatever the sample rate.",
    "Failures": "Tasks that failed each second.",
    "Latency": f"From enqueued to async-complete, {_BUCKETED}.",
    "Queue wait": f"From enqueued to dequeued, {_BUCKETED}.",
    "Queue depth": "Tasks that were enqueued and not yet dequeued, at each scrape.",
    "Busy executors": "How many executors the tasks kept busy, on average.",
    "Telemetry lost": "Tasks a second that a destination never got. The counts on this dashboard still include them.",
    "HTTP requests": "Requests that ended each second.",
    "HTTP latency": f"From a request's arrival to its last byte, {_BUCKETED}.",
    "Time by cause": "Seconds of requests and outermost groups each second, by what they went to.",
    "Slowest requests": (
        "The p99 over the whole time range. Metrics hold no single request: the dashboards of spans list those."
    ),
}


def _select(instrument: Instrument, suffix: str = "", **patterns: str) -> str:
    patterns = {name: f"${name}" for name in FILTERS if name in instrument.labels} | patterns
    matchers = ", ".join(f'{prometheus_label(label)}=~"{pattern}"' for label, pattern in patterns.items())
    return f"{instrument.prometheus_name}{suffix}{{{matchers}}}"


def _sum(expression: str, by: tuple[str, ...]) -> str:
    labels = ", ".join(label if label == "le" else prometheus_label(label) for label in by)
    return f"sum by ({labels}) ({expression})" if by else f"sum({expression})"


def _rate(selector: str, *by: str, window: str = "$__rate_interval") -> str:
    return _sum(f"rate({selector}[{window}])", by)


def _query(expression: str, *legend: str, suffix: str = "") -> Any:
    words = [*(f"{{{{{prometheus_label(label)}}}}}" for label in legend), suffix]
    return prometheus.Dataquery().expr(expression).legend_format(" ".join(words).strip()).range()


def _per_second(instrument: Instrument, *by: str, **patterns: str) -> list[Any]:
    return [_query(_rate(_select(instrument, **patterns), *by), *by)]


def _percentiles(buckets: str, *ranks: int) -> list[Any]:
    rate = _rate(buckets, "le", *_WHO)
    return [_query(f"histogram_quantile({rank / 100}, {rate})", *_WHO, suffix=f"p{rank}") for rank in ranks]


def _mean_phases(phases: tuple[str, ...], tasks: str) -> list[Any]:
    # A query for each, so that they stack in the order in which they happen.
    sums = {phase: _rate(_select(metrics.PHASE_DURATION, "_sum", phase=phase)) for phase in phases}
    return [_query(f"{seconds} / {_rate(tasks)}", suffix=phase) for phase, seconds in sums.items()]


def _ranking(title: str, expression: str, value: str) -> Any:
    query = prometheus.Dataquery().expr(f"topk(20, {expression} > 0)").instant().format(PromQueryFormat.TABLE)
    names = {"model": "Model", "action": "Action", "blocker_model": "Behind model", "blocker_action": "Behind action"}
    columns = {prometheus_label(label): name for label, name in names.items()} | {"Value": value}
    panel = grafana.ranking(title, _DESCRIPTIONS[title], "s", query, columns, value)
    order = {"indexByName": {name: at for at, name in enumerate([*names.values(), value])}}
    return panel.with_transformation(DataTransformerConfig(id_val="organize", options=order))


def _chart(title: str, unit: str, queries: list[Any], *, stacked: bool = False) -> Any:
    return grafana.chart(title, _DESCRIPTIONS[title], unit, queries, stacked=stacked)


def _panels() -> list[Any]:
    latency = _select(metrics.TASK_DURATION, "_bucket")
    queued = _select(metrics.PHASE_DURATION, "_bucket", phase="queue")
    on_stream = _select(metrics.PHASE_DURATION, "_count", phase="gpu")
    blocked = _sum(f"increase({_select(metrics.BLOCKED_TIME)}[{_RANGE}])", (*_WHO, *_BLOCKER))
    batched = [_rate(_select(metrics.BATCH_SIZE, suffix), *_WHO) for suffix in ("_sum", "_count")]
    slowest = f"histogram_quantile(0.99, {_rate(latency, 'le', *_WHO, window=_RANGE)})"
    return [
        _chart("Throughput", "reqps", _per_second(metrics.TASKS, *_WHO), stacked=True),
        _chart("Failures", "reqps", _per_second(metrics.TASKS, *_WHO, result="failed"), stacked=True),
        _chart("Latency", "s", _percentiles(latency, 50, 95, 99)),
        _chart("Time by phase", "s", _mean_phases(HOST_PHASES, _select(metrics.TASK_DURATION, "_count")), stacked=True),
        _chart("Queue wait", "s", _percentiles(queued, 50, 99)),
        _ranking("Who waited behind whom", blocked, "Waited"),
        _chart("Device time by model", "s", _per_second(metrics.DEVICE_TIME, "model"), stacked=True),
        _chart("Time on the stream", "s", _mean_phases(STREAM_PHASES, on_stream), stacked=True),
        _chart("Queue depth", "short", [_query(_sum(_select(metrics.QUEUE_DEPTH), _WHO), *_WHO)], stacked=True),
        _chart("Busy executors", "short", _per_second(metrics.EXECUTOR_BUSY, *_WHO), stacked=True),
        _chart("Batch size", "short", [_query(" / ".join(batched), *_WHO)]),
        _chart("Telemetry lost", "reqps", _per_second(metrics.DROPPED, "destination")),
        _ranking("Slowest requests", slowest, "p99").span(24),
        _chart("HTTP requests", "reqps", _per_second(metrics.REQUESTS, "action"), stacked=True),
        _chart("HTTP latency", "s", _percentiles(_select(metrics.REQUEST_DURATION, "_bucket"), 50, 99)),
        _chart("Time by cause", "s", _per_second(metrics.CAUSE_TIME, "cause_kind"), stacked=True).span(24),
    ]


def _values_of(name: str) -> str:
    earlier = FILTERS[: FILTERS.index(name)]
    matchers = ", ".join(f'{prometheus_label(label)}=~"${label}"' for label in earlier)
    return f"label_values({metrics.TASKS.prometheus_name}{{{matchers}}}, {prometheus_label(name)})"


def build() -> str:
    description = "Where each task's time went, from gputrace's metrics."
    return grafana.build("prometheus", description, _values_of, ".*", _panels())
