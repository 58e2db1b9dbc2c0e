"""What a span has besides its record's fields, the same in every encoding."""

from typing import NamedTuple

from gputrace.attributes import BY_FIELD, BY_KEY
from gputrace.record import HOST_PHASES, STREAM_PHASES, Attributes, Record

_PHASE_IDS = {name: 0x9E3779B97F4A7C15 * at % 2**64 for at, name in enumerate(HOST_PHASES + STREAM_PHASES, 1)}


class Event(NamedTuple):
    name: str
    time_ns: int
    attributes: Attributes


def user_key(key: str) -> str:
    """The name of a user's attribute in the span."""
    return f"user.{key}" if key in BY_KEY else key


def events(record: Record) -> list[Event]:
    found = [Event(mark.name, mark.time_ns, {}) for mark in record.marks]
    error = {"type": record.error_type, "message": record.error_message, "stacktrace": record.error_stack}
    if details := {f"exception.{key}": value for key, value in error.items() if value is not None}:
        found.append(Event("exception", record.end_ns, details))
    return found


def phases(record: Record) -> list[tuple[str, str, int, int]]:
    """The name, span id, start and end of each of a task's phase spans. A task with one phase has none."""
    host = record.queue_ns, record.prepare_ns, record.exec_ns, record.async_ns
    on_device = record.gpu_wait_ns is not None or record.gpu_ns is not None
    if record.kind != "task" or (host.count(None) > 2 and not on_device):
        return []
    found = []
    at = record.start_ns
    for name, length in zip(HOST_PHASES, host, strict=True):
        if length is not None:
            found.append((name, at, at := at + length))
    if on_device:
        at = record.exec_start_ns
        for name, length in zip(STREAM_PHASES, (record.gpu_wait_ns, record.gpu_ns), strict=True):
            if length is not None:
                # The device has its own clock, which may put the end a little past the task's.
                at = max(record.start_ns, min(at, record.end_ns - length))
                found.append((name, at, at := at + length))
    if len(found) < 2:
        return []
    # Derived from the task's id, so that a span that is sent twice is the same span.
    task_id = int(record.span_id, 16)
    return [(name, (task_id ^ _PHASE_IDS[name] or 1).to_bytes(8).hex(), start, end) for name, start, end in found]


def phase_attributes(task: Record) -> Attributes:
    labels = {"kind": "phase", "model": task.model, "action": task.action}
    return {BY_FIELD[field].key: value for field, value in labels.items() if value is not None}
