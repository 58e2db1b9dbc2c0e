"""Turn one Triton server's requests into tasks and groups, and recover the batches that ran them."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from sys import intern

from gputrace.readers.context import ReadContext
from gputrace.readers.validation import LATEST_NS, LONGEST_NS, derive_ids
from gputrace.schema.record import Attributes, AttributeValue, Link, Mark, Record

_SAME_AS = {
    "REQUEST_HANDLER_START": "REQUEST_START",
    "REQUEST_HANDLER_END": "REQUEST_END",
    "GRPC_WAITREAD_START": "IDLE",  # when the server began to wait for any request at all
    "GRPC_WAITREAD_END": "RECEIVE",
    "HTTP_RECV_START": "RECEIVE",
    "HTTP_RECV_END": "RECEIVED",
    "HTTP_SEND_START": "SEND_START",
    "GRPC_SEND_START": "SEND_START",
    "HTTP_SEND_END": "SEND_END",
    "GRPC_SEND_END": "SEND_END",
} | {
    name: name
    for name in (
        *("REQUEST_START", "QUEUE_START", "COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START"),
        *("COMPUTE_END", "INFER_RESPONSE_COMPLETE", "REQUEST_END"),
    )
}
# A batch's members are written when their own top-level requests end, so it stays open for this many later batches.
_OPEN_BATCHES = 10_000
_OPEN_TASKS = 60_000
_RECENT_BATCHES = 500

_ENDINGS = ("COMPUTE_END", "INFER_RESPONSE_COMPLETE", "REQUEST_END", "SEND_START", "SEND_END")
_PARTS = (
    ("triton.input_ns", "COMPUTE_START", "COMPUTE_INPUT_END"),
    ("triton.infer_ns", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START"),
    ("triton.output_ns", "COMPUTE_OUTPUT_START", "COMPUTE_END"),
)


@functools.lru_cache(maxsize=256)
def _role_of_other_spelling(name: str) -> str | None:
    return _SAME_AS.get(name.upper().replace(" ", "_").replace("/", ""))


@dataclass(slots=True)
class TritonRequest:
    """One request as Triton saw it: a model and its timestamps."""

    model: str | None = None
    version: str | None = None
    request_id: str | None = None
    stamps: dict[str, int] = field(default_factory=dict)  # the latest of each role
    marks: tuple[tuple[str, int], ...] | list[tuple[str, int]] = ()  # a backend's own stamps
    send_ns: int = 0  # ends less starts: a decoupled model sends many responses
    open_sends: int = 0
    has_steps: bool = False
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None

    def add(self, stamps: Iterable[tuple[str, str | int]]) -> None:
        latest = self.stamps
        for name, written in stamps:
            time_ns, role = int(written), _SAME_AS.get(name) or _role_of_other_spelling(name)
            if role is None:
                self.marks = marks = self.marks if isinstance(self.marks, list) else []
                marks.append((intern(name), time_ns))
                continue
            if role not in latest or time_ns > latest[role]:
                latest[role] = time_ns
            if role == "SEND_START":
                self.send_ns, self.open_sends = self.send_ns - time_ns, self.open_sends + 1
            elif role == "SEND_END":
                self.send_ns, self.open_sends = self.send_ns + time_ns, self.open_sends - 1

    @property
    def enqueued_ns(self) -> int | None:
        return self.stamps.get("QUEUE_START", self.stamps.get("REQUEST_START"))

    @property
    def has_ended(self) -> bool:
        return "REQUEST_END" in self.stamps

    def shift(self, by_ns: int) -> None:
        self.stamps = {role: time_ns + by_ns for role, time_ns in self.stamps.items()}
        self.marks = [(name, time_ns + by_ns) for name, time_ns in self.marks]


class TritonServer:
    """A converter of one server's requests into records, which holds each batch open for its other members.

    `sent` counts, by a batch's span id, the members that have been given out already; it is kept up to date.
    """

    def __init__(
        self, resource: Attributes, offset_ns: int, context: ReadContext, sent: dict[str, int] | None = None
    ) -> None:
        self._resource = resource
        self._offset_ns = offset_ns
        self._context = context
        self._weight = float(context.options.get("triton_rate") or 1)
        self._sent = sent
        self._ready: list[Record] = []
        self._batches: dict[tuple[str | None, int, int], dict[str, Record]] = {}
        self._held = 0
        self._previewed: set[str] = set()

    def add(self, request: TritonRequest, *, preview: bool = False) -> None:
        """Add a request. A previewed one counts towards its batch's size, but is not given out."""
        record = self._record(request)
        self._context.found += 1
        if not 0 <= record.start_ns <= record.end_ns <= min(LATEST_NS, record.start_ns + LONGEST_NS):
            self._context.skip()
        elif record.exec_ns is not None:
            members = self._batches.setdefault((record.executor, record.exec_start_ns, record.exec_ns), {})
            if record.span_id not in members:
                members[record.span_id] = record
                self._held += 1
                if preview:
                    self._previewed.add(record.span_id)
        elif not preview:
            self._ready.append(record)

    def take(self, *, everything: bool = False) -> list[Record]:
        if everything or len(self._batches) > _OPEN_BATCHES or self._held > _OPEN_TASKS:
            count = len(self._batches) if everything else len(self._batches) // 10 + 1
            for key in list(itertools.islice(self._batches, count)):
                self._close_batch(list(self._batches.pop(key).values()))
        if self._sent is not None and len(self._sent) > _RECENT_BATCHES:
            for span_id in list(self._sent)[:-_RECENT_BATCHES]:
                del self._sent[span_id]
        ready, self._ready = self._ready, []
        if ready:
            _state_limits(self._context)
        return ready

    def _record(self, request: TritonRequest) -> Record:
        stamps, offset_ns = request.stamps, self._offset_ns
        enqueued, began, ended = request.enqueued_ns, stamps.get("COMPUTE_START"), stamps.get("COMPUTE_END")
        start = min([time_ns for time_ns in (enqueued, began) if time_ns is not None] or [0])
        endings = [stamps[role] for role in _ENDINGS if role in stamps]
        end = max(start, began or 0, *endings)
        version = "latest" if request.version == "-1" else request.version
        record = Record(
            trace_id=request.trace_id,
            span_id=request.span_id,
            parent_span_id=request.parent_span_id,
            start_ns=start + offset_ns,
            end_ns=end + offset_ns,
            resource=self._resource,
            model=intern(request.model or ""),
            action="infer",
            model_version=version and intern(version),
            action_id=request.request_id or None,
            result="unknown",
            attributes=_extra_times(request, start),
        )
        if request.marks:
            marks = (Mark(name, time_ns + offset_ns) for name, time_ns in request.marks)
            record.marks = tuple(mark for mark in marks if 0 <= mark.time_ns <= LATEST_NS)
        if began is None and request.has_steps:
            record.kind = "group"
            return record

        record.weight = self._weight
        record.executor = intern(f"{request.model}:{version}") if version else record.model
        if began is not None and enqueued is not None and enqueued <= began:
            record.queue_ns = began - enqueued
        if began is not None and ended is not None and began <= ended:
            record.exec_ns, record.holds_executor = ended - began, True
            if len(endings) > 1:
                record.async_ns = end - ended
        elif began is not None or ended is not None:  # it ran, for a time that was not recorded
            record.end_ns = record.start_ns + (record.queue_ns or 0)
        else:
            record.queue_ns = end - start
            if not request.has_ended:
                record.result, record.error_type = "failed", "refused"
                record.error_message = "Triton refused it, as it does when a queue is full"
        return record

    def _close_batch(self, members: list[Record]) -> None:
        self._held -= len(members)
        if not (due := [member for member in members if member.span_id not in self._previewed]):
            return
        first = members[0]
        trace_id, span_id = derive_ids(first.executor, first.exec_start_ns - self._offset_ns, first.exec_ns)
        earlier = self._sent.pop(span_id, 0) if self._sent else 0
        if (size := earlier + len(members)) == 1:  # a record for the batch would only repeat the task's
            first.batch_size = 1
            self._ready.append(first)
            return
        if self._sent is not None:
            self._sent[span_id] = earlier + len(due)
        links = (Link(trace_id, span_id, "batch"),)
        for member in due:
            member.links, member.batch_size = links, size
        self._ready += due
        if not earlier:
            batch = Record(
                trace_id=trace_id,
                span_id=span_id,
                start_ns=first.exec_start_ns,
                end_ns=first.exec_start_ns + (first.exec_ns or 0),
                resource=self._resource,
                kind="batch",
                model=first.model,
                action=first.action,
                model_version=first.model_version,
                executor=first.executor,
                holds_executor=True,
                result="unknown",
                exec_ns=first.exec_ns,
                batch_size=size,
                links=tuple(Link(member.trace_id, member.span_id, "member") for member in members),
            )
            self._ready.append(batch)


def _extra_times(request: TritonRequest, start_ns: int) -> Attributes:
    stamps = request.stamps
    times: dict[str, AttributeValue] = {}
    if stamps.get("RECEIVE", LATEST_NS) <= start_ns:
        times["triton.receive_ns"] = start_ns - stamps["RECEIVE"]
    for name, first, second in _PARTS:
        if stamps.get(first, LATEST_NS) <= stamps.get(second, -1):
            times[name] = stamps[second] - stamps[first]
    if "SEND_END" in stamps and not request.open_sends and 0 <= request.send_ns <= LONGEST_NS:
        times["triton.send_ns"] = request.send_ns
    return times


def _state_limits(context: ReadContext) -> None:
    context.note("Triton names no instances, so blame is per model, and it records no status, so results are unknown.")
    if (rate := context.options.get("triton_rate")) is None:
        context.note(
            "Triton does not record its sampling rate, so every request is assumed to have been traced. "
            "If it traced one in N (its default is 1000), give --triton-rate N."
        )
    elif rate > 1:
        context.note(f"Each Triton request stands for {rate}, as given. Batch sizes are only lower bounds.")
