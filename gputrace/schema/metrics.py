"""The metrics: the table behind both ways of serving them, the dashboards and the docs."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from gputrace.schema.attributes import BY_FIELD
from gputrace.schema.token_gaps import GAP_BOUNDS_NS

NONE = "(none)"  # the label of a task that has no model, or no action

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
    "device_uuid": BY_FIELD["device_uuid"].key,
    "hw_id": "hw.id",  # the device's UUID
    "hw_type": "hw.type",
    "throttle_reason": "gputrace.throttle_reason",
}
# The parts of the resource that series repeat, where the process has them, so that queries can filter by them.
ORIGIN_KEYS = {"host": "host.name", "pod": "k8s.pod.name", "version": "service.version"}
LABEL_KEYS |= ORIGIN_KEYS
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

# For each unit that has one, the ending of its name in Prometheus; and for each that has fractions, how many.
_UNIT_ENDINGS = {"s": "_seconds", "1": "_ratio", "By": "_bytes", "W": "_watts", "J": "_joules", "Hz": "_hertz"}
WHOLE = 10**6  # a ratio of 1
_FRACTIONS = {"s": 1e9, "1": WHOLE, "W": 1e3, "J": 1e3}


def prometheus_label(label: str) -> str:
    return LABEL_KEYS[label].replace(".", "_")


class Instrument(NamedTuple):
    """One metric. Its figures are kept as integers, such as nanoseconds and milliwatts, until they are served."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: Literal["s", "{task}", "{request}", "{token}", "{process}", "1", "By", "W", "J", "Hz"]
    labels: tuple[str, ...]
    description: str
    bounds: tuple[int, ...] = ()

    @property
    def prometheus_name(self) -> str:
        unit, kind = _UNIT_ENDINGS.get(self.unit, ""), "_total" if self.kind == "counter" else ""
        return self.name.replace(".", "_") + unit + kind

    @property
    def is_reading(self) -> bool:
        """Whether it describes a whole device, so that the figures of two processes must never be added."""
        return "hw_id" in self.labels

    @property
    def has_origin(self) -> bool:
        """Whether it has the labels in `ORIGIN_KEYS`. OpenTelemetry's metrics and readings keep to their own."""
        return self.name.startswith("gputrace.") and not self.is_reading

    def in_unit(self, figure: int) -> float:
        return figure / _FRACTIONS[self.unit] if self.unit in _FRACTIONS else figure

    def labelled(self, values: Sequence[str], origin: Mapping[str, str]) -> list[tuple[str, str]]:
        """Pair each label with its value. An empty value means that the label is absent."""
        pairs = [*zip(self.labels, values, strict=True), *(origin.items() if self.has_origin else ())]
        return [(label, value) for label, value in pairs if value]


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
STUCK = Instrument("gputrace.stuck.tasks", "gauge", "{task}", _WHO, "Tasks and units that make no progress")
EXECUTOR_BUSY = Instrument("gputrace.executor.busy", "counter", "s", _WHO, "Time that tasks kept executors busy")
DEVICE_TIME = Instrument(
    "gputrace.device.time",
    "counter",
    "s",
    (*_WHO, "device", "device_uuid"),
    "Stream time, with each instant of a stream counted once",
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
STEP_DURATION = Instrument(
    "gputrace.step.duration", "histogram", "s", _WHO, "Time of a training step", DURATION_BOUNDS_NS
)
CAUSE_TIME = Instrument(
    "gputrace.cause.time",
    "counter",
    "s",
    (*_WHO, "cause_kind"),
    "Time of requests, steps and groups, by what it went to",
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
START_TIME = Instrument(
    "gputrace.start.time", "gauge", "s", ("service",), "When these counters were at zero, since the Unix epoch"
)

_GPU = ("service", "hw_id")

GPU_UTILIZATION = Instrument("hw.gpu.utilization", "gauge", "1", _GPU, "Share of the time in which a kernel ran")
GPU_MEMORY_USAGE = Instrument("hw.gpu.memory.usage", "gauge", "By", _GPU, "Device memory in use by all processes")
GPU_MEMORY_LIMIT = Instrument("hw.gpu.memory.limit", "gauge", "By", _GPU, "Size of the device's memory")
GPU_MEMORY_UTILIZATION = Instrument("hw.gpu.memory.utilization", "gauge", "1", _GPU, "Share of that memory in use")
GPU_POWER = Instrument("hw.power", "gauge", "W", (*_GPU, "hw_type"), "Power that the device draws")
GPU_ENERGY = Instrument("hw.energy", "counter", "J", (*_GPU, "hw_type"), "Energy that the device has used")
GPU_CLOCK = Instrument("gputrace.device.clock", "gauge", "Hz", _GPU, "Clock of the device's multiprocessors")
GPU_THROTTLED = Instrument(
    "gputrace.device.throttled", "gauge", "1", (*_GPU, "throttle_reason"), "Share of the last second spent throttled"
)
GPU_PROCESSES = Instrument("gputrace.device.processes", "gauge", "{process}", _GPU, "Processes that use the device")

# All those above, in order.
INSTRUMENTS = {row.name: row for row in list(globals().values()) if isinstance(row, Instrument)}
