"""Say what stalled a group's generations, or kept them from their first token, and what to try."""

from typing import NamedTuple

from gputrace.analysis import cause_words
from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.generations import TokenStall
from gputrace.analysis.groups import Group
from gputrace.analysis.wording import duration, percent
from gputrace.schema.causes import prefill_name, prefill_parts

_NOTICEABLE_NS = 50_000_000
_FEWEST = 10
_LONG_GAP_NS = 250_000_000
_STALL_ADVICE = {
    "queue": "they sat out while other work ran. After a preemption, admit fewer requests at once or give the cache "
    "more memory; behind a full batch or another model, add a replica.",
    "code": "take that work off the engine's thread, or bound it.",
    "work": None,  # that an iteration was slow is no evidence of what to change
}
_OVERLOAD_ADVICE = "the engine is full: raise its limit on running requests if memory allows, or add a replica."


class Complaint(NamedTuple):
    text: str
    advice: str | None
    row: int | None  # a generation that shows it
    lost_ns: float


def generation_complaints(causes: Causes, group: Group) -> list[Complaint]:
    """What is wrong with these generations. Their length is nothing to complain of, and nor is a busy engine."""
    return [each for each in (_overload(causes, group), _stall(group)) if each is not None]


def _what(cause: Share) -> str:
    if cause.kind == "prefill":
        size = prefill_parts(cause.name)[1]
        return cause_words.cause_name(cause) if size else "other requests' prefill"
    words = {
        "queue": f"a wait while the engine ran {cause.name or 'other work'} without them",
        "work": "their own iterations, which were slow",
        "code": f"the engine's own code between iterations, in {cause.name}",
        "unknown": "time in which the engine ran no iteration, for a reason that was not seen",
    }
    return words.get(cause.kind, cause_words.cause_name(cause)) + cause_words.at_place(cause)


def _with_one_prefill(stall: TokenStall) -> list[Share]:
    """Its causes, with the prompts of all sizes and models as one, unless one size has most of the time."""
    prefills = [each for each in stall.causes if each.kind == "prefill"]
    if not prefills or (prefill_parts(prefills[0].name)[1] and (prefills[0].share >= 0.5 or len(prefills) == 1)):
        return list(stall.causes)
    merged = Share("prefill", None, None, sum(each.share for each in prefills), False)
    return sorted([merged, *(each for each in stall.causes if each.kind != "prefill")], key=lambda each: -each.share)


def _stall(group: Group) -> Complaint | None:
    if group.generation is None or (stall := group.generation.stall) is None:
        return None
    gap, causes = group.generation.token_gap, _with_one_prefill(stall)
    cause, sizes = causes[0], sorted(stall.long_prompts)
    lengths = f" (up to {duration(gap.max)}, against {duration(gap.p50)} as a rule)" if gap else ""
    named = causes[: 1 if cause.share >= 0.5 else 3]
    parts = "; ".join(f"{percent(each.share)} {_what(each)}" for each in named)
    advice = _STALL_ADVICE.get(cause.kind, cause_words.advice(cause)) if cause.share >= 0.5 else None
    if cause.kind == "prefill":
        are_long = sum(stall.long_prompts.values()) >= 0.5
        if are_long and cause.name is None and cause.share >= 0.5:
            parts += f", of up to {prefill_name(None, sizes[-1])}"
        if not are_long and (gap is None or gap.max < _LONG_GAP_NS):  # a few short prompts in a row are no fault
            advice = None
    text = f"The longest gaps between the tokens of {group.name}{lengths} were {parts}."
    return Complaint(text, advice, stall.row, stall.lost_ns)


def _overload(causes: Causes, group: Group) -> Complaint | None:
    """Most of all their time goes by before their first iteration."""
    share, queue, table = group.share("queue") or 0, group.phases["queue"], causes.table
    if group.count < _FEWEST or share < 0.5 or queue is None or queue.mean < _NOTICEABLE_NS:
        return None
    shares = causes.shares(group.rows, table.weight[group.rows], not table.estimated)
    cause = next((each for each in shares if each.kind != "work"), shares[0])
    text = f"{group.name} waits {duration(queue.mean)} on average to begin, which is {percent(share)} of its time."
    if cause.kind != "unknown":
        text += f" The largest cause is {cause_words.cause_cell(cause)}{cause_words.at_place(cause)}."
    waits = sum(each.share for each in shares if each.kind in ("queue", "prefill"))
    advice = _OVERLOAD_ADVICE if cause.kind == "queue" else cause_words.advice(cause)
    is_proven = cause.share >= 0.5 or (cause.kind == "queue" and waits >= 0.5)
    return Complaint(text, advice if is_proven else None, int(group.tail.rows[0]), queue.sum)
