"""Shorten long names so that different ones stay different."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import zip_longest

from gputrace.analysis.table.table import LONGEST_NAME, Label, SimilarName, shorten
from gputrace.schema.record import AttributeValue


def _around(name: str, at: int, width: int) -> str:
    """A name's two ends, and its part around one position."""
    head, tail, since = width * 4 // 15, width // 6, at - width // 10
    if since <= head + 3:
        return f"{name[: width - tail - 3]}...{name[-tail:]}"
    rest, room = name[since:], width - head - 3
    return f"{name[:head]}...{rest if len(rest) <= room else f'{rest[: room - tail - 3]}...{rest[-tail:]}'}"


def short_names(names: Iterable[str], width: int = LONGEST_NAME) -> dict[str, str]:
    """Each name, cut to the width. Those that would read alike keep the part where they differ, or else are whole."""
    found = {name: shorten(str(name), width) for name in names}
    for is_last in (False, False, True):
        alike = defaultdict(list)
        for name, short in found.items():
            alike[short].append(name)
        for same in (each for each in alike.values() if len(each) > 1):
            at = next(at for at, pair in enumerate(zip_longest(min(same), max(same))) if pair[0] != pair[1])
            found.update({name: name if is_last or len(name) <= width else _around(name, at, width) for name in same})
    return found


def similar_names(names: Iterable[str | None]) -> dict[str | None, str]:
    """A `SimilarName` for each of these that needs one. It equals the name, so only `shorten` treats it differently."""
    found: dict[str | None, str] = {}
    for name, short in short_names(name for name in names if name and len(name) > LONGEST_NAME).items():
        if short != shorten(str(name)):
            found[name] = similar = SimilarName(name)
            similar.short = short
    return found


def distinct_labels(pairs: Collection[tuple[str | None, str | None]]) -> list[Label]:
    """Labels that read differently from each other wherever they are printed."""
    models, actions = (similar_names(pair[part] for pair in pairs) for part in (0, 1))
    return [Label(models.get(model, model), actions.get(action, action)) for model, action in pairs]


def distinct_values(values: Collection[AttributeValue]) -> list[AttributeValue]:
    similar = similar_names(value for value in values if isinstance(value, str))
    return [similar.get(value, value) if isinstance(value, str) else value for value in values]
