"""The panels of the dashboards that read spans."""

from gputrace.schema.record import HOST_PHASES, STREAM_PHASES, THROTTLE_REASONS

from .filters import FILTERS, LABELLED, ORIGIN
from .panels import Breakdown, Measure, Panel, Section, path

# Grafana cannot rank a table's groups by a script's value, so such a table fetches as many as metrics have labels for.
_ALL = 200
_LARGEST_CAUSE = "A span of 20 ms or more names its largest cause, and only that cause's time is added up."


def _spans(kind: str, *with_fields: str) -> str:
    return " AND ".join([f"{path('kind')}:{kind}", *(f"_exists_:{path(field)}" for field in with_fields)])


def _rate(title: str, description: str, query: str, noun: str, filters: tuple[str, ...] = FILTERS) -> Panel:
    count = Measure(f"{noun}s", "count", unit="tasks/s")
    return Panel(title, description, "stacked", query, (Breakdown("name", noun),), (count,), filters)


def _failed(kind: str) -> str:
    return f"{_spans(kind)} AND {path('result')}:failed"


def _percentiles(
    title: str, what: str, kind: str, field: str, *ranks: int, filters: tuple[str, ...] = FILTERS
) -> Panel:
    # Percentiles take no weight. They are right for a fair sample: one rate, and no span that was kept for a reason.
    # What Triton refused took no time, and would make an overloaded model look fast.
    return Panel(
        title,
        f"{what} Only sampled spans count: those kept for being slow or failed would inflate the tail.",
        "lines",
        f"{_spans(kind, field)} AND NOT _exists_:{path('kept')} AND NOT {path('error_type')}:refused",
        (Breakdown("name", kind.capitalize()),),
        tuple(Measure(f"p{rank}", "percentile", field, percentile=rank) for rank in ranks),
        filters,
    )


def _by_cause(title: str, kind: str) -> Panel:
    description = f"Seconds of {kind}s each second, by what they went to. {_LARGEST_CAUSE}"
    by, time = Breakdown("cause_kind", "Cause"), Measure("Time", "sum", "cause_ns", "ns/s")
    return Panel(title, description, "stacked", _spans(kind, "cause_ns"), (by,), (time,), ORIGIN)


def _one_span_of_each_trace(noun: str) -> tuple[Breakdown, ...]:
    return Breakdown("trace_id", "Trace"), Breakdown("span_id", "Span", 1), Breakdown("name", noun, 1)


def _cause(size: int) -> tuple[Breakdown, ...]:
    labels = {"cause_kind": "Cause", "cause_name": "Of", "cause_where": "Where"}
    return tuple(Breakdown(field, label, size) for field, label in labels.items())


_TOTAL_AND_CAUSE = Measure("Total", "max", "total_ns"), Measure("Cause's time", "max", "cause_ns")

_REQUESTS = (
    _rate("Requests", "Requests a second, by when they arrived.", _spans("request"), "Request", ORIGIN),
    _rate(
        "Failed requests",
        "Failed requests a second. With keep_errors this is exact at any sample rate.",
        _failed("request"),
        "Request",
        ORIGIN,
    ),
    _percentiles("Request latency", "From arrival to the last byte.", "request", "total_ns", 50, 99, filters=ORIGIN),
    _by_cause("Time by cause", "request"),
    Panel(
        "Why requests were slow",
        f"{_LARGEST_CAUSE} Longest includes the requests that keep_slow kept, which add nothing to the sum.",
        "table",
        _spans("request", "cause_ns"),
        (Breakdown("name", "Request", _ALL), *_cause(_ALL)),
        (Measure("Time", "sum", "cause_ns"), Measure("Longest", "max", "cause_ns")),
        ORIGIN,
    ),
    Panel(
        "Slowest requests",
        "Each with its largest cause, and including those that keep_slow kept.",
        "table",
        _spans("request"),
        (*_one_span_of_each_trace("Request"), *_cause(1)),
        _TOTAL_AND_CAUSE,
        ORIGIN,
    ),
)

