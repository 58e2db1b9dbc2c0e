"""Take finished spans from the buffer: count them, sample them, and offer their records to each destination."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import TYPE_CHECKING, Any

from gputrace.core.buffer import Overflow, buffer
from gputrace.core.generations import Usage, with_chunks
from gputrace.core.loops import Loop
from gputrace.core.payload import KeptPayloads
from gputrace.core.span import SCOPES, Span, running
from gputrace.delivery.backlog import REQUEST_BYTES
from gputrace.pipeline.blame import Window
from gputrace.pipeline.causes import CauseFinder, times_by_kind
from gputrace.pipeline.generations import Generations
from gputrace.pipeline.hidden import HIDDEN_WARNING
from gputrace.pipeline.recent import RecentSpans
from gputrace.pipeline.sampling import WEIGHED, Choice, Sampler
from gputrace.pipeline.span_groups import by_kind_and_site
from gputrace.pipeline.statistics import Statistics, busy_ns
from gputrace.pipeline.steps import Steps
from gputrace.pipeline.stuck import StuckFinder
from gputrace.pipeline.to_record import Recorder
from gputrace.process import logs, threads
from gputrace.process.slices import SLICE_S, SliceSize
from gputrace.schema.attributes import RANK_KEY
from gputrace.schema.record import RECORDINGS, TAKES_READINGS, Attributes, Record

if TYPE_CHECKING:
    from gputrace.delivery.destination import Destination
    from gputrace.metrics import Metrics

_ROUND = 2048  # spans that go into the window together, so that a task can be blamed on one that ended after it
_HOLDS_IN_A_STEP = 128
_LONGEST_STEP = 512  # spans, which then stay in the processor's cache from one pass to the next
_WAIT_S, _MOST_WAITING_S = 0.003, 0.015


@dataclass(slots=True, eq=False)
class Route:
    """A destination, and the totals when it was added, from which its own are counted."""

    target: object
    destination: Destination
    processed_before: int = 0
    sampled_out_before: int = 0


class Processor:
    """Turns the buffer's spans into statistics and records. One thread at a time uses it."""

    def __init__(self, resource: Attributes) -> None:
        self.statistics = Statistics()
        self.sampler = Sampler(Window())
        self.routes: list[Route] = []
        self.metrics: Metrics | None = None
        self.listeners: list[Callable[[list[Record]], object]] = []
        self.stop_at = float("inf")  # after which no round begins; any thread may set it
        self.causes = CauseFinder(self.sampler.window)
        self.generations, self._steps = Generations(), Steps()
        self.stuck = StuckFinder()
        self.recent = RecentSpans(self.stuck.progress)
        self.causes.on_explained = self.recent.add_explained
        self._recorder = Recorder(resource, self.causes)
        self.resource = resource
        self._finished, self._overflow = buffer.entries, buffer.overflow
        self._overflow_counted: Overflow = {}
        self._kept_payloads = KeptPayloads()
        self._slice = SliceSize(fewest=8, most=128)
        self._slice_ends = self._late_at = 0.0
        self._since = time.monotonic()  # about when the oldest span in the buffer ended

    def reroute(self, routes: list[Route]) -> None:
        for route in routes:
            if route not in self.routes:
                route.processed_before, route.sampled_out_before = self.statistics.processed, self.sampler.sampled_out
                # What was skipped before it came is not its to be given.
                self.sampler.window = self.causes.window = Window()
        self.routes = routes

    def set_rank(self, rank: int) -> None:
        self.resource = self._recorder.resource = {**self.resource, RANK_KEY: rank}

    def drain(self, *, yield_s: float = 0, deadline: float = float("inf")) -> bool:
        """Process what is in the buffer now, and return whether that was done by the deadline.

        It makes way for the program until the oldest span is `yield_s` old. Beside many busy threads each turn at the
        GIL is long in coming, and a kill would lose all that waits.
        """
        self._recorder.follow_wall_clock()
        before = self.generations.before_drain() if with_chunks else None
        began, spans, left = time.monotonic(), self._finished, len(self._finished)
        still_running = list(running) if left else []  # which has every suspended generator, and so may be long
        self._slice_ends, self._late_at = time.perf_counter() + SLICE_S, self._since + yield_s
        while left > 0 and time.monotonic() < min(deadline, self.stop_at):
            self._let_destinations_catch_up()
            taken = list(starmap(spans.popleft, repeat((), min(left, _ROUND))))
            left -= len(taken)
            size = sum([span.payload_size for span in taken if type(span) is not list]) if buffer.payload_size else 0
            try:
                self._process_round(taken, size, still_running, bool(yield_s) and len(spans) < 2 * buffer.roomy)
            finally:
                buffer.payload_size -= size
        for _ in self.generations.take_tokens(*before) if before and left <= 0 else ():
            if yield_s:
                self._share_gil()
        if iterations := self.generations.release(at_once=not yield_s):
            self.statistics.count(iterations)
            records = self._records(iterations, self.sampler.choose(iterations))
            self._offer(records, sum([each.payload_size for each in iterations]))
        self.count_overflow()
        self._report_hidden(at_once=not yield_s)
        if left <= 0:
            self._since = began
        return left <= 0

    def _let_destinations_catch_up(self) -> None:
        """A burst waits best in the buffer: records that pile up cost thrice the memory, and long collections."""
        until = time.monotonic() + _MOST_WAITING_S
        while self.routes and all(route.destination.catching_up for route in self.routes) and time.monotonic() < until:
            if len(self._finished) > buffer.limit // 2 or buffer.payload_size > buffer.payload_limit // 2:
                return
            threads.pause(_WAIT_S)

    def _process_round(self, taken: list[Any], payload_size: int, still_running: list[Span], yield_gil: bool) -> None:
        spans = [item for item in taken if type(item) is not list]
        if len(spans) < len(taken):
            taken = [item[0] if type(item) is list else item for item in taken]
        self.sampler.window.add(taken, still_running)
        self.causes.add(taken, still_running)
        while yield_gil and self.sampler.window.index_ahead(_HOLDS_IN_A_STEP):
            self._share_gil()
        records: list[Record] = []
        size, at, most = 0, 0, _LONGEST_STEP
        if payload_size > REQUEST_BYTES:  # so that no offer is much larger than a request
            most = max(1, min(most, REQUEST_BYTES // max([span.payload_size for span in spans])))
        while some := spans[at : at + (min(most, self._slice.items) if yield_gil else most)]:
            at += len(some)
            if yield_gil:
                self._share_gil()
            self._slice.begin()
            if Usage.any_generation:
                self.generations.engines.keeps_stalls = self.sampler.keeps_slow
                some = self.generations.add(some)
            if Loop.has_been_made:
                self._steps.add(some)
            self.statistics.count(some)
            choices = self.sampler.choose(some)
            records += self._records(some, choices)
            self._slice.end(len(some))
            if payload_size and (size := size + sum([choice[0].payload_size for choice in choices])) >= REQUEST_BYTES:
                self._offer(records, size)
                records, size = [], 0
        self._offer(records, size)
        if yield_gil:
            self._share_gil()
        for alike in by_kind_and_site(spans):
            self.recent.add(alike)
            if alike[0].kind in SCOPES:
                self.causes.finish(alike)
        if payload_size:
            self._kept_payloads.add(spans)

    def _share_gil(self) -> None:
        if time.perf_counter() > self._slice_ends and time.monotonic() < self._late_at:
            threads.pause()
            self._slice_ends = time.perf_counter() + SLICE_S

    def _records(self, spans: list[Span], choices: list[Choice]) -> list[Record]:
        records = self._recorder.records(choices)
        if self.metrics is not None or self.listeners:
            self._show_all(spans, choices, records)
        return records

    def _show_all(self, spans: list[Span], choices: list[Choice], records: list[Record]) -> None:
        """Metrics and `testing.capture` see what sampling skipped too, with a weight of 0."""
        by_span = {choice[0]: record for choice, record in zip(choices, records, strict=True)}
        skipped = [span for span in spans if span not in by_span]
        unweighted = self._recorder.records((e, 0.0 if e.kind in WEIGHED else None, "", None) for e in skipped)
        by_span.update(zip(skipped, unweighted, strict=True))
        for listener in self.listeners:
            listener([by_span[span] for span in spans])
        if self.metrics is not None:
            self.metrics.observe([(by_span[span], busy_ns(span)) for span in spans if span.kind == "task"])
            if self.routes:
                self.metrics.note_exported(records)
            units = [(span, by_span[span]) for span in spans if span.kind in SCOPES and (span.unit or span.times_ns)]
            self.metrics.observe_units([(record, times_by_kind(span, record)) for span, record in units])
            if Loop.has_been_made:
                timed = [(span, span.device) for span in spans if span.kind == "part" and span.device]
                self.metrics.observe_parts([(by_span[span], device.share_ns) for span, device in timed])
            if Usage.any_generation:
                self.metrics.observe_iterations([by_span[span] for span in spans if span.kind == "iteration"])

    def _offer(self, records: list[Record], payload_size: int) -> None:
        if records:
            tasks = [record.kind for record in records].count("task")
            for route in self.routes:
                route.destination.offer(records, tasks, payload_size, self._since)

    def _report_hidden(self, at_once: bool) -> None:
        if (record := self.sampler.hidden.record(self.resource, at_once=at_once)) is not None:
            for route in self.routes:
                if route.destination.name.startswith(RECORDINGS):
                    route.destination.offer([record], 0, 0, self._since)
                else:
                    logs.warn("hidden", HIDDEN_WARNING)

    def report_stuck(self, after_s: float | None, *, is_last: bool = False) -> None:
        """Send a report of stuck work if one is due, and at once: the process may be about to be killed."""
        report = self.stuck.check(after_s, self.resource, is_last=is_last)
        for route in self.routes if report else ():
            route.destination.offer(report, 0, 0, self._since)
            route.destination.begin_flush()

    def offer_readings(self, readings: list[Record]) -> None:
        if self.metrics is not None:
            self.metrics.observe_readings(readings)
        for route in self.routes:
            if route.destination.name.startswith(TAKES_READINGS):
                route.destination.offer(readings, 0, 0, self._since)

    def count_overflow(self) -> None:
        lost = 0
        for key, total in self._overflow.copy().items():
            if tasks := total - self._overflow_counted.get(key, 0):
                self._overflow_counted[key] = total
                lost += tasks
                self.statistics.count_unrecorded(key[0], key[2], tasks)
                if self.metrics is not None:
                    self.metrics.count(*key, tasks)
        for route in self.routes if lost else ():
            route.destination.count_loss(lost, "overflow")

    def figures(self) -> dict[str, Any]:
        """Everything in `stats()` that the pipeline knows."""
        statistics, sampled_out = self.statistics, self.sampler.sampled_out
        destinations: dict[str, dict[str, int]] = {}
        for route in self.routes:
            name = route.destination.name
            destinations[f"{name} ({len(destinations) + 1})" if name in destinations else name] = {
                "processed": statistics.processed - route.processed_before,
                "sampled_out": sampled_out - route.sampled_out_before,
                **route.destination.counts()._asdict(),
            }
        none = {"exported": 0, "dropped": sum(self._overflow_counted.values()), "waiting": 0}
        worst = max(destinations.values(), key=lambda counts: (counts["dropped"], counts["waiting"]), default=none)
        return {
            "processed": statistics.processed,
            **{result: statistics.total(result) for result in ("failed", "cancelled", "abandoned")},
            "sampled_out": sampled_out,
            **{name: worst[name] for name in none},
            "models": statistics.by_model(),
            "destinations": destinations,
        }
