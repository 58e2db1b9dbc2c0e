"""The panels of the two dashboards that read spans: Grafana's on Elasticsearch, and Kibana's."""

from typing import Literal, NamedTuple

from gputrace.schema.attributes import BY_FIELD
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES

INDEX_PATTERN = "traces-gputrace-*"
TIME = "@timestamp"
FILTERS = ("service", "model", "action")

# What a document has beside the attributes.
_DOCUMENT_FIELDS = {
    "service": "service.name",
    "name": "name",
    "trace_id": "trace_id",
    "span_id": "span_id",
    "total_ns": "gputrace.total_ns",
}


def path(field: str) -> str:
    """Where a document keeps a field of `Record`."""
    return _DOCUMENT_FIELDS.get(field) or BY_FIELD[field].key


class Measure(NamedTuple):
    """One figure of a panel. `count`, `sum` and `mean` are weighted. In a `mean`, a task without the field adds 0."""

    label: str
    operation: Literal["count", "sum", "mean", "plain_sum", "max", "percentile"]
    field: str = "weight"
    percentile: int = 0


class Breakdown(NamedTuple):
    field: str
    label: str
    size: int = 20  # the most series or rows


class Panel(NamedTuple):
    title: str
    description: str
    shape: Literal["lines", "stacked", "table"]
    unit: Literal["ns", "tasks", "tasks/s", "ns/s"]
    query: str  # Lucene's syntax
    by: tuple[Breakdown, ...]
    measures: tuple[Measure, ...]
    filters: tuple[str, ...] = FILTERS


def _tasks(*with_fields: str) -> str:
    return " AND ".join([f"{path('kind')}:task", *(f"_exists_:{path(field)}" for field in with_fields)])


def _percentiles(title: str, what: str, field: str, *ranks: int) -> Panel:
    # Percentiles take no weight. They are right for a fair sample: one rate, and no task that was kept for a reason.
    return Panel(
        title,
        f"{what} Only sampled tasks count: those kept for being slow or failed would inflate the tail.",
        "lines",
        "ns",
        f"{_tasks(field)} AND NOT _exists_:{path('kept')}",
        _BY_TASK,
        tuple(Measure(f"p{rank}", "percentile", field, rank) for rank in ranks),
    )


_BY_TASK = (Breakdown("name", "Task"),)  # "{action} {model}", which every span has
_COUNT = (Measure("Tasks", "count"),)

PANELS = (
    Panel(
        "Throughput",
        "Tasks a second, by when they were enqueued. Under sampling each counts by its weight.",
        "stacked",
        "tasks/s",
        _tasks(),
        _BY_TASK,
        _COUNT,
    ),
    Panel(
        "Failures",
        "Failed tasks a second. With keep_errors this is exact at any sample rate.",
        "stacked",
        "tasks/s",
        f"{_tasks()} AND {path('result')}:failed",
        _BY_TASK,
        _COUNT,
    ),
    _percentiles("Latency", "From enqueued to async-complete.", "total_ns", 50, 95, 99),
    Panel(
        "Time by phase",
        "Where the average task's time went on the host. The four phases add up to its latency.",
        "stacked",
        "ns",
        _tasks(),
        (),
        tuple(Measure(phase, "mean", f"{phase}_ns") for phase in HOST_PHASES),
    ),
    _percentiles("Queue wait", "From enqueued to dequeued.", "queue_ns", 50, 99),
    Panel(
        "Who waited behind whom",
        "Each task that waited 1 ms or more names what it waited behind longest. This adds up that time.",
        "table",
        "ns",
        _tasks("blocker_ns"),
        (*_BY_TASK, Breakdown("blocker_model", "Behind model"), Breakdown("blocker_action", "Behind action")),
        (Measure("Waited", "sum", "blocker_ns"),),
    ),
    Panel(
        "Device time by model",
        "Stream time for each second that passes, with batches counted once. It includes the gaps between kernels.",
        "stacked",
        "ns/s",
        _tasks("gpu_share_ns"),
        (Breakdown("model", "Model"),),
        (Measure("Device time", "sum", "gpu_share_ns"),),
    ),
    Panel(
        "Time on the stream",
        "For the average task with device times: its wait behind earlier work on its stream, then its own work.",
        "stacked",
        "ns",
        _tasks("gpu_ns"),
        (),
        tuple(Measure(phase, "mean", f"{phase}_ns") for phase in STREAM_PHASES),
    ),
    Panel(
        "Batch size",
        "The size of the batch that the average batched task ran in.",
        "lines",
        "tasks",
        _tasks("batch_size"),
        _BY_TASK,
        (Measure("Batch size", "mean", "batch_size"),),
    ),
    Panel(
        "Telemetry lost",
        "Tasks that gputrace could not deliver here, by reason. A loss has no model: in Kibana, clear that filter "
        "and the action's to see it.",
        "stacked",
        "tasks",
        f"{path('kind')}:loss",
        (Breakdown("action", "Reason"),),
        (Measure("Tasks", "plain_sum", "dropped"),),
        filters=("service",),
    ),
    Panel(
        "Slowest requests",
        "The slowest task of each of the slowest traces, including those that keep_slow kept.",
        "table",
        "ns",
        _tasks(),
        (Breakdown("trace_id", "Trace"), Breakdown("span_id", "Span", 1), Breakdown("name", "Task", 1)),
        tuple(Measure(phase, "max", f"{phase}_ns") for phase in ("total", *HOST_PHASES, *STREAM_PHASES)),
    ),
)
