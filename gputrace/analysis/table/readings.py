"""The readings of devices in a recording. They are no rows of a `Table`, as they are no work."""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputrace.analysis.table.open_reports import PROCESS_KEYS
from gputrace.schema.attributes import READING_FIELDS
from gputrace.schema.record import AttributeValue, Record

COLUMNS = ("start_ns", "end_ns", *READING_FIELDS)


class ReadingSource(NamedTuple):
    """A device, and the process that read it."""

    host: AttributeValue | None
    uuid: str | None
    name: str | None
    product: AttributeValue | None
    pid: AttributeValue | None
    instance: AttributeValue | None


class ReadingColumns(dict[ReadingSource, "array[int]"]):
    """For each source, its readings one after another, with -1 for what was not measured."""

    def add(self, record: Record) -> None:
        host, pid, instance = map(record.resource.get, PROCESS_KEYS)
        source = ReadingSource(
            host, record.device_uuid, record.device, record.attributes.get("hw.model"), pid, instance
        )
        values = (getattr(record, name) for name in COLUMNS)
        self.setdefault(source, array("q")).extend([-1 if value is None else value for value in values])

    def merge(self, other: "ReadingColumns") -> None:
        for source, values in other.items():
            self.setdefault(source, array("q")).extend(values)

    def finish(self) -> dict[ReadingSource, NDArray[np.int64]]:
        """For each source, a row for each reading and a column for each of `COLUMNS`."""
        return {source: np.asarray(values).reshape(-1, len(COLUMNS)) for source, values in self.items()}
