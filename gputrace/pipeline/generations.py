"""Keep the accounts of open generations, and sum each one up for its record."""

from __future__ import annotations

import math
import time
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from gputrace.core.generations import generation_of, pending_iterations, with_chunks
from gputrace.core.identity import identity_of
from gputrace.core.span import Span
from gputrace.cuda.timeline import Times
from gputrace.pipeline.engine_observations import EngineObservations
from gputrace.pipeline.generation_account import Account
from gputrace.pipeline.iterations import Engines
from gputrace.process.logs import guarded
from gputrace.schema import iteration_periods
from gputrace.schema.causes import Cause
from gputrace.schema.record import Record

_TOKENS_FOLLOW_NS = 1_000_000  # an engine notes the tokens of one iteration within this
_LONGEST_HOLD_NS = 300_000_000  # well within the second that a kill may lose


class GenerationSummary(NamedTuple):
    """What a generation's record needs. `keep_slow` may ask for that long after its end."""

    iterations: int
    tokens: int | None  # None where the engine's tasks produce none
    first_token_ns: int | None
    longest_gap_ns: int | None
    gaps: str | None
    periods: list[iteration_periods.Period]
    busy_ns: int
    device: Times | None  # with its share
    wait_times: dict[Cause, int]  # before its first iteration
    run_times: dict[Cause, int]  # from then, or from the start of its own exec
    stalls: list[Span]  # what its longest waits were for; sampling empties it


class Generations:
    """Only the writer uses it."""

    def __init__(self) -> None:
        self.observations = EngineObservations()
        self.engines = Engines(self._account_of)
        self._held: list[Any] = []  # iterations whose prefill figures depend on tokens that are still to come

    def _account_of(self, span: Span) -> Account:
        generation = span.generation or generation_of(span)
        if generation.account is None:
            generation.account = Account(span, self.observations)
            generation.account.is_sampled = identity_of(span).sampled
        account: Account = generation.account
        return account

    def add(self, spans: list[Any]) -> list[Any]:
        """Take finished spans, and return those that are ready to be recorded. A generation follows its iterations."""
        self.observations.refresh()
        for span in spans:
            if span.kind == "iteration":
                guarded(self.engines.add, span)
            elif span.generation is not None:
                guarded(self._finish, span)
        if not (undecided := self.engines.undecided()) and not self._held:
            return spans
        spans = self._held + spans
        self._held = [span for span in spans if span in undecided]
        return [span for span in spans if span not in undecided]

    def release(self, at_once: bool) -> list[Any]:
        """Return the held iterations that are to wait no longer, whether or not they have their figures."""
        until_ns = math.inf if at_once else time.monotonic_ns() - _LONGEST_HOLD_NS
        held, self._held = self._held, [span for span in self._held if span.last_ns() > until_ns]
        return [span for span in held if span not in self._held]

    def before_drain(self) -> tuple[int, list[Any]]:
        """What `take_tokens` needs to know of the moment before the buffer is emptied."""
        return time.monotonic_ns(), list(pending_iterations)

    def take_tokens(self, drained_ns: int, pending: list[Any]) -> Iterator[None]:
        """Account for the chunks of tokens whose iterations have all been added. It yields after each task."""
        self.observations.refresh()
        for _ in range(len(with_chunks)):
            span = with_chunks.popleft()
            span.generation.is_listed = False
            if span.generation.summary is None:
                starts = [each.started_ns for each in pending if each.started_ns and span in each.members]
                self._take_chunks(span, min(starts, default=drained_ns))
                if span.generation.chunks and not span.generation.is_listed:
                    span.generation.is_listed = True
                    with_chunks.append(span)
            yield

    def _take_chunks(self, span: Span, until_ns: int) -> None:
        account, chunks = self._account_of(span), generation_of(span).chunks
        if account.engine is not None:
            self.engines.decide(account.engine, until_ns + _TOKENS_FOLLOW_NS)
        account.advance(generation_of(span).first_token() or 0)
        while True:
            try:
                if chunks[0][-1] > until_ns:
                    return
                chunk = chunks.popleft()
            except IndexError:  # the program may take one too
                return
            account.add_tokens(chunk, self.engines.keeps_stalls)

    def _finish(self, span: Span) -> None:
        generation, account = generation_of(span), self._account_of(span)
        end_ns, keeps_stalls = max(span.ended_ns or 0, span.completed_ns or 0), self.engines.keeps_stalls
        self.engines.decide_for(span, end_ns + _TOKENS_FOLLOW_NS)
        self._take_chunks(span, end_ns)
        for series in [run.series for run in account.runs if run.end_ns is None]:
            self.engines.remove(span, series)
        if generation.spilled is not None:
            account.add_spilled(generation.spilled, generation.spilled_gaps, keeps_stalls)
        for times in (*generation.chunks, generation.times):
            if times := times[: max(bisect_left(times, end_ns + 1), 1)]:  # another thread may be late with one
                account.add_tokens(times, keeps_stalls)
        account.advance(end_ns)
        if not generation.has_own_exec:
            span.completed_ns = min(account.host_end_ns or end_ns, end_ns)
        gaps, device = account.gaps.to_text(), account.device
        has_tokens = generation.tokens or (account.engine is not None and account.engine.has_tokens)
        generation.summary = GenerationSummary(
            iterations=account.iterations,
            tokens=min(generation.tokens, (1 << 63) - 1) if has_tokens else None,
            first_token_ns=generation.first_token(),
            longest_gap_ns=account.gaps.longest_ns if gaps else None,
            gaps=gaps,
            periods=account.periods,
            busy_ns=round(account.busy_ns),
            device=device and device._replace(share_ns=round(account.device_ns)),
            wait_times=account.wait_times,
            run_times=account.times,
            stalls=[stalled_by for _, spans in account.stalls for stalled_by in spans],
        )
        generation.account, generation.times, generation.spilled = None, array("q"), None
        generation.chunks.clear()


def add_to_record(record: Record, span: Span, summary: GenerationSummary, start_ns: int) -> None:
    """Give a generation's record its figures. `start_ns` is the record's start on the monotonic clock."""
    record.iterations, record.output_tokens = summary.iterations or None, summary.tokens
    record.token_gap_max_ns, record.token_gaps = summary.longest_gap_ns, summary.gaps
    if summary.first_token_ns is not None:
        record.first_token_ns = max(summary.first_token_ns - start_ns, 0)
    if summary.periods:
        since_start = [(first - start_ns, last - start_ns, only) for first, last, only in summary.periods]
        record.iteration_periods = iteration_periods.to_text(map(iteration_periods.Period._make, since_start))
    if (device := summary.device) is not None:
        record.gpu_share_ns = (record.gpu_share_ns or 0) + device.share_ns
        if record.device is None:
            record.device, record.device_uuid, record.stream = device.device, device.device_uuid, device.stream
    if summary.tokens is not None:
        usage = {
            "request.model": span.site.model,
            "usage.input_tokens": span.size,
            "usage.output_tokens": summary.tokens,
        }
        conventions = {f"gen_ai.{key}": value for key, value in usage.items() if value is not None}
        record.attributes = conventions | dict(record.attributes)
