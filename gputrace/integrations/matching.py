"""Decide which of the items in a consumer's hand a call is the work for."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from gputrace.integrations.arguments import given_to, is_array
from gputrace.integrations.items import Taken, key_of

_IDLE_NS = 250_000_000  # a consumer that waits this long between two items is idle, not filling a batch
_SHORTEST_NAME = 3


def by_identity(held: list[Taken], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Taken]:
    """The items that are arguments: alone, in a list or in a tuple."""
    by_key: dict[Hashable, list[Taken]] = {}
    for taken in held:
        borrowed = taken.line.lends and not (taken.is_signal or is_array(taken.kind))
        if not (taken.is_gone or borrowed):
            by_key.setdefault(taken.key, []).append(taken)
    kinds = {taken.kind for taken in held}
    values = [value for value in given_to(args, kwargs) if type(value) in kinds]
    if tuple in kinds:
        values.append(args)  # as in `work(*item)`
    return [same.pop() for value in values if (same := by_key.get(key_of(value)))]


def by_inference(held: list[Taken], subject: Any, rows: int | None, name: str) -> tuple[list[Taken], list[Taken]]:
    """The items that belong to a call, and those that may yet belong to a later one. The rest led to no work.

    All of them belong to it, short of a sign to the contrary. As many rows as items outweighs any such sign.
    """
    held = [taken for taken in held if not (taken.line.lends or taken.is_result)]
    held = [taken for taken in held if not taken.is_signal] or held
    if len(held) <= 1:
        return held, []
    if chosen := _holding(held, subject):
        return _divide(held, chosen)
    if len(held) != rows and not held[-1].is_finished:
        held = [taken for taken in held if not taken.is_finished]
    if chosen := _tagged(held, rows, name):
        return _divide(held, chosen)
    if len(held) != rows:
        held = _of_proven_queues(_of_this_round(held))
    if rows and rows < len(held) and held[0].line.splits:
        return held[:rows], held[rows:]
    return held, []


def _divide(held: list[Taken], chosen: list[Taken]) -> tuple[list[Taken], list[Taken]]:
    among = set(chosen)
    return chosen, [taken for taken in held if taken not in among]


def _holding(held: list[Taken], subject: Any) -> list[Taken]:
    """The items of which the call's input is a part, as in `model(request.x)`."""
    inputs = [] if subject is None else subject[: len(held)] if type(subject) is list else [subject]
    wanted = Counter(id(value) for value in inputs if value is not None)
    chosen = []
    for taken in sorted(held, key=lambda taken: taken.left_over):
        for address in [id(part()) for part in taken.parts]:
            if wanted[address]:
                wanted[address] -= 1
                chosen.append(taken)
                break
    return chosen


def _tagged(held: list[Taken], rows: int | None, name: str) -> list[Taken]:
    """Where a batch is split by model: the items with a text that names this one, or that `rows` of them share."""
    if len(held) == rows:
        return []
    counts = Counter(tag for taken in held for tag in dict.fromkeys(taken.tags))
    tags = [tag for tag, count in counts.items() if count < len(held)]
    name = name.lower()
    named = [tag for tag in tags if len(tag) >= _SHORTEST_NAME and tag.lower() in name]
    tag = max(named, key=len, default=None) or next((tag for tag in tags if 1 < counts[tag] == rows), None)
    return [taken for taken in held if tag in taken.tags]


def _of_this_round(held: list[Taken]) -> list[Taken]:
    first = len(held) - 1
    while first and not held[first - 1].left_over and held[first].dequeued_ns - held[first - 1].dequeued_ns < _IDLE_NS:
        first -= 1
    return held[first:]


def _of_proven_queues(held: list[Taken]) -> list[Taken]:
    """Beside the queue with the newest item, one whose items were never seen to stay out of it may only lend them."""
    newest = max(held, key=lambda taken: taken.stamp.enqueued_ns or 0).line
    return [taken for taken in held if taken.line is newest or taken.line.kept]
