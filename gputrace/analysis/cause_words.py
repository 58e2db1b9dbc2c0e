"""The words for each kind of cause: in a table, in a sentence, and as advice."""

from typing import NamedTuple

from gputrace.analysis.causes import Share
from gputrace.analysis.table.table import shorten
from gputrace.analysis.wording import percent
from gputrace.schema.causes import START_UP, prefill_parts

_LONGEST_NAME = 120  # a compilation's includes its reason


class _Words(NamedTuple):
    """A cause's name goes in the braces. Without one, `nameless` goes there, or else the brackets are left out."""

    cell: str
    because: str
    advice: str | None
    nameless: str | None = None


_WORDS = {
    "gc": _Words(
        "garbage collection[, {}]",
        "the garbage collector[ ({})] stops every thread",
        "call gc.freeze() once the models are loaded, and keep fewer long-lived objects.",
    ),
    "compile": _Words(
        "compiling[ {}]",
        "it waits for a compilation[ of {}]",
        "pad the inputs to a few fixed shapes, or make the shape dynamic, and warm up before taking traffic.",
    ),
    "event_loop": _Words(
        "event loop[, held by {}]",
        "{} blocks the event loop",
        "run that call in a thread (asyncio.to_thread), or make the route a plain def.",
    ),
    "gil": _Words(
        "GIL[, held by {}]",
        "{} holds the GIL",
        "move that code to another process, or to a library that releases the GIL.",
        "another thread",
    ),
    "device": _Words(
        "waiting for the device[, {}]",
        "the host waits for a busy stream[, in {}]",
        "synchronise less often, or give this work its own stream.",
    ),
    "lock": _Words(
        "lock[, held for {}]",
        "it waits for a lock, a semaphore or a thread limiter[ that is held for {}]",
        "hold it for less of the work, give the slow work one of its own, or raise its limit.",
    ),
    "prefill": _Words(
        "another request's prefill[, of {}]",
        "it waits for another request's prefill[, of {}]",
        "process long prompts in chunks (in vLLM, lower max_num_batched_tokens; in transformers, max_batch_tokens), "
        "or give them an engine of their own.",
    ),
    "queue": _Words(
        "queue[, behind {}]",
        "it queues behind {}",
        "give that work its own worker or stream, split it into shorter pieces, or add workers.",
        "other work",
    ),
    "batching": _Words(
        "waiting for a batch[ of {}]",
        "it waits for a batch[ of {}] to fill",
        "shorten the batch timeout, or lower the batch size to what the traffic can fill.",
    ),
    "work": _Words(
        "its own {}",
        "of its own {}",
        "compare the inputs of the slow ones with the rest, and profile that call on one of them.",
        "task",
    ),
    "code": _Words(
        "its own code[, {}]",
        "of its own code[, in {}]",
        "look at that line. If it waits for I/O, add a timeout or a cache; if it computes, bound its input.",
    ),
    "unknown": _Words("unknown", "", None),
}
_OTHER = _Words("[{}]", "", None)  # a kind of a later release


def _filled(pattern: str, cause: Share, longest: int) -> str:
    name = cause.name or _WORDS.get(cause.kind, _OTHER).nameless
    if cause.kind == "prefill":
        name = prefill_parts(name)[1] or name
    before, _, rest = pattern.partition("[")
    optional, _, after = rest.partition("]")
    return (before + optional * bool(cause.name) + after).format(shorten(name or "", longest))


def _inferred(cause: Share) -> str:
    return " (inferred)" * cause.inferred


def at_place(cause: Share) -> str:
    return f", at {shorten(cause.where, _LONGEST_NAME)}" if cause.where else ""


def cause_name(cause: Share) -> str:
    """A cause in a few words, such as `event loop, held by Rerank/forward`."""
    text = _filled(_WORDS.get(cause.kind, _OTHER).cell, cause, _LONGEST_NAME // 2)
    return (text if cause.kind in _WORDS else f"{shorten(cause.kind)} {text}".strip()) + _inferred(cause)


def cause_cell(cause: Share) -> str:
    return f"{percent(cause.share)} {cause_name(cause)}"


def because(cause: Share) -> str:
    """The clause that follows `because`."""
    if cause.kind == "code" and (cause.where or "").endswith(f" in {cause.name}"):  # the place names it
        cause = cause._replace(name=None)
    if cause.kind == "event_loop" and not cause.name:  # nothing was seen to block it
        return "it waits for the event loop, which is busy, or short of the GIL or a CPU"
    if pattern := _WORDS.get(cause.kind, _OTHER).because:
        return _filled(pattern, cause, _LONGEST_NAME) + _inferred(cause) + at_place(cause)
    return f"of {cause_name(cause)}{at_place(cause)}"


def advice(cause: Share) -> str | None:
    if cause.name == START_UP.name:
        return "send no traffic until the server is ready, and restart its workers less often."
    if cause.kind == "event_loop" and not cause.name:  # there is no call to move
        return None
    if cause.kind in ("event_loop", "code") and (cause.name or "").startswith("fastapi.encoders."):
        # FastAPI encodes on the loop even for a plain def.
        return "encode large results yourself and return a Response, so that FastAPI does not walk through them."
    return _WORDS.get(cause.kind, _OTHER).advice
