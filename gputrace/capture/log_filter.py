"""A filter for `logging` that gives each log record the ids of the span in which it was made."""

from gputrace.capture.caller_frame import compiling
from gputrace.core.identity import InUnit, surrounding_parent
from gputrace.core.span import Span


class LogFilter:
    """Add it to a handler, and each record has `trace_id` and `span_id`, which are empty outside any span.

    With `ecs`, they are named `trace.id` and `span.id`, and are left out where they would be empty. It drops no record,
    and keeps ids that a record has already.
    """

    def __init__(self, *, ecs: bool = False) -> None:
        self._ecs = ecs

    def filter(self, record: object) -> bool:
        names = ("trace.id", "span.id") if self._ecs else ("trace_id", "span_id")
        fields = vars(record)
        if names[0] not in fields and ((ids := _current_ids()) or not self._ecs):
            fields.update(zip(names, ids or ("", ""), strict=True))
        return True


def _current_ids() -> tuple[str, str] | None:
    current = None if compiling() else surrounding_parent()
    if current is None:
        return None
    if isinstance(current, Span):
        span_id = current.identity.span_id if current.identity else current.ids()[1]
        return f"{_trace_id(current):032x}", f"{span_id:016x}"
    foreign = current.parent if isinstance(current, InUnit) else current
    return f"{foreign.trace_id:032x}", f"{foreign.span_id:016x}"  # type: ignore[union-attr]


def _trace_id(span: Span) -> int:
    """The id that `identity_of` would give. Calling that would let a log line settle how the span is sampled."""
    if span.identity is not None:
        return span.identity.trace_id
    if (parent := span.pending_parent) is not None:
        return _trace_id(parent) if isinstance(parent, Span) else parent.trace_id
    return span.ids()[0]
