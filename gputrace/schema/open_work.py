"""Work that has not ended, as `gputrace top` and the report list it, and the `open` span that carries it."""

import os
from typing import NamedTuple, Self

from gputrace.schema.record import Attributes, Mark, Record

_LAST_PROGRESS = "last_progress"


class OpenWork(NamedTuple):
    """Open spans that are alike. The times and the ids are those of the oldest."""

    kind: str
    model: str | None
    action: str | None
    phase: str  # queue, prepare, exec, async, gpu_wait or gpu
    spans: int
    start_ns: int  # since the Unix epoch
    progress_ns: int  # when it last made any
    where: str | None
    stack: str | None  # a line for each frame, innermost first
    stuck_on: str | None  # `host` or `device`, if it is stuck
    trace_id: str
    span_id: str | None  # None for what gets its span only when it leaves its queue

    def to_record(self, resource: Attributes, now_ns: int) -> Record:
        return Record(
            trace_id=self.trace_id,
            span_id=os.urandom(8).hex(),
            parent_span_id=self.span_id,
            start_ns=min(self.start_ns, now_ns),
            end_ns=now_ns,
            resource=resource,
            kind="open",
            model=self.model,
            action=self.action,
            marks=(Mark(_LAST_PROGRESS, self.progress_ns),),
            open_kind=self.kind,
            open_phase=self.phase,
            open_count=self.spans,
            open_where=self.where,
            open_stack=self.stack,
            stuck_on=self.stuck_on,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            record.open_kind or "task",
            record.model,
            record.action,
            record.open_phase or "exec",
            max(record.open_count or 0, 0),
            record.start_ns,
            dict(record.marks).get(_LAST_PROGRESS, record.start_ns),
            record.open_where,
            record.open_stack,
            record.stuck_on,
            record.trace_id,
            record.parent_span_id,
        )


def nothing_stuck(resource: Attributes, now_ns: int) -> Record:
    """The span that withdraws a process's earlier reports."""
    ids = os.urandom(24).hex()
    return Record(ids[:32], ids[32:], now_ns, now_ns, resource, "open", open_count=0)
