"""What a span has besides its record's fields, the same in every encoding."""

from binascii import unhexlify

from gputrace.schema.attributes import BY_FIELD, BY_KEY
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES, Attributes, Record

PHASE_MASKS = {name: 0x9E3779B97F4A7C15 * at % 2**64 for at, name in enumerate(HOST_PHASES + STREAM_PHASES, 1)}
_HOST, _STREAM = (
    [(at, name, PHASE_MASKS[name]) for at, name in enumerate(names)] for names in (HOST_PHASES, STREAM_PHASES)
)


def user_key(key: str) -> str:
    """The name of a user's attribute in the span."""
    return f"user.{key}" if key in BY_KEY else key


def is_server(record: Record) -> bool:
    """Whether its span kind is SERVER. All other spans are INTERNAL."""
    return record.kind == "request" and not record.joined


def has_error(record: Record) -> bool:
    return record.result == "failed" or not (record.error_type is record.error_message is record.error_stack is None)


def events(record: Record) -> list[tuple[str, int, Attributes]]:
    """The name, time and attributes of each of a span's events: its marks, and then its error."""
    found: list[tuple[str, int, Attributes]] = [(mark.name, mark.time_ns, {}) for mark in record.marks]
    error = {"type": record.error_type, "message": record.error_message, "stacktrace": record.error_stack}
    if record.kind == "request" and (record.error_type or "").isdigit():  # a status, and no exception
        return found
    if details := {f"exception.{key}": value for key, value in error.items() if value is not None}:
        found.append(("exception", record.end_ns, details))
    return found


def phases(record: Record) -> list[tuple[str, int, int, int]]:
    """The name, id, start and end of each of a task's phase spans. A task with one phase has none.

    An id is a number whose bytes are in little-endian order. It comes from the task's, so it is the same each time.
    """
    host = record.queue_ns, record.prepare_ns, record.exec_ns, record.async_ns
    stream = record.gpu_wait_ns, record.gpu_ns
    if record.kind != "task" or host.count(None) + stream.count(None) > 4:
        return []
    task_id = int.from_bytes(unhexlify(record.span_id), "little")
    found = []
    at = record.start_ns
    for position, name, mask in _HOST:
        if (length := host[position]) is not None:
            found.append((name, task_id ^ mask or 1, at, at := at + length))
    if stream != (None, None):
        at = record.exec_start_ns
        for position, name, mask in _STREAM:
            if (length := stream[position]) is not None:
                # The device has its own clock, which may put the end a little past the task's.
                at = max(record.start_ns, min(at, record.end_ns - length))
                found.append((name, task_id ^ mask or 1, at, at := at + length))
    return found


def phases_in_hex(record: Record) -> list[tuple[str, str, int, int]]:
    return [(name, number.to_bytes(8, "little").hex(), start, end) for name, number, start, end in phases(record)]


def phase_attributes(task: Record) -> Attributes:
    labels = {"kind": "phase", "model": task.model, "action": task.action}
    return {BY_FIELD[field].key: value for field, value in labels.items() if value is not None}