_TASKS = (
    _rate("Throughput", "Tasks a second, by when they were enqueued.", _spans("task"), "Task"),
    _rate(
        "Failures", "Failed tasks a second. With keep_errors this is exact at any sample rate.", _failed("task"), "Task"
    ),
    _percentiles("Latency", "From enqueued to async-complete.", "task", "total_ns", 50, 95, 99),
    Panel(
        "Time by phase",
        "Where the average task's time went on the host. The four phases add up to its latency.",
        "stacked",
        _spans("task"),
        (),
        tuple(Measure(phase, "mean", f"{phase}_ns") for phase in HOST_PHASES),
    ),
    _percentiles("Queue wait", "From enqueued to dequeued.", "task", "queue_ns", 50, 99),
    Panel(
        "Who waited behind whom",
        "Each task that waited 1 ms or more names what it waited behind longest. This adds up that time.",
        "table",
        _spans("task", "blocker_ns"),
        (
            Breakdown("name", "Task", _ALL),
            Breakdown("blocker_model", "Behind model", _ALL),
            Breakdown("blocker_action", "Behind action", _ALL),
        ),
        (Measure("Waited", "sum", "blocker_ns"),),
    ),
    Panel(
        "Device time by model",
        "Stream time for each second that passes, with batches counted once. It includes the gaps between kernels.",
        "stacked",
        _spans("task", "gpu_share_ns"),
        (Breakdown("model", "Model"),),
        (Measure("Device time", "sum", "gpu_share_ns", "ns/s"),),
    ),
    Panel(
        "Time on the stream",
        "For the average task with device times: its wait behind earlier work on its stream, then its own work.",
        "stacked",
        _spans("task", "gpu_ns"),
        (),
        tuple(Measure(phase, "mean", f"{phase}_ns") for phase in STREAM_PHASES),
    ),
    Panel(
        "Batch size",
        "The size of the batch that the average batched task ran in.",
        "lines",
        _spans("task", "batch_size"),
        (Breakdown("name", "Task"),),
        (Measure("Batch size", "mean", "batch_size", "number"),),
    ),
    Panel(
        "Telemetry lost",
        "Tasks that gputrace could not deliver here, by reason.",
        "stacked",
        _spans("loss"),
        (Breakdown("action", "Reason"),),
        (Measure("Tasks", "plain_sum", "dropped", "number"),),
        ORIGIN,
        is_sampled=False,
    ),
    Panel(
        "Slowest tasks",
        "The slowest task of each of the slowest traces, including those that keep_slow kept.",
        "table",
        _spans("task"),
        _one_span_of_each_trace("Task"),
        tuple(Measure(phase, "max", f"{phase}_ns") for phase in ("total", *HOST_PHASES, *STREAM_PHASES)),
    ),
)

_SEEN, _AGE = Measure("Last seen", "max", "end", "date"), Measure("Age then", "max", "total_ns")
_STUCK = (
    Panel(
        "Stuck work",
        "Work that made no progress. It is reported every 20 s, so what was last seen minutes ago is no longer stuck.",
        "table",
        _spans("open", "stuck_on"),
        (
            Breakdown("trace_id", "Trace", _ALL),
            *(Breakdown("host", "Host", 5), Breakdown("name", "Work", 5), Breakdown("stuck_on", "Stuck on", 2)),
            *(Breakdown("open_phase", "Phase", 5), Breakdown("open_where", "Where", 5)),
        ),
        (_SEEN, _AGE, Measure("Most alike", "max", "open_count", "number")),
        ORIGIN,
        is_sampled=False,
    ),
    Panel(
        "Waiting behind it",
        "What waited while work was stuck, by the trace of the oldest that waited.",
        "table",
        f"{_spans('open')} AND NOT _exists_:{path('stuck_on')} AND {path('open_count')}:>0",
        (
            Breakdown("trace_id", "Trace", _ALL),
            *(Breakdown("host", "Host", 5), Breakdown("name", "Work", 5), Breakdown("open_phase", "Phase", 5)),
        ),
        (_SEEN, _AGE, Measure("Most waiting", "max", "open_count", "number")),
        ORIGIN,
        is_sampled=False,
    ),
)

