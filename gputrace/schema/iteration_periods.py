"""The periods in which a generation took part in its engine's iterations, and the text in which its span has them."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from gputrace.schema.causes import compact_json


class Period(NamedTuple):
    """From the start of one iteration to that of the same or a later one, counted from the generation's own start.

    With `only_prefill`, it was in each. Otherwise it was in each but those in which all the tasks were prefilling.
    """

    first_ns: int
    last_ns: int
    only_prefill: bool


def to_text(periods: Iterable[Period]) -> str:
    return compact_json(list(periods))


def from_text(text: str) -> list[Period]:
    """Parse the result of `to_text`. Any other text has no periods."""
    try:
        return [Period(int(first), int(last), bool(only_prefill)) for first, last, only_prefill in json.loads(text)]
    except (ValueError, TypeError, OverflowError, RecursionError):
        return []
