"""Turn raw entries into records: stamps into phases, and the monotonic clock into wall time."""

import time
from collections.abc import Iterable

from gputrace.core.entry import Entry, Row, draw_random_ids
from gputrace.pipeline.blame import Window
from gputrace.pipeline.sampling import Choice
from gputrace.schema.record import Attributes, Link, Mark, Record

_BLAME_FROM_NS = 1_000_000
_CLOCK_STEP_NS = 1_000_000
_NO_ATTRIBUTES: Attributes = {}


class Recorder:
    def __init__(self, resource: Attributes, window: Window) -> None:
        self.window = window
        self.blamed = False  # whether a task has waited since this was last cleared
        self._resource = resource
        self._wall_offset_ns = _wall_offset_ns()

    def follow_wall_clock(self) -> None:
        """Follow a step or a drift, but not the noise of reading: spans that touch must stay touching."""
        offset_ns = _wall_offset_ns()
        if abs(offset_ns - self._wall_offset_ns) > _CLOCK_STEP_NS:
            self._wall_offset_ns = offset_ns

    def records(self, choices: Iterable[Choice]) -> list[Record]:
        records = []
        resource, offset_ns = self._resource, self._wall_offset_ns
        for entry, weight, trace_state, kept in choices:
            site, worker, executor = entry.site, entry.worker, entry.executor
            enqueued, dequeued, started = entry.enqueued_ns, entry.dequeued_ns, entry.started_ns
            queue = prepare = run = wait = None
            if started is not None:
                start, end = enqueued or dequeued or started, entry.completed_ns or started
                run = end - started
                if enqueued is not None:
                    queue = (dequeued or started) - enqueued
                if dequeued is not None:
                    prepare = started - dequeued
                if entry.ended_ns is not None:
                    wait = max(0, entry.ended_ns - end)
                    end += wait
            else:
                start, end, queue, prepare, wait = _without_exec(entry)
            if executor is None or not executor.isascii():  # a thread's name is whatever the program made it
                executor = executor.encode("utf-8", "backslashreplace").decode() if executor else site.executor
            digits = entry.random_ids.to_bytes(24).hex()
            # By position, as keywords would cost as much as all the rest.
            record = Record(
                digits[16:],
                digits[:16],
                start + offset_ns,
                end + offset_ns,
                resource,
                entry.kind,
                site.model,
                site.action,
                site.model_version,
                site.function,
                executor,
                site.pool or (worker.pool if worker and not site.executor else None),
                worker.thread_id if worker else None,
                entry.holds_executor,
                entry.result if entry.detailed else "ok",
                weight,
                trace_state,
                queue,
                prepare,
                run,
                wait,
                entry.attributes or _NO_ATTRIBUTES,
            )
            if (parent := entry.parent) is not None:
                record.trace_id, record.parent_span_id = f"{parent.trace_id:032x}", f"{parent.span_id:016x}"
            if kept is not None:
                record.kept = kept
            if entry.detailed:
                _add_details(record, entry, offset_ns)
                queue = (queue or 0) + (record.gpu_wait_ns or 0)
            if queue is not None and queue >= _BLAME_FROM_NS and entry.kind == "task":
                self._add_blocker(record, entry)
            records.append(record)
        return records

    def row_records(self, rows: Iterable[Row], weight: float, trace_state: str) -> list[Record]:
        """What `records` would make of these rows' entries, in half the time."""
        records = []
        resource, offset_ns = self._resource, self._wall_offset_ns
        for row in rows:
            site, random_ids, worker, executor, enqueued, dequeued, started, completed, attributes = row
            queue = None if enqueued is None else (dequeued or started) - enqueued
            if (queue is not None and queue >= _BLAME_FROM_NS) or not executor.isascii():
                records += self.records([(Entry.of_row(row), weight, trace_state, None)])
                continue
            digits = (random_ids or draw_random_ids(192)).to_bytes(24).hex()
            record = Record(
                digits[16:], digits[:16], (enqueued or dequeued or started) + offset_ns, completed + offset_ns,
                resource, "task", site.model, site.action, site.model_version, site.function, executor,
                site.pool or (None if site.executor else worker.pool), worker.thread_id, True, "ok", weight,
                trace_state,
                queue, None if dequeued is None else started - dequeued, completed - started, None,
                attributes or _NO_ATTRIBUTES,
            )  # fmt: skip
            records.append(record)
        return records

    def _add_blocker(self, record: Record, entry: Entry) -> None:
        self.blamed = True
        if (blocker := self.window.longest_blocker(entry)) is not None:
            (record.blocker_model, record.blocker_action), record.blocker_ns = blocker


def _wall_offset_ns() -> int:
    """The best of a few readings, as this thread may lose the GIL in the middle of one."""
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


def _without_exec(entry: Entry) -> tuple[int, int, int | None, int | None, int | None]:
    """The start, end, queue, prepare and async of something that never ran: it has one phase at most."""
    end = entry.ended_ns or 0
    start = min(entry.enqueued_ns or entry.dequeued_ns or entry.completed_ns or end, end)
    total = end - start
    if entry.kind != "task":
        return start, end, None, None, None
    if entry.enqueued_ns is not None:
        return start, end, total, None, None
    if entry.dequeued_ns is not None:
        return start, end, None, total, None
    return start, end, None, None, None if entry.completed_ns is None else total


def _add_details(record: Record, entry: Entry, offset_ns: int) -> None:
    record.action_id, record.size = entry.action_id, entry.size
    record.batch_size, record.queue_inferred = entry.batch_size, entry.queue_inferred
    if entry.failure is not None:
        record.error_type, message, stack = entry.failure
        record.error_message, record.error_stack = message or None, stack or None
    if entry.marks:
        record.marks = tuple([Mark(name, at_ns + offset_ns) for name, at_ns in entry.marks])
    if entry.links:
        record.links = tuple([Link(f"{trace:032x}", f"{span:016x}", how) for trace, span, how in entry.links])
    if (device := entry.device) is not None and entry.started_ns is not None:
        record.gpu_wait_ns, record.gpu_ns = max(0, device.start_ns - entry.started_ns), device.gpu_ns
        record.device, record.device_uuid, record.stream = device.device, device.device_uuid, device.stream
        record.gpu_overlapped = device.overlapped or None
        if entry.kind == "task":
            record.gpu_share_ns = device.share_ns
