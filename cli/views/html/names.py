"""The name and the colour that each thing has throughout the HTML report."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gputrace.analysis.report import Report
from gputrace.analysis.table.table import ABSENT, ITERATION, TASK, Label, Table, shorten

COLOURS = tuple(f"series-{number}" for number in range(8))  # CSS variables
_GREY = "series-other"


def _told_apart(things: Sequence[tuple[str, object, object]]) -> list[str]:
    """Given each thing's name, host and process, add the last two only to names that need them."""
    counts, several_hosts = Counter(name for name, _, _ in things), len({host for _, host, _ in things}) > 1
    found = []
    for name, host, process in things:
        where = ", ".join(shorten(str(part), 24) for part in (several_hosts and host, process) if part)
        found.append(f"{name} ({where})" if counts[name] > 1 and where else name)
    return found


class Names:
    def __init__(self, report: Report, table: Table) -> None:
        self._table, self._pool_executors = table, report.blame.pool_executors
        self.executors = _told_apart([(shorten(each.name), each.host, each.pid) for each in table.executors])
        self.streams = _told_apart([(str(each), each.host, each.pid) for each in table.streams])
        self.devices = _told_apart([(shorten(each.name), each.host, each.uuid) for each in table.devices])
        tasks = np.flatnonzero((table.kind == TASK) | (table.kind == ITERATION))
        weights = np.maximum(table.weight[tasks], 1)  # a blocker that only `keep_slow` kept needs a colour too
        time = np.bincount(table.label[tasks], table.total_ns[tasks] * weights, len(table.labels))
        self.leading = [table.labels[code] for code in np.argsort(-time, kind="stable")[: len(COLOURS)] if time[code]]

    def colour(self, label: Label) -> str:
        return COLOURS[self.leading.index(label)] if label in self.leading else _GREY

    def model_colour(self, model: str | None) -> str:
        return self.colour(next((label for label in self.leading if label.model == model), Label(model, "")))

    def queues(self, codes: Sequence[int]) -> list[str]:
        """The names of the queues that `Blame.queues` numbers."""
        things: list[tuple[str, object, object]] = []
        for code in codes:
            pool = code - len(self.executors)
            members = self._pool_executors.get(pool, [])
            owner = self._table.executors[members[0]] if len(members) else None
            if code == ABSENT:
                name = "no executor"
            else:
                name = self.executors[code] if pool < 0 else shorten(self._table.pools[pool])
            things.append((name, owner.host, owner.pid) if owner else (name, None, None))
        return _told_apart(things)
