"""The events of one profiled process, in columns."""

import itertools
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputrace.readers.json_scanner import valid_text

Rows = NDArray[np.int64]

ABSENT = -1
WORK_WIDTH, CALL_WIDTH, RANGE_WIDTH = 8, 3, 3
LONGEST_LABEL = 4096  # many tasks may share one, and an export repeats it in each


def _numbering() -> defaultdict[Any, int]:
    """A dict that gives each new key the next number, so that `list` of it turns numbers back into keys."""
    return defaultdict(itertools.count().__next__)


def column(table: Rows | None = None) -> "array[int]":
    return array("q") if table is None else array("q", table.tobytes())


def rows(values: "array[int]", width: int) -> Rows:
    return np.frombuffer(values, dtype=np.int64).reshape(-1, width)


@dataclass
class Events:
    """A process's events, with times in nanoseconds from `base_ns`. The comments give each column's row."""

    service: str = "pytorch"
    base_ns: int = 0
    host: str | None = None
    pid: int | None = None
    rank: int | None = None
    instance: str | None = None  # tells it from other processes where it has no rank
    names: dict[str, int] = field(default_factory=_numbering)
    threads: dict[tuple[str, str], int] = field(default_factory=_numbering)  # pid, tid
    streams: dict[tuple[str, str, str], int] = field(default_factory=_numbering)  # device, stream, its pid in a viewer
    # Start, length, stream, correlation, name, category, bytes, process group.
    work: "array[int]" = field(default_factory=column)
    calls: "array[int]" = field(default_factory=column)  # correlation, start, thread
    # By thread: start, end, name. `others` label no work, and only say what the host was doing.
    operators: "dict[int, array[int]]" = field(default_factory=lambda: defaultdict(column))
    annotations: "dict[int, array[int]]" = field(default_factory=lambda: defaultdict(column))
    others: "dict[int, array[int]]" = field(default_factory=lambda: defaultdict(column))

    # The id of the traced span that an annotation stands for, by its start, end and name.
    span_ids: dict[tuple[int, ...], str] = field(default_factory=dict)

    def name(self, text: object) -> int:
        return self.names[valid_text(str(text or "")[:LONGEST_LABEL])]

    def devices(self) -> list[str]:
        """The devices that have work, in numerical order."""
        streams = list(self.streams)
        found = {streams[at][0] for at in np.unique(rows(self.work, WORK_WIDTH)[:, 2]).tolist()}
        return sorted(found, key=lambda device: (len(device), device))


def launches(work: Rows, calls: Rows) -> tuple[Rows, Rows]:
    """When, and on which thread, each piece of work was launched. A runtime call may wrap a driver call."""
    calls = calls[calls[:, 0] != ABSENT]
    calls = np.concatenate([calls[np.lexsort((calls[:, 1], calls[:, 0]))], [[2**63 - 1, ABSENT, ABSENT]]])
    found = calls[calls[:, 0].searchsorted(work[:, 3])]
    found[found[:, 0] != work[:, 3]] = ABSENT
    return found[:, 1], found[:, 2]
