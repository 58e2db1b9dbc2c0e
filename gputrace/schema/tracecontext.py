"""W3C trace context, and OpenTelemetry's consistent sampling: a trace is kept if its id reaches a threshold."""

import re
from functools import lru_cache
from typing import NamedTuple

NEVER = 1 << 56  # the threshold that no trace reaches
RANDOM_BITS = NEVER - 1

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?")
_THRESHOLD = re.compile(r"[0-9a-f]{1,14}")
_RANDOMNESS = re.compile(r"[0-9a-f]{14}")


class Identity(NamedTuple):
    """A span as its children see it."""

    trace_id: int
    span_id: int
    sampled: bool
    threshold: int
    state: str  # the trace state that the trace arrived with

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.sampled:02x}"


def threshold_of(rate: float) -> int:
    return NEVER - round(rate * NEVER)


def weight_of(threshold: int) -> float:
    return NEVER / (NEVER - threshold)


def parse_traceparent(text: str) -> tuple[int, int, bool] | None:
    """The trace's id, the span's id and whether it is sampled; `None` if the text is not valid."""
    match = _TRACEPARENT.fullmatch(text.strip().lower())
    if not match or not int(match[1], 16) or not int(match[2], 16):
        return None
    return int(match[1], 16), int(match[2], 16), bool(int(match[3], 16) & 1)


def join(trace_id: int, span_id: int, sampled: bool, state: str, threshold: int) -> Identity:
    """A foreign parent, sampled by the stricter of its own threshold and ours."""
    fields = _split(state)[0]
    rv, th = fields.get("rv", ""), fields.get("th", "")
    randomness = int(rv, 16) if _RANDOMNESS.fullmatch(rv) else trace_id & RANDOM_BITS
    theirs = int(th.ljust(14, "0"), 16) if _THRESHOLD.fullmatch(th) else 0
    if randomness >= theirs:  # otherwise they kept the trace for another reason, and their threshold says nothing
        threshold = max(threshold, theirs)
    return Identity(trace_id, span_id, sampled and randomness >= threshold, threshold, state)


@lru_cache(maxsize=256)
def with_threshold(state: str, threshold: int | None) -> str:
    """The trace state with `ot=th:` set, or removed, and everything else kept."""
    fields, others = _split(state)
    fields.pop("th", None)
    if threshold is not None:
        fields = {"th": f"{threshold:014x}".rstrip("0") or "0"} | fields
    ours = ["ot=" + ";".join(f"{key}:{value}" for key, value in fields.items())] if fields else []
    return ",".join(ours + others)


def _split(state: str) -> tuple[dict[str, str], list[str]]:
    """The sub-keys of `ot`, and the other vendors' entries."""
    entries = [entry.strip() for entry in state.split(",") if entry.strip()]
    parts = [part.partition(":") for entry in entries if entry.startswith("ot=") for part in entry[3:].split(";")]
    return {key: value for key, _, value in parts if value}, [entry for entry in entries if not entry.startswith("ot=")]
