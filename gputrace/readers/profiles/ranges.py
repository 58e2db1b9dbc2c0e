"""Find the host range that lies around an instant."""

from array import array
from typing import NamedTuple

import numpy as np

from gputrace.readers.profiles.events import ABSENT, RANGE_WIDTH, Rows, rows


class Ranges(NamedTuple):
    """The nested host ranges of all threads. `table` has the rows start, end, name and parent."""

    table: Rows
    threads: dict[int, slice]

    @classmethod
    def of(cls, by_thread: "dict[int, array[int]]") -> "Ranges":
        tables, threads, count = [np.empty((0, 4), dtype=np.int64)], {}, 0
        for thread, column in by_thread.items():
            table = rows(column, RANGE_WIDTH)
            table = table[np.lexsort((-table[:, 1], table[:, 0]))]
            ends, parents = table[:, 1].tolist(), np.empty(len(table), dtype=np.int64)
            around: list[int] = []
            for at, end_ns in enumerate(ends):
                while around and ends[around[-1]] < end_ns:
                    around.pop()
                parents[at] = around[-1] + count if around else ABSENT
                around.append(at)
            tables.append(np.column_stack([table, parents]))
            threads[thread], count = slice(count, count + len(table)), count + len(table)
        return cls(np.concatenate(tables), threads)

    def innermost(self, threads: Rows, times_ns: Rows) -> Rows:
        """The row of the range around each instant, on its own thread."""
        found = np.full(len(times_ns), ABSENT)
        for thread, part in self.threads.items():
            mine = np.flatnonzero(threads == thread)
            begun = self.table[part, 0].searchsorted(times_ns[mine], side="right")
            found[mine] = np.where(begun > 0, begun - 1 + part.start, ABSENT)
        climbing = np.flatnonzero(found != ABSENT)
        while len(climbing := climbing[self.table[found[climbing], 1] <= times_ns[climbing]]):
            found[climbing] = self.table[found[climbing], 3]
            climbing = climbing[found[climbing] != ABSENT]
        return found
