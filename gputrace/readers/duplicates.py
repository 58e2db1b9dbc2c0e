"""Drop the spans that have been seen before, at a cost of eight bytes a span."""

import itertools

import numpy as np
from numpy.typing import NDArray

from gputrace.schema.record import Record


class SeenSpans:
    """The set of spans seen so far, as sorted runs of 64-bit hashes that are merged as they grow.

    Among ten million spans, two collide once in 370,000 reads.
    """

    def __init__(self) -> None:
        self._runs: list[NDArray[np.int64]] = []

    def new_among(self, records: list[Record]) -> list[Record]:
        hashes = np.array([hash(record.span_id + record.trace_id) for record in records], dtype=np.int64)
        fresh, places = np.unique(hashes, return_index=True)
        for run in self._runs:
            unseen = run[np.minimum(run.searchsorted(fresh), len(run) - 1)] != fresh
            fresh, places = fresh[unseen], places[unseen]
        if len(fresh):
            self._add(fresh)
        if len(fresh) == len(records):
            return records
        keep = np.zeros(len(records), dtype=bool)
        keep[places] = True
        return list(itertools.compress(records, keep))

    def _add(self, run: NDArray[np.int64]) -> None:
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")  # which merges two sorted halves in one pass
        self._runs.append(run)
