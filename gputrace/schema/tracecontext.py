"""W3C trace context, and OpenTelemetry's consistent sampling: a trace is kept if its id reaches a threshold."""

import re
from functools import lru_cache
from typing import NamedTuple

NEVER = 1 << 56  # the threshold that no trace reaches
RANDOM_BITS = NEVER - 1
SAMPLED, RANDOM_ID = 1, 2  # the trace flags; W3C says to clear any other

_LOW_HALF = (1 << 64) - 1
_SCRAMBLER = 0x9E3779B97F4A7C15F39CC0605CEDC835  # the golden ratio, for a multiplicative hash

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?")
_THRESHOLD = re.compile(r"[0-9a-f]{1,14}")
_RANDOMNESS = re.compile(r"[0-9a-f]{14}")


class Identity(NamedTuple):
    """A span as its children see it. Tasks are pickled with it as a tuple, so a new field goes last, with a default."""

    trace_id: int
    span_id: int
    sampled: bool
    threshold: int  # which gives its weight
    state: str  # the trace state that the trace arrived with
    flags: int = SAMPLED  # and the flags
    shows_threshold: bool = True  # false under a parent that gave none, as the id need not have reached it
    parent_weight: float = 1.0  # the factor of its weight that comes from a foreign parent's sampling
    hidden: bool = False  # it is skipped only because a foreign parent is not sampled

    @property
    def trace_flags(self) -> int:
        """The flags to hand on. They never turn sampling on, which would change what the program's own tracer keeps."""
        return self.flags if self.sampled else self.flags & RANDOM_ID

    @property
    def trace_state(self) -> str:
        return with_threshold(self.state, self.threshold if self.sampled and self.shows_threshold else None)

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-0{self.trace_flags}"


class ForeignParent(NamedTuple):
    """Another tracer's span, as plain values."""

    trace_id: int
    span_id: int
    flags: int
    state: str


class ParentPolicy(NamedTuple):
    """How a foreign parent's sampling bears on ours."""

    follow: bool = True  # whether one that is not sampled hides its tasks
    rate: float = 1.0  # at which one that gives no threshold was sampled
    includes_ours: bool = False  # our rate comes from its sampler's variables, so it has been applied


def threshold_of(rate: float) -> int:
    return NEVER - round(rate * NEVER)


def weight_of(threshold: int) -> float:
    return NEVER / (NEVER - threshold)


def parse_traceparent(text: str) -> tuple[int, int, int] | None:
    """The trace's id, the span's id and the flags; `None` if the text is not valid."""
    match = _TRACEPARENT.fullmatch(text.strip().lower())
    if not match or not (trace_id := int(match[1], 16)) or not (span_id := int(match[2], 16)):
        return None
    return trace_id, span_id, int(match[3], 16)


def join(trace_id: int, span_id: int, flags: int, state: str, ours: int, policy: ParentPolicy) -> Identity:
    """A foreign parent, with the decision on its tasks. `ours` is the threshold of our own rate."""
    follow, rate, includes_ours = policy
    flags &= SAMPLED | RANDOM_ID
    given, theirs = _randomness_and_threshold(state) if state else (None, None)
    randomness = trace_id & RANDOM_BITS if given is None else given
    if theirs is not None and randomness < theirs:  # they kept it for another reason, and their threshold says nothing
        theirs = None
    if not follow:
        # One rule for every trace, whatever its flag, or the weights would count the unsampled ones twice.
        if includes_ours:  # the rule of the SDK's ratio sampler, so that we keep the traces that it keeps
            return Identity(trace_id, span_id, (trace_id & _LOW_HALF) >> 8 < NEVER - ours, ours, state, flags, False)
        return Identity(trace_id, span_id, randomness >= ours, ours, state, flags, theirs is not None)

    threshold = ours = 0 if includes_ours else ours
    if theirs is not None:
        threshold = max(ours, theirs)
    elif rate < 1:
        threshold = NEVER - max(1, round(rate * (NEVER - ours)))
        if ours and given is None:  # their sampler used the id's low bits, and rates multiply only if independent
            randomness = trace_id * _SCRAMBLER >> 72 & RANDOM_BITS
    if randomness < ours:
        return Identity(trace_id, span_id, False, ours, state, flags)
    sampled, their_weight = bool(flags & SAMPLED), (NEVER - ours) / (NEVER - threshold)
    return Identity(trace_id, span_id, sampled, threshold, state, flags, theirs is not None, their_weight, not sampled)


def below(above: Identity, span_id: int, flags: int, policy: ParentPolicy) -> Identity:
    """A foreign parent in a trace that we have decided on. Its own sampler may have skipped it since."""
    if flags & SAMPLED or not above.sampled:
        return above._replace(span_id=span_id)
    if policy.follow:
        return above._replace(span_id=span_id, sampled=False, parent_weight=1.0, hidden=True)
    return above._replace(span_id=span_id, flags=above.flags & RANDOM_ID)


@lru_cache(maxsize=256)
def _randomness_and_threshold(state: str) -> tuple[int | None, int | None]:
    fields = _split(state)[0]
    rv, th = fields.get("rv", ""), fields.get("th", "")
    return (
        int(rv, 16) if _RANDOMNESS.fullmatch(rv) else None,
        int(th.ljust(14, "0"), 16) if _THRESHOLD.fullmatch(th) else None,
    )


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
