"""Grafana's dashboard on Prometheus. Metrics count every task, so nothing here is weighted."""

from typing import Any

from grafana_foundation_sdk.builders import prometheus
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from gputrace.schema import metrics
from gputrace.schema.metrics import ORIGIN_KEYS, Instrument, prometheus_label
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES

from . import filters, grafana, promql
from .grafana import PanelRow, TableColumn
from .promql import Lookback, total
from .span_sections import PANELS

_WHO = ("model", "action")
_STEP = Lookback("$__rate_interval", "($__rate_interval_ms / 1000)")
_RANGE = Lookback("$__range", "$__range_s")
_BUCKETED = "interpolated within the histogram's buckets"
_EXEMPLARS = "Each dot is an exported trace."
_FILTER_OF = {name: name for name in filters.LABELLED} | {"device_uuid": "gpu", "hw_id": "gpu"}
_OF_UNITS = (metrics.REQUESTS, metrics.REQUEST_DURATION, metrics.CAUSE_TIME, metrics.STEP_DURATION)
_COLUMNS = {
    "model": "Model",
    "action": "Action",
    "cause_kind": "Cause",
    "blocker_model": "Behind model",
    "blocker_action": "Behind action",
}

# A panel that the dashboards of spans have too takes their description, unless it has one here.
_DESCRIPTIONS = {panel.title: panel.description for panel in PANELS} | {
    "Requests": "Requests that ended each second.",
    "Failed requests": "The share of each route's requests that failed.",
    "Request latency": f"From a request's arrival to its last byte, {_BUCKETED}. {_EXEMPLARS}",
    "Time by cause": "Seconds of requests and outermost groups each second, by what they went to.",
    "Where requests' time went": "Over the whole time range. Under 20 ms, a request has only work and unknown.",
    "Slowest routes": "The p99 over the whole time range. The dots on Request latency are single requests.",
    "Throughput": "Tasks that ended each second, whatever the sample rate.",
    "Failures": "Tasks that failed each second.",
    "Latency": f"From enqueued to async-complete, {_BUCKETED}. {_EXEMPLARS}",
    "Queue wait": f"From enqueued to dequeued, {_BUCKETED}. {_EXEMPLARS}",
    "Queue depth": "Tasks that were enqueued and not yet dequeued, at each scrape.",
    "Busy executors": "How many executors the tasks kept busy, on average.",
    "Telemetry lost": "Tasks a second that a destination never got. The counts on this dashboard still include them.",
    "Slowest tasks": "The p99 over the whole time range. The dots on Latency are single tasks.",
    "Stuck work": "Tasks, requests and steps that make no progress. The dashboards of spans say at which line.",
    "Programs that report": "Scraped ports, or processes that push. It tells a program that is gone from an idle one.",
    "Time to first token": f"From arrival, for generations that succeeded, {_BUCKETED}. {_EXEMPLARS}",
    "Gap between tokens": f"Over every gap of the generations that ended, {_BUCKETED}. {_EXEMPLARS}",
    "Output tokens": "Tokens a second, counted when their generation ends.",
    "Time per output token": f"Each generation's mean after its first token, {_BUCKETED}. A mean hides a stall.",
    "Generation latency": f"From arrival to the end, {_BUCKETED}. {_EXEMPLARS}",
    "Step time": f"Over all ranks, {_BUCKETED}. {_EXEMPLARS}",
    "Step time by cause": "Where the average step's time went.",
    "GPU memory": "What all processes use, and the device's size.",
    "GPU memory in use": "The share of the device's memory that all processes use.",
    "Throttling": "The share of the second before each scrape for which the clocks were held down, for each reason.",
    "Power": "The draw at each scrape, and the mean from the device's count of energy, which misses no peak.",
}


def _select(instrument: Instrument, suffix: str = "", **patterns: str) -> str:
    """The series that the filters choose. The model and action filters list those of tasks, so units ignore them."""
    names = [*instrument.labels, *(ORIGIN_KEYS if instrument.has_origin else ())]
    ignored = (
        _WHO if instrument in (*_OF_UNITS, metrics.STUCK) else ("action",) * (instrument is metrics.ITERATION_SIZE)
    )
    chosen = {name: f"${_FILTER_OF[name]}" for name in names if name in _FILTER_OF and name not in ignored}
    return promql.select(instrument, suffix, **chosen, **patterns)


def _from_chosen_origin(instrument: Instrument, expression: str, lookback: Lookback = _STEP) -> str:
    """A metric with no host, pod or version is filtered by the start time from the same target, which has them."""
    if instrument.has_origin:
        return expression
    return f"{expression} and {promql.SAME_TARGET} last_over_time({_select(metrics.START_TIME)}[{lookback.duration}])"


def _gained(instrument: Instrument, suffix: str = "", lookback: Lookback = _STEP, **patterns: str) -> str:
    return _from_chosen_origin(instrument, promql.gained(_select(instrument, suffix, **patterns), lookback), lookback)


