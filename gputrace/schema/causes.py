"""The causes to which a span's time is charged, and the text in which a span carries them."""

import json
from collections.abc import Mapping
from typing import NamedTuple

# Where several fit one moment, the first wins.
CAUSE_KINDS = ("gc", "compile", "event_loop", "gil", "device", "lock", "queue", "batching", "work", "code", "unknown")

_MOST_CAUSES = 12


class Cause(NamedTuple):
    kind: str
    name: str | None = None  # a task is named `model/action`, or by whichever of the two it has
    where: str | None = None  # as `app.py:41 in rerank_route`
    inferred: bool = False


UNKNOWN = Cause("unknown")
START_UP = Cause("queue", "the server's start-up", inferred=True)  # before its process began any request


def task_name(model: str | None, action: str | None) -> str | None:
    return "/".join(label for label in (model, action) if label) or None


def to_text(times_ns: Mapping[Cause, int]) -> str:
    """Return a JSON list of `[kind, name, where, inferred, ns]`, longest first. The shortest keep only their kind."""
    ordered = sorted(times_ns.items(), key=lambda item: -item[1])
    kept = dict(ordered[:_MOST_CAUSES])
    for cause, time_ns in ordered[_MOST_CAUSES:]:
        kept[Cause(cause.kind)] = kept.get(Cause(cause.kind), 0) + time_ns
    return json.dumps([[*cause, time_ns] for cause, time_ns in kept.items() if time_ns > 0], separators=(",", ":"))


def from_text(text: str) -> dict[Cause, int]:
    """Parse the result of `to_text`. Any other text has no causes."""
    try:
        return {
            Cause(str(kind), name and str(name), where and str(where), bool(inferred)): max(0, int(time_ns))
            for kind, name, where, inferred, time_ns in json.loads(text)
        }
    except (ValueError, TypeError, OverflowError, RecursionError):
        return {}
