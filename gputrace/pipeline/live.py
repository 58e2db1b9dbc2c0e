"""Answer `gputrace top` with this process's state. Until it asks, that costs one system call at each poll."""

import dataclasses
import json
import math
import os
import threading
import time

from gputrace.core.span import Span
from gputrace.pipeline.processor import Processor
from gputrace.pipeline.survey import Survey
from gputrace.probes import device_health, frames
from gputrace.probes.places import place_on
from gputrace.probes.snapshot import Snapshot
from gputrace.process import live_file, threads
from gputrace.schema.attributes import RANK_KEY
from gputrace.schema.causes import task_name
from gputrace.schema.live import ProcessState, ThreadState
from gputrace.schema.record import RECORDINGS, Attributes

_POLL_S, _STARVED_POLL_S = 0.25, 2.0  # a poll lets go of the GIL, which beside busy threads delays the records
_CPU_SHARE = 0.05  # with very many open spans, it answers later
_MOST_ROWS, _MOST_THREADS = 200, 256


class LiveView:
    """The source of this process's answers to `top`. Once it is open, only the writer uses it."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._due = math.inf  # until it is open
        self._is_opened = False

    def open(self) -> None:
        """Make the file, once. On the writer's thread that would race with a daemon that closes its descriptors."""
        was_opened, self._is_opened = self._is_opened, True
        if not was_opened:
            try:
                live_file.asked()
            finally:
                self._due = 0.0

    def poll(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + (_STARVED_POLL_S if threads.is_starved() else _POLL_S)
            if (file := live_file.asked()) is not None:
                cpu_s = time.thread_time()
                state = json.dumps(self._state(self._processor.resource), default=_fields, separators=(",", ":"))
                file.answer(state.encode())
                self._due = max(self._due, now + min((time.thread_time() - cpu_s) / _CPU_SHARE, _STARVED_POLL_S))

    def close(self) -> None:
        live_file.close()

    def _state(self, resource: Attributes) -> ProcessState:
        processor, survey = self._processor, Survey()
        finder = processor.stuck
        rows = survey.rows(survey.listed(), finder.stuck, finder.progress, time.time_ns() - time.monotonic_ns())
        threads_now = _threads(survey.snapshot)
        targets = [route.target for route in processor.routes if isinstance(route.target, str)]
        return ProcessState(
            os.getpid(),
            str(resource.get("host.name")),
            str(resource.get("service.name")),
            time.time_ns(),
            *processor.recent.last_minute(),
            open=rows[:_MOST_ROWS],
            threads=threads_now,
            devices=device_health.latest(),
            rank=rank if type(rank := resource.get(RANK_KEY)) is int else None,
            recordings=[target.partition(":")[2] for target in targets if target.startswith(RECORDINGS)],
        )


def _fields(value: ProcessState) -> dict[str, object]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _threads(snapshot: Snapshot) -> list[ThreadState]:
    """The threads that are in a task or in the program's code, and those of pools. The longest exec comes first."""
    snapshot.take_all()
    found, now_ns = [], time.monotonic_ns()
    for ident, thread in list(threading._active.items()):  # type: ignore[attr-defined]
        span: Span | None = snapshot.task_on(ident)
        place = place_on(stack := snapshot.stack(ident))
        if span is not None or place.waits_for == "item" or frames.place(stack) is not None:
            task, age_ns = (task_name(*span.site.label), now_ns - (span.started_ns or now_ns)) if span else (None, None)
            name = thread.name.encode("utf-8", "backslashreplace").decode()
            is_idle = place.waits_for == "item"
            found.append(ThreadState(name, task, age_ns, None if is_idle else place.where, is_idle))
    return sorted(found, key=lambda each: (each.is_idle, -(each.age_ns or 0)))[:_MOST_THREADS]