_GENERATION = (
    _percentiles("Time to first token", "From arrival.", "task", "first_token_ns", 50, 99, filters=LABELLED),
    Panel(
        "Longest gap between tokens",
        "Of any exported generation, by when it arrived. The dashboard of metrics has percentiles over every gap.",
        "lines",
        _spans("task", "token_gap_max_ns"),
        (Breakdown("name", "Task"),),
        (Measure("Longest gap", "max", "token_gap_max_ns"),),
        LABELLED,
    ),
    Panel(
        "Output tokens",
        "Tokens a second, by when their generation arrived. One that has not ended is not here yet.",
        "stacked",
        _spans("task", "output_tokens"),
        (Breakdown("name", "Task"),),
        (Measure("Tokens", "sum", "output_tokens", "tokens/s"),),
        LABELLED,
    ),
    Panel(
        "Iteration size",
        "The number of generations in the average iteration.",
        "lines",
        _spans("iteration", "batch_size"),
        (Breakdown("name", "Iteration"),),
        (Measure("Generations", "mean", "batch_size", "number"),),
        (*ORIGIN, "model"),
    ),
    Panel(
        "Longest stalls",
        "The generations with the longest gap between two tokens.",
        "table",
        _spans("task", "token_gap_max_ns"),
        _one_span_of_each_trace("Task"),
        (
            *(Measure("Longest gap", "max", "token_gap_max_ns"), Measure("First token", "max", "first_token_ns")),
            *(Measure("Total", "max", "total_ns"), Measure("Tokens", "max", "output_tokens", "number")),
        ),
        LABELLED,
    ),
)

_TRAINING = (
    _percentiles("Step time", "Over all ranks.", "step", "total_ns", 50, 99, filters=ORIGIN),
    _by_cause("Step time by cause", "step"),
    Panel(
        "Slowest steps",
        "Each with its largest cause. A rank that waits in a collective is the victim of another.",
        "table",
        _spans("step"),
        (*_one_span_of_each_trace("Loop"), *_cause(1)),
        (*_TOTAL_AND_CAUSE, Measure("Step", "max", "step_number", "number"), Measure("Rank", "max", "rank", "number")),
        ORIGIN,
    ),
)


def _readings(title: str, description: str, *measures: Measure) -> Panel:
    # Each process on a GPU reads the whole of it, so nothing here is a sum.
    query, by = _spans("device", measures[0].field), (Breakdown("gpu", "GPU"),)
    return Panel(title, description, "lines", query, by, measures, (*ORIGIN, "gpu"), is_sampled=False)


_DEVICES = (
    _readings(
        "GPU utilisation",
        "The share of the time in which a kernel of any process ran.",
        Measure("Utilisation", "plain_mean", "utilization_percent", "percent"),
    ),
    _readings(
        "GPU memory",
        "The most that all processes used, and the device's size.",
        Measure("used", "max", "memory_used_bytes", "bytes"),
        Measure("size", "max", "memory_total_bytes", "bytes"),
    ),
    _readings(
        "Throttling",
        "The share of the time for which the clocks were held down, for each reason.",
        *(Measure(reason, "share", f"throttled_{reason}_ns", "share") for reason in THROTTLE_REASONS),
    ),
    _readings("Clock", "The multiprocessors' clock.", Measure("Clock", "plain_mean", "clock_mhz", "MHz")),
    _readings("Power", "What the device drew.", Measure("Power", "plain_mean", "power_mw", "mW")),
    _readings(
        "Processes on the GPU",
        "Processes with a context on it, yours among them.",
        Measure("Processes", "max", "device_processes", "number"),
    ),
)

SECTIONS = (
    Section("Requests", _REQUESTS, optional=False),
    Section("Tasks", _TASKS, optional=False),
    Section("Stuck work", _STUCK, since="7d"),  # an open span is dated by the start of its work, however long ago
    Section("Generation", _GENERATION),
    Section("Training", _TRAINING),
    Section("Device health", _DEVICES),
)
PANELS = tuple(panel for section in SECTIONS for panel in section.panels)
