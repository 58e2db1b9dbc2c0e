"""One request as Triton saw it: a model and its stamps."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from sys import intern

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


@functools.lru_cache(maxsize=256)
def _role_of_other_spelling(name: str) -> str | None:
    return _SAME_AS.get(name.upper().replace(" ", "_").replace("/", ""))


@dataclass(slots=True)
class Request:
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
