"""Shorten long names so that different ones stay different."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from gputrace.analysis.table.table import Label, shorten

_WIDTH = 60
_HEAD, _TAIL, _LEAD_IN = 16, 10, 6  # characters: a name's two ends, and those before the first that differs


def _around(name: str, at: int) -> str:
    """A name's two ends, and its part around one position."""
    if (since := at - _LEAD_IN) <= _HEAD + 3:
        return f"{name[: _WIDTH - _TAIL - 3]}...{name[-_TAIL:]}"
    rest, room = name[since:], _WIDTH - _HEAD - 3
    return f"{name[:_HEAD]}...{rest if len(rest) <= room else f'{rest[: room - _TAIL - 3]}...{rest[-_TAIL:]}'}"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Each name in 60 characters. Those that would read alike keep the part where they differ, or else are whole."""
    found = {name: shorten(name, _WIDTH) for name in names}
    for is_last in (False, False, True):
        alike = defaultdict(list)
        for name, short in found.items():
            alike[short].append(name)
        for same in (each for each in alike.values() if len(each) > 1):
            at = next(at for at, pair in enumerate(zip_longest(min(same), max(same))) if pair[0] != pair[1])
            found.update({name: name if is_last or len(name) <= _WIDTH else _around(name, at) for name in same})
    return found


def label_names(labels: Sequence[Label]) -> Mapping[Label, str]:
    """What to call each label among the others."""
    models, actions = (short_names(filter(None, {label[part] for label in labels})) for part in (0, 1))
    return {
        label: "/".join(filter(None, (models.get(label.model or ""), actions.get(label.action or "")))) or str(label)
        for label in labels
    }
