"""The name and the colour that each thing has throughout the HTML report."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gputrace.analysis.report import Report
from gputrace.analysis.table.short_names import short_names
from gputrace.analysis.table.table import ABSENT, GROUP, ITERATION, PART, TASK, Ints, Label, Table, shorten

COLOURS = tuple(f"series-{number}" for number in range(8))  # CSS variables
_GREY, _UNIT = "series-other", "unit"


def _told_apart(things: Sequence[tuple[str, object, object]]) -> list[str]:
    """Given each thing's name, host and process, add the last two only to names that need them."""
    counts, several_hosts = Counter(name for name, _, _ in things), len({host for _, host, _ in things}) > 1
    short, found = short_names(counts), []
    for name, host, process in things:
        where = ", ".join(shorten(str(part), 24) for part in (several_hosts and host, process) if part)
        found.append(f"{short[name]} ({where})" if counts[name] > 1 and where else short[name])
    return found


def _with_ranks(report: Report, table: Table, codes: Ints, names: Sequence[str]) -> list[str]:
    """In a job, the names of executors or streams begin with their rank, which also sorts them by it."""
    ranks = np.full(len(names) + 1, ABSENT)  # the extra one is for rows with none
    if len(report.ranks) > 1:
        ranks[codes] = table.rank
    return [name if rank == ABSENT else f"rank {rank} {name}" for name, rank in zip(names, ranks, strict=False)]


class Names:
    def __init__(self, report: Report, table: Table) -> None:
        self._table, self._pool_executors = table, report.blame.pool_executors
        executors = _with_ranks(report, table, table.executor, [each.name for each in table.executors])
        streams = [" ".join(filter(None, (s.device, s.name and f"stream {s.name}"))) for s in table.streams]
        streams = _with_ranks(report, table, table.stream, streams)
        self.executors = _told_apart([(n, e.host, e.pid) for n, e in zip(executors, table.executors, strict=True)])
        self.streams = _told_apart([(n, s.host, s.pid) for n, s in zip(streams, table.streams, strict=True)])
        self.devices = _told_apart([(each.name, each.host, each.uuid) for each in table.devices])
        self.models = short_names({label.model or "no model" for label in table.labels})
        # A profiler's ranges on the host are only context, and would take every colour.
        rows = np.flatnonzero(np.isin(table.kind, (TASK, ITERATION) if table.kernels else (TASK, ITERATION, PART)))
        weights = np.maximum(table.weight[rows], 1)  # a blocker that only `keep_slow` kept needs a colour too
        spent = table.spent_ns("gpu", rows) if report.is_profile else table.total_ns[rows]
        time = np.bincount(table.label[rows], spent * weights, len(table.labels))
        self.leading = [table.labels[code] for code in np.argsort(-time, kind="stable")[: len(COLOURS)] if time[code]]
        self._of_units = {table.labels[code] for code in np.unique(table.label[table.kind >= GROUP]).tolist()}

    def colour(self, label: Label) -> str:
        if label in self.leading:
            return COLOURS[self.leading.index(label)]
        return _UNIT if label in self._of_units else _GREY

    def model_colour(self, model: str | None) -> str:
        return self.colour(next((label for label in self.leading if label.model == model), Label(model, "")))

    def queues(self, codes: Sequence[int]) -> list[str]:
        """The names of the queues that `Blame.queues` numbers."""
        things: list[tuple[str, object, object]] = []
        for code in codes:
            pool = code - len(self.executors)
            members = self._pool_executors.get(pool, [])
            owner = self._table.executors[members[0]] if len(members) else None
            name = self._table.pools[pool] if pool >= 0 else "no executor" if code == ABSENT else self.executors[code]
            things.append((name, owner.host, owner.pid) if owner else (name, None, None))
        return _told_apart(things)