def _query(expression: str, *legend: str, suffix: str = "") -> Any:
    words = [*(f"{{{{{prometheus_label(label)}}}}}" for label in legend), suffix]
    return prometheus.Dataquery().expr(expression).legend_format(" ".join(words).strip()).range()


def _chart(title: str, unit: str, *queries: Any, stacked: bool = False) -> Any:
    return grafana.chart(title, _DESCRIPTIONS[title], unit, queries, stacked=stacked)


def _rates(title: str, unit: str, gains: str, *by: str) -> Any:
    return _chart(title, unit, _query(promql.per_second(gains, _STEP, *by), *by), stacked=True)


def _percentiles(title: str, histogram: Instrument, by: tuple[str, ...], *ranks: int, **patterns: str) -> Any:
    gains = _gained(histogram, "_bucket", _STEP, **patterns)
    queries = [_query(promql.percentile(rank, gains, *by), *by, suffix=f"p{rank}") for rank in ranks]
    queries[0].exemplar(_EXEMPLARS in _DESCRIPTIONS[title])  # Grafana asks only for those of a metric's first query
    return _chart(title, "s", *queries)


def _mean(title: str, histogram: Instrument) -> Any:
    means = " / ".join(total(_gained(histogram, suffix), *_WHO) for suffix in ("_sum", "_count"))
    return _chart(title, "short", _query(means, *_WHO))


def _mean_phases(title: str, phases: tuple[str, ...], tasks: str) -> Any:
    # A query for each, so that they stack in the order in which they happen.
    sums = {phase: total(_gained(metrics.PHASE_DURATION, "_sum", phase=phase)) for phase in phases}
    queries = [_query(f"{seconds} / {total(tasks)}", suffix=phase) for phase, seconds in sums.items()]
    return _chart(title, "s", *queries, stacked=True)


def _ranking(title: str, seconds: str, by: tuple[str, ...], value: str) -> Any:
    query = prometheus.Dataquery().expr(f"topk(20, {seconds} > 0)").instant().format(PromQueryFormat.TABLE)
    columns = [
        *(TableColumn(prometheus_label(label), _COLUMNS[label]) for label in by),
        TableColumn("Value", value, "s"),
    ]
    return grafana.listing(title, _DESCRIPTIONS[title], query, columns, value)


def _slowest(title: str, histogram: Instrument, *by: str) -> Any:
    return _ranking(title, promql.percentile(99, _gained(histogram, "_bucket", _RANGE), *by), by, "p99")


def _cause_time(operator: str, lookback: Lookback) -> str:
    """The time of steps with `and`, and that of other units with `unless`. One counter has both."""
    steps = f"last_over_time({_select(metrics.STEP_DURATION, '_count')}[{lookback.duration}])"
    same_unit = promql.labels(("service", *_WHO))
    return f"{_gained(metrics.CAUSE_TIME, '', lookback)} {operator} on ({same_unit}) {steps}"


def _requests() -> list[Any]:
    failed, ended = (total(_gained(metrics.REQUESTS, result=result), "action") for result in ("failed", ".*"))
    by_cause = ("action", "cause_kind")
    return [
        _rates("Requests", "reqps", _gained(metrics.REQUESTS), "action"),
        _chart("Failed requests", "percentunit", _query(f"{failed} / {ended}", "action")),
        _percentiles("Request latency", metrics.REQUEST_DURATION, ("action",), 50, 99),
        _rates("Time by cause", "s", _cause_time("unless", _STEP), "cause_kind"),
        _ranking("Where requests' time went", total(_cause_time("unless", _RANGE), *by_cause), by_cause, "Time"),
        _slowest("Slowest routes", metrics.REQUEST_DURATION, "action"),
    ]


def _tasks() -> list[Any]:
    pairs = (*_WHO, "blocker_model", "blocker_action")
    return [
        _rates("Throughput", "reqps", _gained(metrics.TASKS), *_WHO),
        _rates("Failures", "reqps", _gained(metrics.TASKS, result="failed"), *_WHO),
        _percentiles("Latency", metrics.TASK_DURATION, _WHO, 50, 95, 99),
        _mean_phases("Time by phase", HOST_PHASES, _gained(metrics.TASK_DURATION, "_count")),
        _percentiles("Queue wait", metrics.PHASE_DURATION, _WHO, 50, 99, phase="queue"),
        _ranking("Who waited behind whom", total(_gained(metrics.BLOCKED_TIME, "", _RANGE), *pairs), pairs, "Waited"),
        _rates("Device time by model", "s", _gained(metrics.DEVICE_TIME), "model"),
        _mean_phases("Time on the stream", STREAM_PHASES, _gained(metrics.PHASE_DURATION, "_count", phase="gpu")),
        _chart("Queue depth", "short", _query(total(_select(metrics.QUEUE_DEPTH), *_WHO), *_WHO), stacked=True),
        _rates("Busy executors", "short", _gained(metrics.EXECUTOR_BUSY), *_WHO),
        _mean("Batch size", metrics.BATCH_SIZE),
        _rates("Telemetry lost", "reqps", _gained(metrics.DROPPED), "destination"),
        _slowest("Slowest tasks", metrics.TASK_DURATION, *_WHO).span(24),
    ]


