"""Turn raw spans into records: stamps into phases, and the monotonic clock into wall time."""

import time
from collections.abc import Iterable

from gputrace.core.span import Span
from gputrace.native.twins import bind, twin
from gputrace.pipeline.causes import CauseFinder
from gputrace.pipeline.generations import add_to_record
from gputrace.pipeline.sampling import Choice
from gputrace.process.logs import guarded
from gputrace.schema.record import Attributes, Link, Mark, Record
from gputrace.schema.tracecontext import RANDOM_ID

_BLAME_FROM_NS = 1_000_000
_CLOCK_STEP_NS = 1_000_000
_NO_ATTRIBUTES: Attributes = {}


class Recorder:
    def __init__(self, resource: Attributes, causes: CauseFinder) -> None:
        self._causes = causes
        self.resource = resource
        self._wall_offset_ns = _wall_offset_ns()

    def follow_wall_clock(self) -> None:
        """Follow a step or a drift, but not the noise of reading: spans that touch must stay touching."""
        if abs(time.time_ns() - time.monotonic_ns() - self._wall_offset_ns) <= _CLOCK_STEP_NS:
            return
        offset_ns = _wall_offset_ns()
        if abs(offset_ns - self._wall_offset_ns) > _CLOCK_STEP_NS:
            self._wall_offset_ns = offset_ns

    def records(self, choices: Iterable[Choice]) -> list[Record]:
        offset_ns, slow_ns = self._wall_offset_ns, self._causes.slow_ns
        records, notable = make_records(choices, self.resource, offset_ns, _BLAME_FROM_NS, slow_ns)
        for span, record in notable:
            has_waited = span.kind == "task" and (record.queue_ns or 0) + (record.gpu_wait_ns or 0) >= _BLAME_FROM_NS
            if has_waited and (blocker := self._causes.window.longest_blocker(span)) is not None:
                (record.blocker_model, record.blocker_action), record.blocker_ns = blocker
            if record.end_ns - record.start_ns >= slow_ns or span.times_ns:
                guarded(self._causes.explain, span, record, offset_ns)
        return records


@twin
def make_records(
    choices: Iterable[Choice], resource: Attributes, offset_ns: int, long_wait_ns: int, slow_ns: int, /
) -> tuple[list[Record], list[tuple[Span, Record]]]:
    """Return the records; and with their spans, those that waited or took this long, or have their time by cause."""
    records, notable = [], []
    for span, weight, trace_state, kept in choices:
        site, worker, executor = span.site, span.worker, span.executor
        enqueued, dequeued, started = span.enqueued_ns, span.dequeued_ns, span.started_ns
        queue = prepare = run = wait = None
        if started is not None:
            start, end = enqueued or dequeued or started, span.completed_ns or started
            run = end - started
            if enqueued is not None:
                queue = (dequeued or started) - enqueued
            if dequeued is not None:
                prepare = started - dequeued
            if span.ended_ns is not None:
                wait = max(0, span.ended_ns - end)
                end += wait
        else:
            start, end, queue, prepare, wait = _without_exec(span)
        digits = span.random_ids.to_bytes(24).hex()
        # By position, as keywords would cost as much as all the rest.
        record = Record(
            digits[16:],
            digits[:16],
            start + offset_ns,
            end + offset_ns,
            resource,
            span.kind,
            site.model,
            site.action,
            site.model_version,
            site.function,
            site.executor if executor is None else executor if executor.isascii() else _valid_name(executor),
            site.pool or (worker.pool if worker and not site.executor else None),
            worker.thread_id if worker else None,
            span.holds_executor,
            span.result if span.detailed else "ok",
            weight,
            trace_state,
            queue,
            prepare,
            run,
            wait,
            span.attributes or _NO_ATTRIBUTES,
        )
        if (parent := span.parent) is not None:
            record.trace_id, record.parent_span_id = f"{parent.trace_id:032x}", f"{parent.span_id:016x}"
            if parent.flags & RANDOM_ID:
                record.random_trace_id = True
        if kept is not None:
            record.kept = kept
        if span.detailed:
            _add_details(record, span, offset_ns)
            queue = (queue or 0) + (record.gpu_wait_ns or 0)
        records.append(record)
        if (queue or 0) >= long_wait_ns or end - start >= slow_ns or (span.detailed and span.times_ns is not None):
            notable.append((span, record))
    return records, notable


def _valid_name(name: str) -> str:
    """A thread's name is whatever the program made it."""
    return name.encode("utf-8", "backslashreplace").decode()


def _wall_offset_ns() -> int:
    """The best of a few readings, as this thread may lose the GIL in the middle of one."""
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


def _without_exec(span: Span) -> tuple[int, int, int | None, int | None, int | None]:
    """The start, end, queue, prepare and async of something that never ran: it has one phase at most."""
    end = span.ended_ns or 0
    start = min(span.enqueued_ns or span.dequeued_ns or span.completed_ns or end, end)
    total = end - start
    if span.kind == "request":
        return start, end, (span.dequeued_ns or start) - start, None, None
    if span.kind != "task":
        return start, end, None, None, None
    if span.enqueued_ns is not None:
        return start, end, total, None, None
    if span.dequeued_ns is not None:
        return start, end, None, total, None
    return start, end, None, None, None if span.completed_ns is None else total


def _add_details(record: Record, span: Span, offset_ns: int) -> None:
    record.action_id, record.size = span.action_id, span.size
    record.batch_size, record.queue_inferred = span.batch_size, span.queue_inferred
    record.joined, record.step_number = span.joined, span.step_number
    if span.failure is not None:
        record.error_type, message, stack = span.failure
        record.error_message, record.error_stack = message or None, stack or None
    if span.marks:
        record.marks = tuple([Mark(name, at_ns + offset_ns) for name, at_ns in span.marks])
    if span.links:
        record.links = tuple([Link(f"{trace:032x}", f"{span:016x}", how) for trace, span, how in span.links])
    if (device := span.device) is not None and span.started_ns is not None:
        record.gpu_wait_ns, record.gpu_ns = max(0, device.start_ns - span.started_ns), device.gpu_ns
        record.device, record.device_uuid, record.stream = device.device, device.device_uuid, device.stream
        record.gpu_overlapped = device.overlapped or None
        if span.kind == "task":
            record.gpu_share_ns = device.share_ns
    if span.generation is not None or span.prefill is not None:
        _add_generation(record, span, offset_ns)


def _add_generation(record: Record, span: Span, offset_ns: int) -> None:
    if span.generation is not None and (summary := span.generation.summary) is not None:
        add_to_record(record, span, summary, record.start_ns - offset_ns)
    elif span.prefill is not None:
        record.prefill_tasks, record.prefill_ns = span.prefill


bind(Record=Record, blank_record=Record("", "", 0, 0, attributes=_NO_ATTRIBUTES), Mark=Mark, Link=Link)
bind(valid_name=_valid_name, add_generation=_add_generation)
