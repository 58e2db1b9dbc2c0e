"""Decide which of the items that a consumer holds a call is the work for."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from gputrace.core.arguments import given_to, is_array
from gputrace.queue_waits.items import DequeuedItem, key_of

_SHORTEST_NAME = 3
_MOST_TAGS = 16
_WORD_STARTS = re.compile(r"(?<![a-zA-Z])|(?=[A-Z])")


def by_identity(
    held: list[DequeuedItem], args: tuple[Any, ...], kwargs: Mapping[str, Any], rows: int | None
) -> list[DequeuedItem]:
    """The items that are arguments: alone, in a list or in a tuple."""
    kinds = {taken.kind for taken in held}
    values = [value for value in given_to(args, kwargs) if type(value) in kinds]
    if tuple in kinds:
        values.append(args)  # as in `work(*item)`
    if not values:
        return []
    by_key: dict[Hashable, list[DequeuedItem]] = {}
    for taken in sorted(held, key=lambda taken: taken.left_over)[::-1]:  # so this round's oldest is popped first
        if _can_be_work(taken):
            by_key.setdefault(taken.key, []).append(taken)
    chosen = [same.pop() for value in values if (same := by_key.get(key_of(value)))]
    # Equal small numbers are one object, so `top_k=3` is the item 3. A row for each item shows that to be chance.
    if rows and len(chosen) < rows == len(_of_this_round(held)) and all(taken.kind is int for taken in chosen):
        return []
    return chosen


def is_argument(taken: DequeuedItem, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """`by_identity`, for a consumer that holds one item."""
    kind = taken.kind
    if not args and not kwargs and kind is not tuple:
        return False
    if args and type(args[0]) is kind and key_of(args[0]) == taken.key:  # as usual
        return _can_be_work(taken)
    for value in (*given_to(args, kwargs), args) if kind is tuple else given_to(args, kwargs):
        if type(value) is kind and key_of(value) == taken.key:
            return _can_be_work(taken)
    return False


def _can_be_work(taken: DequeuedItem) -> bool:
    is_borrowed = taken.queue_state.lends and not (taken.is_signal or is_array(taken.kind))
    return not (is_borrowed or taken.is_gone)


def by_inference(
    held: list[DequeuedItem], subject: Any, rows: int | None, name: str
) -> tuple[list[DequeuedItem], list[DequeuedItem]]:
    """The items that belong to a call, and those that may yet belong to a later one. The rest led to no work.

    All of them belong to it, short of a sign to the contrary. Rows that add up outweigh any such sign.
    """
    held = [taken for taken in held if not taken.queue_state.lends]
    if len(held) > 1:
        held = _requests_among(held, rows)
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
    if rows and rows < len(held) and held[0].queue_state.splits:
        return held[:rows], held[rows:]
    return held, []


def _requests_among(held: list[DequeuedItem], rows: int | None) -> list[DequeuedItem]:
    """Leave out results, tokens and a sentinel, unless it takes them to make up the call's rows."""
    wanted = [taken for taken in held if not taken.is_result]
    requests = [taken for taken in wanted if not taken.is_signal] or wanted
    if _add_up(requests, rows):
        return requests
    if rows == len(held):
        return held
    queue_states = {taken.queue_state for taken in requests}
    wanted = [taken for taken in wanted if taken.queue_state in queue_states]
    return wanted[:-1] if len(wanted) > 1 and _ends_in_sentinel(wanted) else wanted


def _ends_in_sentinel(held: list[DequeuedItem]) -> bool:
    *others, last = held
    return last.says_stop or (last.is_signal and all(taken.kind is not last.kind for taken in others))


def _add_up(held: list[DequeuedItem], rows: int | None) -> bool:
    """Whether a call of this many rows is these items, stacked or joined."""
    return bool(rows) and rows in (len(held), sum([taken.rows or 0 for taken in held]))


def _divide(held: list[DequeuedItem], chosen: list[DequeuedItem]) -> tuple[list[DequeuedItem], list[DequeuedItem]]:
    among = set(chosen)
    return chosen, [taken for taken in held if taken not in among]


def _holding(held: list[DequeuedItem], subject: Any) -> list[DequeuedItem]:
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


def _tagged(held: list[DequeuedItem], rows: int | None, name: str) -> list[DequeuedItem]:
    """The items for this model, of a batch that is split: they hold its name, or share a text and fit the rows."""
    if _add_up(held, rows):
        return []
    counts = Counter(tag for taken in held for tag in dict.fromkeys(taken.tags))
    tags = [tag for tag, count in counts.most_common() if count < len(held)]
    name = name.removesuffix(" forward")
    endings = [name[word.start() :].lower() for word in _WORD_STARTS.finditer(name)]
    named = [tag for tag in tags if len(tag) >= _SHORTEST_NAME and any(end.startswith(tag.lower()) for end in endings)]
    for tag in sorted(named, key=len, reverse=True) or tags[:_MOST_TAGS]:
        group = [taken for taken in held if tag in taken.tags]
        # One row could be anybody's, unless the item is known to have just that many.
        if named or (_add_up(group, rows) and (len(group) > 1 or group[0].rows == rows)):
            return group
    return []


def _of_this_round(held: list[DequeuedItem]) -> list[DequeuedItem]:
    return [taken for taken in held if not taken.left_over] or held[-1:]


def _of_proven_queues(held: list[DequeuedItem]) -> list[DequeuedItem]:
    """Leave out another queue's items of another type: they may be borrowed, until one is seen not to go back."""
    newest = max(held, key=lambda taken: taken.stamp.enqueued_ns or 0)
    return [
        taken
        for taken in held
        if taken.queue_state is newest.queue_state or taken.kind is newest.kind or taken.queue_state.kept
    ]
