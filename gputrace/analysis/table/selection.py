"""Which tasks a report is about. Those left out can still be what the others waited behind."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from gputrace.analysis.intervals import split_by
from gputrace.analysis.table.table import ABSENT, GROUP, REQUEST, STEP, TASK, Ints, Label, Table, shorten
from gputrace.errors import InputError
from gputrace.schema.record import AttributeValue, Record


@dataclass(frozen=True, slots=True)
class Moment:
    """A time counted from the recording's `start`, back from its `end`, or from the Unix `epoch`."""

    offset_ns: int
    origin: str = "start"

    def resolve(self, start_ns: int, end_ns: int) -> int:
        return {"start": start_ns + self.offset_ns, "end": end_ns - self.offset_ns}.get(self.origin, self.offset_ns)


def _matches(name: str | None, patterns: Sequence[str]) -> bool:
    return not patterns or any(name == pattern or fnmatchcase(name or "-", pattern) for pattern in patterns)


@dataclass(frozen=True, slots=True)
class Selection:
    """A report's filters. Names may hold wildcards, and a task is in the period if it was enqueued in it."""

    models: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    since: Moment | None = None
    until: Moment | None = None

    def period_ns(self, table: Table) -> tuple[int, int]:
        """The reported period: that of the tasks, requests and steps, narrowed by `since` and `until`."""
        start, end, since, until = self._bounds(table)
        since = min(max(start, since), end)
        return since, max(since, min(end, until))

    def _bounds(self, table: Table) -> tuple[int, int, int, int]:
        counted = (table.kind == TASK) | (table.kind >= REQUEST)
        rows = np.flatnonzero(counted if counted.any() else table.kind == GROUP)
        start, end = (int(table.start_ns[rows].min()), int(table.end_ns(rows).max())) if len(rows) else (0, 0)
        since = self.since.resolve(start, end) if self.since else np.iinfo(np.int64).min
        return start, end, since, self.until.resolve(start, end) if self.until else np.iinfo(np.int64).max

    def rows(self, table: Table, kind: int = TASK) -> Ints:
        wanted = [_matches(model, self.models) and _matches(action, self.actions) for model, action in table.labels]
        chosen = (table.kind == kind) & np.array(wanted, bool)[table.label]
        if self.since or self.until:
            _, _, since, until = self._bounds(table)
            chosen &= (table.start_ns >= since) & (table.start_ns < until)
        return np.flatnonzero(chosen).astype(np.int32)

    def admits(self, table: Table, open_work: Record) -> bool:
        """Whether an `open` span has the labels, and was open in the period."""
        _, _, since, until = self._bounds(table)
        has_labels = _matches(open_work.model, self.models) and _matches(open_work.action, self.actions)
        return has_labels and open_work.start_ns < until and open_work.end_ns >= since

    def check(self, table: Table) -> None:
        """Refuse filters that leave nothing of a recording, and say what it has."""
        if not len(table):
            return
        if table.by is not None and not table.by_values:
            raise InputError(f"No task has the attribute {table.by}.")
        if self == EVERYTHING or any(len(self.rows(table, kind)) for kind in (TASK, GROUP, REQUEST, STEP)):
            return
        if any(each.open_count and self.admits(table, each) for it in table.open_reports.values() for each in it):
            return
        for part, patterns in (("model", self.models), ("action", self.actions)):
            names = sorted({getattr(label, part) or "-" for label in table.labels})
            if not any(_matches(name, patterns) for name in names):
                near = difflib.get_close_matches(patterns[0], names, 8, 0) if len(names) > 8 else names
                has = ", ".join(map(shorten, near)) + (", ..." if len(near) < len(names) else "")
                raise InputError(f"No task has the {part} {' or '.join(patterns)}. The recording has {has}.")
        start, end, _, _ = self._bounds(table)
        raise InputError(f"No task passes all the filters. The recording lasts {(end - start) / 1e9:.3f} s.")


EVERYTHING = Selection()


def split_groups(
    table: Table, rows: Ints, by_value: Ints | None = None
) -> Iterator[tuple[Label, AttributeValue | None, Ints]]:
    """Split `rows` by label, and by the value of the table's `by` attribute, or by `by_value` in its place."""
    by_value = table.by_value if by_value is None else by_value
    for _, at in split_by(table.label[rows].astype(np.int64) << 32 | (by_value[rows] + 1)):
        value = by_value[rows[at[0]]]
        yield table.labels[table.label[rows[at[0]]]], None if value == ABSENT else table.by_values[value], rows[at]
