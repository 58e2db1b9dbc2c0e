"""The attributes of a span: the table behind the exporters, the readers, the dashboards and the docs."""

from typing import NamedTuple

SCOPE_NAME = "gputrace"
FORMAT_KEY = "gputrace.format_version"  # an integer attribute of the scope
# Attributes of the scope on a file's first and last lines, which hold no span: its name, and `opened` or `closed`.
FILE_KEY, FILE_STATE_KEY = "gputrace.file", "gputrace.file_state"
RANK_KEY = "gputrace.rank"  # an integer attribute of the resource
RELATION_KEY = "gputrace.relation"  # an attribute of each link


class Attribute(NamedTuple):
    """The attribute `key` carries the `Record` field `field`."""

    field: str
    key: str
    type: type[str] | type[int] | type[float] | type[bool]


def _ours(kind: type[str] | type[int] | type[float] | type[bool], *fields: str) -> tuple[Attribute, ...]:
    return tuple(Attribute(field, f"gputrace.{field}", kind) for field in fields)


OPEN_TEXTS = ("open_kind", "open_phase", "open_where", "open_stack", "stuck_on")  # those of an `open` span
# The fields that only a `device` span has.
READING_FIELDS = (
    *("utilization_percent", "memory_used_bytes", "memory_total_bytes", "power_mw", "power_limit_mw", "energy_mj"),
    *("clock_mhz", "clock_max_mhz", "throttled_power_ns", "throttled_heat_ns", "throttled_hardware_ns"),
    "device_processes",
)
ATTRIBUTES = (
    *_ours(str, "kind", "model", "action", "model_version", "action_id", "executor", "pool", "result"),
    *_ours(bool, "holds_executor", "queue_inferred", "gpu_overlapped", "joined"),
    *_ours(int, "queue_ns", "prepare_ns", "exec_ns", "async_ns", "gpu_wait_ns", "gpu_ns", "gpu_share_ns"),
    *_ours(str, "device", "device_uuid", "stream", "blocker_model", "blocker_action", "kept"),
    *_ours(int, "size", "batch_size", "blocker_ns", "dropped"),
    *_ours(float, "weight"),
    *_ours(str, "causes", "cause_kind", "cause_name", "cause_where"),
    *_ours(int, "cause_ns", "iterations", "output_tokens", "first_token_ns", "token_gap_max_ns"),
    *_ours(str, "token_gaps", "iteration_periods"),
    *_ours(int, "prefill_tasks", "prefill_ns", "step_number"),
    *_ours(int, *READING_FIELDS, "open_count"),
    *_ours(str, *OPEN_TEXTS),
    Attribute("thread_id", "thread.id", int),
    Attribute("function", "code.function.name", str),
    Attribute("error_type", "error.type", str),
)
BY_FIELD = {attribute.field: attribute for attribute in ATTRIBUTES}
BY_KEY = {attribute.key: attribute for attribute in ATTRIBUTES}
