"""The metrics: the table behind both ways of serving them, the dashboards and the docs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gputrace.schema.attributes import BY_FIELD
from gputrace.schema.token_gaps import GAP_BOUNDS_NS

NONE = "(none)"  # the label of a task that has no model, or no action
OTHER = "(other)"  # the label that those beyond the limit share

# The attribute key of each label. Those that spans also have are named as they are there.
LABEL_KEYS = {"service": "service.name", "phase": "gputrace.phase", "destination": "gputrace.destination"} | {
    field: BY_FIELD[field].key
    for field in ("model", "action", "result", "device", "blocker_model", "blocker_action", "cause_kind")
}
LABEL_KEYS |= {
    "request_model": "gen_ai.request.model",
    "operation": "gen_ai.operation.name",
    "provider": "gen_ai.provider.name",
    "error_type": "error.type",
}
# OpenTelemetry requires both labels, so a generation whose attributes lack them gets these.
DEFAULT_OPERATION, DEFAULT_PROVIDER = "text_completion", "self_hosted"

DURATION_BOUNDS_NS = (
    *(10**3 * micros for micros in (10, 25, 50, 100, 250, 500)),
    *(10**power * step for power in (4, 5, 6, 7) for step in (100, 150, 200, 300, 500, 750)),
    *(10**9 * seconds for seconds in (10, 20, 30, 60, 120, 300)),
)
BATCH_BOUNDS = tuple(2**power for power in range(11))
# Those that OpenTelemetry advises, in milliseconds.
_GENERATION_BOUNDS = tuple(10 * 2**power for power in range(14))
_FIRST_TOKEN_BOUNDS = (1, 5, 10, 20, 40, 60, 80, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10_000)
_PER_TOKEN_BOUNDS = (10, 25, 50, 75, 100, 150, 200, 300, 400, 500, 750, 1000, 2500)


def prometheus_label(label: str) -> str:
    return LABEL_KEYS[label].replace(".", "_")


class Instrument(NamedTuple):
    """One metric. Its figures are kept as integers, so time is counted in nanoseconds until it is served."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: Literal["s", "{task}", "{request}", "{token}"]
    labels: tuple[str, ...]
    description: str
    bounds: tuple[int, ...] = ()

    @property
    def prometheus_name(self) -> str:
        unit, kind = "_seconds" if self.unit == "s" else "", "_total" if self.kind == "counter" else ""
        return self.name.replace(".", "_") + unit + kind

    def in_unit(self, figure: int) -> float:
        return figure / 1e9 if self.unit == "s" else figure

    def labelled(self, values: Sequence[str]) -> list[tuple[str, str]]:
        """Pair each label with its value. An empty value means that the label is absent."""
        return [(label, value) for label, value in zip(self.labels, values, strict=True) if value]


def _of_gen_ai(name: str, description: str, bounds_ms: tuple[int, ...], *more_labels: str) -> Instrument:
    labels = ("service", "request_model", "operation", "provider", *more_labels)
    return Instrument(name, "histogram", "s", labels, description, tuple(10**6 * bound for bound in bounds_ms))


_WHO = ("service", "model", "action")

TASKS = Instrument("gputrace.tasks", "counter", "{task}", (*_WHO, "result"), "Tasks that ended")
TASK_DURATION = Instrument(
    "gputrace.task.duration", "histogram", "s", _WHO, "Time from enqueued to async-complete", DURATION_BOUNDS_NS
)
PHASE_DURATION = Instrument(
    "gputrace.phase.duration",
    "histogram",
    "s",
    (*_WHO, "phase"),
    "Time that a task spent in a phase",
    DURATION_BOUNDS_NS,
)
QUEUE_DEPTH = Instrument("gputrace.queue.depth", "gauge", "{task}", _WHO, "Tasks that are waiting in a queue")
EXECUTOR_BUSY = Instrument("gputrace.executor.busy", "counter", "s", _WHO, "Time that tasks kept executors busy")
DEVICE_TIME = Instrument(
    "gputrace.device.time", "counter", "s", (*_WHO, "device"), "Stream time, with each instant of a stream counted once"
)
BATCH_SIZE = Instrument(
    "gputrace.batch.size", "histogram", "{task}", _WHO, "Size of the batch that each batched task ran in", BATCH_BOUNDS
)
BLOCKED_TIME = Instrument(
    "gputrace.blocked.time",
    "counter",
    "s",
    (*_WHO, "blocker_model", "blocker_action"),
    "Time that tasks spent behind what each waited behind longest",
)
REQUESTS = Instrument("gputrace.requests", "counter", "{request}", (*_WHO, "result"), "Requests that ended")
REQUEST_DURATION = Instrument(
    "gputrace.request.duration", "histogram", "s", _WHO, "Time from arrival to the last byte", DURATION_BOUNDS_NS
)
CAUSE_TIME = Instrument(
    "gputrace.cause.time", "counter", "s", (*_WHO, "cause_kind"), "Time of requests and groups, by what it went to"
)
OUTPUT_TOKENS = Instrument("gputrace.output.tokens", "counter", "{token}", _WHO, "Tokens of the generations that ended")
TOKEN_GAP = Instrument(
    "gputrace.token.gap", "histogram", "s", _WHO, "Each gap between the tokens of a generation", GAP_BOUNDS_NS
)
ITERATION_SIZE = Instrument(
    "gputrace.iteration.batch.size", "histogram", "{task}", _WHO, "Tasks in each iteration of an engine", BATCH_BOUNDS
)
GENERATION_DURATION = _of_gen_ai(
    "gen_ai.server.request.duration", "Time from a generation's arrival to its end", _GENERATION_BOUNDS, "error_type"
)
FIRST_TOKEN = _of_gen_ai(
    "gen_ai.server.time_to_first_token", "Time to the first token of a successful generation", _FIRST_TOKEN_BOUNDS
)
TIME_PER_TOKEN = _of_gen_ai(
    "gen_ai.server.time_per_output_token",
    "Mean time for each token after the first of a successful generation",
    _PER_TOKEN_BOUNDS,
)
DROPPED = Instrument(
    "gputrace.dropped", "counter", "{task}", ("service", "destination"), "Tasks that a destination never got"
)

# All those above, in order.
INSTRUMENTS = {row.name: row for row in list(globals().values()) if isinstance(row, Instrument)}
