"""One look at all the open spans: which of them are the innermost, where each is, and the rows that list them."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Mapping

from gputrace.capture.device_timing import waits_for_device
from gputrace.core import open_spans
from gputrace.core.span import QUEUED, RUNNING, SCOPES, SENT, Span
from gputrace.core.worker import Worker
from gputrace.pipeline.idle_work import is_after_training
from gputrace.pipeline.progress import Key, Progress, key_of, tasks_in_latest_iterations, tasks_in_open_iterations
from gputrace.pipeline.span_times import start_of
from gputrace.probes import frames
from gputrace.probes.control_flow import loops_around
from gputrace.probes.places import Whereabouts, is_on_thread, place_between_tasks, place_of
from gputrace.probes.snapshot import Snapshot
from gputrace.queue_waits import backlog
from gputrace.schema.open_work import OpenWork

# Beyond these, a span is taken to be where the last one with its labels was.
_MOST_PLACES, _MOST_PLACES_OF_KEY = 256, 64
_MOST_PARENTS = 20_000


class Survey:
    """The open spans at one moment. It holds spans and code objects, so it must be dropped after the look."""

    def __init__(self) -> None:
        spans = open_spans.listed()
        self.queued = [span for span in spans if span.stage == QUEUED and span.dequeued_ns is None]
        others = [span for span in spans if span.stage != QUEUED or span.dequeued_ns is not None]
        members = {member for span in others if span.kind == "batch" for member in span.members}
        self.active = [span for span in others if span not in members and _stands_for_itself(span)]
        self.on_device = sorted(filter(waits_for_device, self.active), key=lambda span: span.completed_ns or 0)
        self.snapshot = Snapshot()
        self._places: dict[Span, Whereabouts] = {}
        self._looks: Counter[Key] = Counter()
        self._usual_places: dict[Key, Whereabouts] = {}

    @functools.cached_property
    def _above_work(self) -> set[object]:
        """The spans that have a child in an exec or on the device, which says more of where they are."""
        running = [span for span in self.active if span.stage == RUNNING]
        holding = [span for span in running if is_on_thread(span)]
        innermost = {span.worker: span for span in holding}
        around = {span for span in holding if span is not innermost[span.worker]}
        return around | _ancestors(running + self.on_device[-_MOST_PARENTS:])

    @functools.cached_property
    def _above_waiting(self) -> set[object]:
        return _ancestors(self.queued[:_MOST_PARENTS] + [span for span in self.active if span.stage != RUNNING])

    @functools.cached_property
    def _engines(self) -> dict[Span, Worker]:
        """The thread of each task that was in its engine's last iteration."""
        return {task: worker for task, (worker, _) in tasks_in_latest_iterations().items()}

    @functools.cached_property
    def _in_iterations(self) -> set[Span]:
        return tasks_in_open_iterations()

    @functools.cached_property
    def _pools_with_backlog(self) -> set[str | None]:
        offered = {waits[0].pool for _, waits in list(backlog.pool_calls.values())}
        return offered | {span.site.pool for span in self.queued}

    def keeps_others_waiting(self, span: Span) -> bool:
        return span.site.pool in self._pools_with_backlog

    def is_innermost(self, span: Span) -> bool:
        return span not in self._above_work and span.ids()[1] not in self._above_work

    def waits_for_child(self, span: Span) -> bool:
        """Whether it only waits for a task of its own that is not running, and is listed for that."""
        is_above = span in self._above_waiting or span.ids()[1] in self._above_waiting
        return is_above and self.place(span).waits_for in ("answer", "item", "loop")

    def waits_its_turn(self, span: Span) -> bool:
        """Whether other work holds it up. A coroutine that awaits an answer is usually in a queue out of sight."""
        if span.iterating:
            return span not in self._engines and span not in self._in_iterations
        wait = None if (place := self.place(span)).holds_loop else place.waits_for
        is_caller = span.kind in ("request", "group") or (span.kind == "task" and not is_on_thread(span))
        return wait in ("lock", "loop") or (wait in ("answer", "item") and is_caller)

    def is_idle(self, span: Span) -> bool:
        """Whether it is open by design, as a consumer in a pool is, or whatever follows the last step of a loop."""
        if span.kind == "step":
            return is_after_training(span, self.place(span))
        if not span.automatic or (place := self.place(span)).waits_for != "item":
            return False
        # One `get` that keeps other calls from their worker is a wait for a reply.
        is_once = frames.place(place.stack) is not None and not loops_around(place.stack)
        return not (is_once and frames.waits_for_item(place.stack) and self.keeps_others_waiting(span))

    def place(self, span: Span) -> Whereabouts:
        if span.stage != RUNNING:
            return Whereabouts()
        if span not in self._places:
            self._looks[key_of(span)] += 1
            if len(self._places) >= _MOST_PLACES or self._looks[key_of(span)] > _MOST_PLACES_OF_KEY:
                return self._usual_places.get(key_of(span), Whereabouts())
            place = place_of(span, self.snapshot, bool(self.on_device or span.timings))
            self._places[span] = self._usual_places[key_of(span)] = place
        return self._places[span]

    def _place_of_stuck(self, span: Span, progress: Progress) -> Whereabouts:
        """What waits for a worker is held up where the thread is that last ran its like."""
        if span.stage == QUEUED:
            return place_between_tasks(progress.history(key_of(span)).worker, self.snapshot)
        return place_between_tasks(self._engines.get(span), self.snapshot) if span.iterating else self.place(span)

    def listed(self) -> list[Span]:
        """The open spans, without those that another stands for."""
        innermost = sorted(filter(self.is_innermost, self.active), key=start_of)
        shown = [span for span in innermost if not self.is_idle(span)]
        return [span for span in shown if span.kind not in SCOPES or not self.waits_for_child(span)] + self.queued

    def phase(self, span: Span, is_stuck: bool) -> str:
        if span.stage == QUEUED:
            return "queue" if span.dequeued_ns is None else "prepare"
        if span.stage == RUNNING:
            return "queue" if not is_stuck and self.waits_its_turn(span) else "exec"
        if waits_for_device(span):
            return "gpu" if span in self.on_device[:1] else "gpu_wait"
        return "exec" if span.iterating else "async"

    def rows(
        self, spans: Iterable[Span], stuck: Mapping[Span, str | None], progress: Progress, offset_ns: int
    ) -> list[OpenWork]:
        """Group spans, and add what waits with none. `offset_ns` is from the monotonic clock to wall time."""
        alike: dict[tuple[Key, str, str | None, str | None], list[Span]] = {}
        for span in spans:
            side = stuck.get(span)
            place = self._place_of_stuck(span, progress) if side else self.place(span)
            phase = self.phase(span, bool(side))
            in_library = phase == "queue" and not side and frames.place(place.stack) is None  # as a server's limiter
            alike.setdefault((key_of(span), phase, None if in_library else place.where, side), []).append(span)
        rows = []
        for ((kind, label), phase, where, side), same in alike.items():
            oldest = min(same, key=start_of)
            count = sum([len(span.members) or 1 for span in same]) if kind == "batch" else len(same)
            times_ns = start_of(oldest) + offset_ns, progress.last_ns(oldest) + offset_ns
            stack = self._place_of_stuck(oldest, progress).stack_text() if side else None
            trace_id, span_id = _ids(oldest)
            ids = f"{trace_id:032x}", f"{span_id:016x}"
            rows.append(
                OpenWork("task" if kind == "batch" else kind, *label, phase, count, *times_ns, where, stack, side, *ids)
            )
        for kind, label, count, since_ns in (*backlog.in_pools(), *backlog.in_queues()):
            start_ns, no_span = since_ns + offset_ns, (os.urandom(16).hex(), None)
            rows.append(OpenWork(kind, *label, "queue", count, start_ns, start_ns, None, None, None, *no_span))
        return sorted(rows, key=lambda row: (row.stuck_on is None, row.stuck_on != "device", row.start_ns))


def _stands_for_itself(span: Span) -> bool:
    """Whether it is more than a scope that waits for its tasks, or the task in which a server's pool runs a request."""
    if span.stage >= SENT or not start_of(span):
        return False
    if span.kind in SCOPES:
        return span.stage == RUNNING
    unit = span.within
    return not (
        span.automatic and unit is not None and unit.worker is span.worker and unit.begun_ns > (span.started_ns or 0)
    )


def _ancestors(spans: Iterable[Span]) -> set[object]:
    """The spans around these, and the ids of their parents."""
    found: set[object] = set()
    for span in spans:
        if span.parent is not None:
            found.add(span.parent.span_id)
        if span.within is not None and span.within.span is not span:
            found.add(span.within.span)
        outer = span.outer
        while outer is not None and outer not in found:
            found.add(outer)
            outer = outer.outer
    return found


def _ids(span: Span) -> tuple[int, int]:
    """Its ids, without settling its sampling, which is for the program's thread to do."""
    trace_id, span_id = span.ids()
    if span.parent is None and (parent := span.pending_parent) is not None:
        trace_id = _ids(parent)[0] if isinstance(parent, Span) else parent.trace_id
    return trace_id, span_id