def _stuck() -> list[Any]:
    stuck, by = _select(metrics.STUCK), ("host", *_WHO)
    most = f"max_over_time({stuck}[$__interval]) or {stuck}"  # over days, a hang can fall between two points
    service, alive = promql.labels(("service",)), promql.signs_of_life(**_chosen(filters.ORIGIN))
    reporting = f"count by ({service}) (count by ({service}, job, instance) ({alive}))"
    return [
        _chart("Stuck work", "short", _query(f"{total(most, *by)}", *by), stacked=True),
        _chart("Programs that report", "short", _query(reporting, "service"), stacked=True),
    ]


def _generation() -> list[Any]:
    return [
        _percentiles("Time to first token", metrics.FIRST_TOKEN, ("request_model",), 50, 99),
        _percentiles("Gap between tokens", metrics.TOKEN_GAP, _WHO, 50, 99),
        _rates("Output tokens", "suffix:tokens/s", _gained(metrics.OUTPUT_TOKENS), *_WHO),
        _mean("Iteration size", metrics.ITERATION_SIZE),
        _percentiles("Time per output token", metrics.TIME_PER_TOKEN, ("request_model",), 50, 99),
        _percentiles("Generation latency", metrics.GENERATION_DURATION, ("request_model",), 50, 99),
    ]


def _training() -> list[Any]:
    steps = total(_gained(metrics.STEP_DURATION, "_count"))
    mean = f"{total(_cause_time('and', _STEP), 'cause_kind')} / scalar({steps})"
    return [
        _percentiles("Step time", metrics.STEP_DURATION, _WHO, 50, 99),
        _chart("Step time by cause", "s", _query(mean, "cause_kind"), stacked=True),
    ]


def _reading(instrument: Instrument, *more_labels: str, suffix: str = "") -> Any:
    """Each process on a GPU reads the whole of it, so nothing here is a sum."""
    series, by = _select(instrument), ("hw_id", *more_labels)
    if instrument.kind == "counter":  # its first value is the driver's total, and no gain
        series = f"rate({series}[{_STEP.duration}])"
    return _query(f"max by ({promql.labels(by)}) ({_from_chosen_origin(instrument, series)})", *by, suffix=suffix)


def _devices() -> list[Any]:
    used, size = _reading(metrics.GPU_MEMORY_USAGE, suffix="used"), _reading(metrics.GPU_MEMORY_LIMIT, suffix="size")
    return [
        _chart("GPU utilisation", "percentunit", _reading(metrics.GPU_UTILIZATION)),
        _chart("Throttling", "percentunit", _reading(metrics.GPU_THROTTLED, "throttle_reason")),
        _chart("GPU memory", "bytes", used, size),
        _chart("GPU memory in use", "percentunit", _reading(metrics.GPU_MEMORY_UTILIZATION)),
        _chart("Clock", "hertz", _reading(metrics.GPU_CLOCK)).span(8),
        _chart("Power", "watt", _reading(metrics.GPU_POWER), _reading(metrics.GPU_ENERGY, suffix="mean")).span(8),
        _chart("Processes on the GPU", "short", _reading(metrics.GPU_PROCESSES)).span(8),
    ]


def _chosen(names: tuple[str, ...]) -> dict[str, str]:
    return {name: f"${name}" for name in names}


def _values_of(name: str) -> str:
    earlier = _chosen(filters.before(name))
    if name in filters.ORIGIN:
        return f"label_values({promql.signs_of_life(**earlier)}, {prometheus_label(name)})"
    if name != "gpu":
        return f"label_values({promql.select(metrics.TASKS, **earlier)}, {prometheus_label(name)})"
    # A program may have only device times or only readings, which name the GPU by different labels.
    timed = f"last_over_time({promql.select(metrics.DEVICE_TIME, **earlier)}[{_RANGE.duration}])"
    read = f"last_over_time({promql.select(metrics.GPU_MEMORY_LIMIT, service='$service')}[{_RANGE.duration}])"
    uuid, hw_id = prometheus_label("device_uuid"), prometheus_label("hw_id")
    renamed = f'label_replace({timed}, "{hw_id}", "$1", "{uuid}", "(.*)")'
    return (
        f"query_result(count by ({hw_id}) ({renamed} or {_from_chosen_origin(metrics.GPU_MEMORY_LIMIT, read, _RANGE)}))"
    )


def build() -> str:
    rows = [
        *(PanelRow("Requests", _requests(), collapsed=False), PanelRow("Tasks", _tasks(), collapsed=False)),
        *(PanelRow("Stuck work", _stuck()), PanelRow("Generation", _generation())),
        *(PanelRow("Training", _training()), PanelRow("Device health", _devices())),
    ]
    board = grafana.frame("prometheus", "Where the time went, from gputrace's metrics.", _values_of, ".*")
    return grafana.to_json("prometheus", board, rows)
