"""The causes to which a span's time is charged, and the text in which a span carries them."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

# Where several fit one moment, the first wins.
CAUSE_KINDS = (
    *("gc", "compile", "event_loop", "gil", "collective", "device", "lock", "prefill", "queue", "batching"),
    *("data", "forward", "backward", "optimizer", "checkpoint", "evaluation", "work", "code", "unknown"),
)
STEP_PARTS = ("data", "forward", "backward", "optimizer", "checkpoint", "evaluation", "collective")

_MOST_CAUSES = 12

compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode  # `dumps` makes one for each call


class Cause(NamedTuple):
    kind: str
    name: str | None = None  # a task is named `model/action`, or by whichever of the two it has
    where: str | None = None  # as `app.py:41 in rerank_route`
    inferred: bool = False


UNKNOWN = Cause("unknown")
START_UP = Cause("queue", "the server's start-up", inferred=True)  # before its process began any request


def task_name(model: str | None, action: str | None) -> str | None:
    return "/".join(label for label in (model, action) if label) or None


def prefill_name(model: str | None, tokens: int | None) -> str | None:
    """The name of a `prefill` cause, such as `llm, 6,000 tokens`."""
    size = f"{tokens:,} token{'s' * (tokens != 1)}" if tokens else None
    return ", ".join(filter(None, (model, size))) or None


def prefill_parts(name: str | None) -> tuple[str | None, str | None]:
    """The model, and the words for the size, in the result of `prefill_name`."""
    match = re.fullmatch(r"(?:(.*), )?([\d,]+ tokens?)", name or "", re.DOTALL)
    return (match[1], match[2]) if match else (name, None)


def add_times(total_ns: dict[Cause, int], times_ns: Mapping[Cause, int], factor: float = 1) -> dict[Cause, int]:
    """Add to a running total, and return it. Beyond a limit, its shortest causes keep only their kind."""
    for cause, time_ns in times_ns.items():
        total_ns[cause] = total_ns.get(cause, 0) + (time_ns if factor == 1 else round(time_ns * factor))
    return total_ns if len(total_ns) <= 4 * _MOST_CAUSES else _with_fewer_names(total_ns, 2 * _MOST_CAUSES)


def _with_fewer_names(times_ns: Mapping[Cause, int], most: int) -> dict[Cause, int]:
    ordered = sorted(times_ns.items(), key=lambda item: -item[1])
    kept = dict(ordered[:most])
    for cause, time_ns in ordered[most:]:
        kept[Cause(cause.kind)] = kept.get(Cause(cause.kind), 0) + time_ns
    return kept


def to_text(times_ns: Mapping[Cause, int]) -> str:
    """Return a JSON list of `[kind, name, where, inferred, ns]`, longest first. The shortest keep only their kind."""
    kept = _with_fewer_names(times_ns, _MOST_CAUSES)
    return compact_json([[*cause, time_ns] for cause, time_ns in kept.items() if time_ns > 0])


def from_text(text: str) -> dict[Cause, int]:
    """Parse the result of `to_text`. Any other text has no causes."""
    try:
        return {
            Cause(str(kind), name and str(name), where and str(where), bool(inferred)): max(0, int(time_ns))
            for kind, name, where, inferred, time_ns in json.loads(text)
        }
    except (ValueError, TypeError, OverflowError, RecursionError):
        return {}
