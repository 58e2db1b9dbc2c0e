"""The open generations and iterations of one scheduler. Only the engine's own thread adds to them."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from gputrace.integrations import api

_CACHED = "gen_ai.usage.cache_read.input_tokens"
_LONGEST_AGE_S = 3600  # a caller may give any `arrival_time`, also one of another clock
_MOST_IN_FLIGHT = 64


class RequestOrigin(NamedTuple):
    """What the scheduler's own request does not keep."""

    caller_id: str | None
    parent: object


@dataclass(slots=True)
class ScheduledStep:
    scheduler_output: Any
    span: api.Span
    launch_ns: int = 0  # how long a worker in this process took to launch it,
    launched_ns: int = 0  # and when it had


# Those in flight, by the id of what the scheduler returned. A worker in this process is given that very object.
open_steps: dict[int, ScheduledStep] = {}


class StepRecorder:
    def __init__(self, model: str) -> None:
        self._model = model
        self._spans: dict[str, api.Span] = {}
        self._steps: deque[ScheduledStep] = deque()  # oldest first, which is the order of their outputs
        self._freed: list[Any] | None = None  # while an output is read: the requests that have ended in it
        self._held_up_ns = 0  # and how long it lay unread
        self.stopped: set[str] = set()  # of the abort in progress, the requests that reached a stop string
        self.has_own_loop = True  # or else the program steps it, and may leave the last step's output unread

    def add(self, request: Any, origin: RequestOrigin) -> None:
        if request.request_id in self._spans:  # more input for a streaming request
            return
        caller_id = origin.caller_id or request.request_id
        action, operation = _names_of(request, caller_id)
        attributes = {"gen_ai.provider.name": "vllm"} | ({"gen_ai.operation.name": operation} if operation else {})
        age_s = time.time() - request.arrival_time
        arrived_ns = time.monotonic_ns() - (round(age_s * 1e9) if 0 < age_s < _LONGEST_AGE_S else 0)
        labels = api.Labels(self._model, action, action_id=caller_id, size=request.num_prompt_tokens)
        labels = labels._replace(attributes=attributes, parent=origin.parent)
        self._spans[request.request_id] = api.start_queued(labels, arrived_ns)

    def begin_step(self, scheduler_output: Any) -> None:
        scheduled = scheduler_output.num_scheduled_tokens
        spans: list[Any] = list(map(self._spans.get, scheduled))
        sizes = list(scheduled.values())
        if not all(spans):  # they arrived while tracing was off
            sizes = [size for span, size in zip(spans, sizes, strict=True) if span]
            spans = list(filter(None, spans))
        for new in scheduler_output.scheduled_new_reqs:
            # A request that resumes after a preemption may come as new, with its own earlier work in the cache.
            if (span := self._spans.get(new.req_id)) is not None and span.started_ns is None:
                span.add_attributes({_CACHED: new.num_computed_tokens})
        if spans and (span := api.begin_engine_step(spans, sizes, self._model)) is not None:
            step = open_steps[id(scheduler_output)] = ScheduledStep(scheduler_output, span)
            self._steps.append(step)
        if len(self._steps) > _MOST_IN_FLIGHT:
            raise RuntimeError("the scheduler is not given the outputs of its steps")

    def begin_output(self) -> None:
        self._freed, self._held_up_ns = [], 0
        if len(self._steps) > 1:
            # A long launch of the next step keeps this thread from an output that is ready. That time is the next's.
            excess_ns = self._steps[1].launch_ns - self._steps[0].launch_ns
            if time.monotonic_ns() - self._steps[1].launched_ns < excess_ns // 10:
                self._held_up_ns = excess_ns

    def end_output(self, scheduler_output: Any, outputs: Any, error: BaseException | None) -> None:
        """End a step, note its tokens, and only then end the requests whose last tokens those were."""
        freed, self._freed = self._freed, None
        while self._steps and id(scheduler_output) in open_steps:
            self._leave_step(error, self._held_up_ns)
        span_of, add_tokens = self._spans.get, api.add_tokens
        for for_client in outputs.values() if outputs else ():
            for output in for_client.outputs:
                if (tokens := output.new_token_ids) and (span := span_of(output.request_id)):
                    add_tokens(span, len(tokens))
        for request in freed or ():
            self.end(request)
        self._leave_if_idle()

    def end(self, request: Any) -> None:
        if self._freed is not None:
            self._freed.append(request)
        elif (span := self._spans.pop(request.request_id, None)) is not None:
            reason = str(request.get_finished_reason())
            if reason == "abort" and request.request_id in self.stopped:
                reason = "stop"
            span.add_attributes({"gen_ai.response.finish_reasons": [reason]})
            if reason == "abort":
                span.note_result("cancelled", None)
            elif reason == "error":
                span.note_result("failed", api.Failure("_OTHER", "vLLM ended the request with an error", ""))
            _release(span)
            self._leave_if_idle()

    def close(self, error: BaseException | None) -> None:
        """End all that is open, as the engine is shutting down. `error` is what it died of."""
        while self._steps:
            self._leave_step(error)
        for span in self._take_spans():
            span.note_result("cancelled", None) if error is None else span.note_error(error)
            _release(span)

    def abandon(self) -> None:
        """Give up on all that is open, as the hooks that would end it are coming off."""
        self._freed = None
        for step in list(self._steps):
            step.span.abandon()
        while self._steps:
            self._leave_step(None)
        for span in self._take_spans():
            span.abandon()

    def _take_spans(self) -> list[api.Span]:
        spans, self._spans = self._spans, {}
        return list(spans.values())

    def _leave_if_idle(self) -> None:
        while self._steps and not (self.has_own_loop or self._spans):
            self._leave_step(None)

    def _leave_step(self, error: BaseException | None, ago_ns: int = 0) -> None:
        step = self._steps.popleft()
        del open_steps[id(step.scheduler_output)]
        api.leave_engine_step(step.span, error, ago_ns)


def _names_of(request: Any, caller_id: str) -> tuple[str, str | None]:
    """A request's action, and its operation in OpenTelemetry's conventions."""
    if (pooling := request.pooling_params) is not None:
        return str(pooling.task or "pool"), "embeddings" if pooling.task == "embed" else None
    return "generate", "chat" if caller_id.startswith("chatcmpl-") else "text_completion"


def _release(span: api.Span) -> None:
    span.stop_holding()
    span.end_unstarted()
