"""`gputrace.load`, which reads a recording's tasks for the user's own analysis."""

import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from gputrace.readers.recording import Recording
from gputrace.schema.attributes import BY_FIELD, OPEN_TEXTS, READING_FIELDS
from gputrace.schema.record import Record

_PANDAS_TYPES = {int: "Int64", float: "float64", bool: "boolean"}  # the nullable ones keep nanoseconds exact
_NOT_COLUMNS = (
    *("kind", "dropped", "resource", "attributes", "marks", "links", "trace_state", "random_trace_id"),
    *(*READING_FIELDS, *OPEN_TEXTS, "open_count"),
)


class Tasks(list[Record]):
    """A recording's tasks, by start. `dropped` counts those that it lost, and `skipped` its torn or corrupt records."""

    def __init__(self, tasks: Iterable[Record] = (), dropped: int = 0, skipped: int = 0) -> None:
        super().__init__(tasks)
        self.dropped = dropped
        self.skipped = skipped

    def __repr__(self) -> str:
        return f"<{len(self):,} gputrace task{'s' * (len(self) != 1)}>"

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each task, and a column for each field, attribute and mark."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas() needs pandas: pip install pandas") from None

        columns = {}
        for name in (*(field.name for field in fields(Record) if field.name not in _NOT_COLUMNS), "total_ns"):
            kind = BY_FIELD[name].type if name in BY_FIELD else int if name.endswith("_ns") else str
            columns[name] = pandas.Series([getattr(task, name) for task in self], dtype=_PANDAS_TYPES.get(kind))
        columns["start"] = pandas.to_datetime(columns["start_ns"].astype("int64"), unit="ns", utc=True)
        extras: dict[str, dict[int, Any]] = {}
        for row, task in enumerate(self):
            marks = {f"mark.{name}_ns": time_ns - task.start_ns for name, time_ns in sorted(task.marks, reverse=True)}
            for name, value in {**task.resource, **task.attributes, **marks}.items():
                extras.setdefault(f"user.{name}" if name in columns else name, {})[row] = value
        for name, values in extras.items():
            kinds = set(map(type, values.values()))
            dtype = _PANDAS_TYPES.get(kinds.pop()) if len(kinds) == 1 else "object"
            columns[name] = pandas.Series([values.get(row) for row in range(len(self))], dtype=dtype)
        return pandas.DataFrame(columns)


def load(path: str | os.PathLike[str], *more_paths: str | os.PathLike[str]) -> Tasks:
    """Read the tasks of files or directories in any format that `gputrace report` reads. Raises `InputError`."""
    recording = Recording([os.path.expanduser(each) for each in (path, *more_paths)], bounded=False)
    tasks = Tasks()
    for record in recording:
        if record.kind == "task":
            tasks.append(record)
        elif record.kind == "loss":
            tasks.dropped += record.dropped or 0
    tasks.sort(key=lambda task: (task.start_ns, task.span_id))
    tasks.skipped = recording.skipped
    return tasks
