"""The one type that every reader produces and every exporter and analysis consumes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Scalar: TypeAlias = str | bool | int | float
AttributeValue: TypeAlias = Scalar | tuple[Scalar, ...]
Attributes: TypeAlias = Mapping[str, AttributeValue]
Kind: TypeAlias = Literal[
    "task", "batch", "group", "phase", "loss", "hidden", "request", "iteration", "step", "part", "remainder",
    "device", "open",
]  # fmt: skip
Result: TypeAlias = Literal["ok", "failed", "cancelled", "abandoned", "unknown"]

OTHER = "(other)"  # the label that stands for all those beyond a cap
HOST_PHASES = ("queue", "prepare", "exec", "async")
STREAM_PHASES = ("gpu_wait", "gpu")
RECORDINGS = ("file:", "ndjson:")  # the destinations that a report reads, which alone are given `hidden` spans
TAKES_READINGS = (*RECORDINGS, "elasticsearch:")  # those given `device` spans, which would litter a store of traces
READING_INTERVAL_S, STALE_READING_NS = 1.0, 5 * 10**9
THROTTLE_REASONS = ("power", "heat", "hardware")  # each has a field `throttled_{reason}_ns`


class Mark(NamedTuple):
    """A named instant in a task, in nanoseconds since the Unix epoch."""

    name: str
    time_ns: int


class Link(NamedTuple):
    """Another span: the `batch` that ran this task, a `member` of this batch, or a task that this one ran `after`."""

    trace_id: str
    span_id: str
    relation: Literal["batch", "member", "after"]


@dataclass(slots=True)
class Record:
    """One finished span. What was not measured is `None`.

    Text is valid Unicode, integers fit 64 bits, floats are finite, and a tuple holds one type, so that no exporter
    needs to check. Destinations share records: treat them as read-only. Build them by keyword.
    """

    trace_id: str  # 32 lower-case hex digits
    span_id: str  # 16 of them
    start_ns: int  # since the Unix epoch
    end_ns: int
    resource: Attributes = field(default_factory=dict)  # one object for all the records of a process
    kind: Kind = "task"
    model: str | None = None
    action: str | None = None
    model_version: str | None = None
    function: str | None = None
    executor: str | None = None
    pool: str | None = None
    thread_id: int | None = None
    holds_executor: bool | None = None
    result: Result = "ok"
    weight: float | None = None
    trace_state: str = ""
    queue_ns: int | None = None
    prepare_ns: int | None = None
    exec_ns: int | None = None
    async_ns: int | None = None
    attributes: Attributes = field(default_factory=dict)  # the user's own
    parent_span_id: str | None = None
    action_id: str | None = None
    size: int | None = None
    batch_size: int | None = None
    gpu_wait_ns: int | None = None
    gpu_ns: int | None = None
    gpu_share_ns: int | None = None
    device: str | None = None
    device_uuid: str | None = None
    stream: str | None = None
    blocker_model: str | None = None
    blocker_action: str | None = None
    blocker_ns: int | None = None
    kept: Literal["error", "slow", "blocker"] | None = None
    queue_inferred: bool | None = None
    gpu_overlapped: bool | None = None
    dropped: int | None = None
    error_type: str | None = None
    error_message: str | None = None
    error_stack: str | None = None
    marks: tuple[Mark, ...] = ()
    links: tuple[Link, ...] = ()
    random_trace_id: bool | None = None  # true if the trace arrived with W3C's random flag
    causes: str | None = None  # what all its time went to, in the text of `schema.causes`
    cause_kind: str | None = None  # this and the next three are its largest cause, if it was slow
    cause_name: str | None = None
    cause_where: str | None = None
    cause_ns: int | None = None
    joined: bool | None = None  # true on a request for which the program has a server span of its own
    iterations: int | None = None  # this and the next five are a generation's
    output_tokens: int | None = None
    first_token_ns: int | None = None  # from its start
    token_gap_max_ns: int | None = None
    token_gaps: str | None = None  # every gap, in the text of `schema.token_gaps`
    iteration_periods: str | None = None  # when it took part, in the text of `schema.iteration_periods`
    prefill_tasks: int | None = None  # of an iteration: how many of its tasks were prefilling
    prefill_ns: int | None = None  # and the part of its time that they took
    step_number: int | None = None  # of a step in its loop, from 1
    utilization_percent: int | None = None  # this and the next eleven are a reading of a whole `device`
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_mw: int | None = None
    power_limit_mw: int | None = None
    energy_mj: int | None = None  # since the driver was loaded
    clock_mhz: int | None = None
    clock_max_mhz: int | None = None
    throttled_power_ns: int | None = None  # this and the next two are parts of the span
    throttled_heat_ns: int | None = None
    throttled_hardware_ns: int | None = None
    device_processes: int | None = None  # that have a context on it, ours among them
    open_kind: str | None = None  # this and the next five are of work that is still `open`; see `schema.open_work`
    open_phase: str | None = None
    open_count: int | None = None
    open_where: str | None = None
    open_stack: str | None = None
    stuck_on: str | None = None  # `host` or `device`; None for work that only waits behind stuck work

    @property
    def name(self) -> str:
        """The span's name."""
        return " ".join(label for label in (self.action, self.model) if label) or self.kind

    @property
    def total_ns(self) -> int:
        """From enqueued to async-complete. On a task it is the sum of the host phases."""
        return self.end_ns - self.start_ns

    @property
    def exec_start_ns(self) -> int:
        """When the exec began, if there was one."""
        return self.start_ns + (self.queue_ns or 0) + (self.prepare_ns or 0)
