"""Decide which of the items in a consumer's hand a call is the work for."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from gputrace.integrations.arguments import given_to, is_array
from gputrace.integrations.items import Taken, key_of

_IDLE_NS = 250_000_000  # a consumer that waits this long between two items is idle, not filling a batch
_SHORTEST_NAME = 3
_MOST_TAGS = 16


def by_identity(held: list[Taken], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Taken]:
    """The items that are arguments: alone, in a list or in a tuple."""
    kinds = {taken.kind for taken in held}
    values = [value for value in given_to(args, kwargs) if type(value) in kinds]
    if tuple in kinds:
        values.append(args)  # as in `work(*item)`
    if not values:
        return []
    by_key: dict[Hashable, list[Taken]] = {}
    for taken in held:
        borrowed = taken.line.lends and not (taken.is_signal or is_array(taken.kind))
        if not (taken.is_gone or borrowed):
            by_key.setdefault(taken.key, []).append(taken)
    return [same.pop() for value in values if (same := by_key.get(key_of(value)))]


def by_inference(held: list[Taken], subject: Any, rows: int | None, name: str) -> tuple[list[Taken], list[Taken]]:
    """The items that belong to a call, and those that may yet belong to a later one. The rest led to no work.

    All of them belong to it, short of a sign to the contrary. Rows that add up outweigh any such sign.
    """
    held = [taken for taken in held if not (taken.line.lends or taken.is_result)]
    if len(held) > 1:
        held = [taken for taken in held if not taken.is_signal] or held
    if len(held) <= 1:
        return held, []
    if chosen := _holding(held, subject):
        return _divide(held, chosen)
    if not _add_up(held, rows) and not held[-1].is_finished:
        held = [taken for taken in held if not taken.is_finished]
    if chosen := _tagged(held, rows, name):
        return _divide(held, chosen)
    if not _add_up(held, rows):
        held = _of_proven_queues(_of_this_round(held))
    if rows and rows < len(held) and held[0].line.splits:
        return held[:rows], held[rows:]
    return held, []


def _add_up(held: list[Taken], rows: int | None) -> bool:
    """Whether a call of this many rows is these items, stacked or joined."""
    return bool(rows) and rows in (len(held), sum([taken.rows or 0 for taken in held]))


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
    """Where a batch is split by model: the items with a text that names this one, or that those which add up share."""
    if _add_up(held, rows):
        return []
    counts = Counter(tag for taken in held for tag in dict.fromkeys(taken.tags))
    tags = [tag for tag, count in counts.most_common() if count < len(held)]
    name = name.lower()
    named = [tag for tag in tags if len(tag) >= _SHORTEST_NAME and tag.lower() in name]
    for tag in sorted(named, key=len, reverse=True) or tags[:_MOST_TAGS]:
        group = [taken for taken in held if tag in taken.tags]
        # One row could be anybody's, unless the item is known to have just that many.
        if named or (_add_up(group, rows) and (len(group) > 1 or group[0].rows == rows)):
            return group
    return []


def _of_this_round(held: list[Taken]) -> list[Taken]:
    first = len(held) - 1
    while first and not held[first - 1].left_over and held[first].dequeued_ns - held[first - 1].dequeued_ns < _IDLE_NS:
        first -= 1
    return held[first:]


def _of_proven_queues(held: list[Taken]) -> list[Taken]:
    """Beside the queue with the newest item, one whose items were never seen to stay out of it may only lend them."""
    newest = max(held, key=lambda taken: taken.stamp.enqueued_ns or 0).line
    return [taken for taken in held if taken.line is newest or taken.line.kept]
