"""Drop the spans that have been seen before, at a cost of eight bytes a span."""

import itertools

import numpy as np
from numpy.typing import NDArray

from gputrace.readers.span_columns import SpanColumns, id_words
from gputrace.schema.record import Record


class SeenSpans:
    """The set of spans seen so far, as sorted runs of 64-bit hashes that are merged as they grow.

    Among ten million spans, two collide once in 370,000 reads.
    """

    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []

    def new_among(self, records: list[Record]) -> list[Record]:
        trace_ids = id_words([record.trace_id for record in records]).reshape(-1, 2)
        is_new = self._are_new(trace_ids, id_words([record.span_id for record in records]))
        return records if is_new.all() else list(itertools.compress(records, is_new))

    def new_in(self, spans: SpanColumns) -> SpanColumns:
        return spans.where(self._are_new(spans.trace_ids(), spans.ids("span_id")))

    def _are_new(self, trace_ids: NDArray[np.uint64], span_ids: NDArray[np.uint64]) -> NDArray[np.bool_]:
        hashes = _scrambled(_scrambled(trace_ids[:, 0]) + trace_ids[:, 1]) + span_ids
        fresh, places = np.unique(hashes, return_index=True)
        for run in self._runs:
            unseen = run[np.minimum(run.searchsorted(fresh), len(run) - 1)] != fresh
            fresh, places = fresh[unseen], places[unseen]
        if len(fresh):
            self._add(fresh)
        is_new = np.zeros(len(hashes), dtype=bool)
        is_new[places] = True
        return is_new

    def _add(self, run: NDArray[np.uint64]) -> None:
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")  # which merges two sorted halves in one pass
        self._runs.append(run)


def _scrambled(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A one-to-one mapping in which every bit affects every other, so that ids which are counters do not cancel."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words = (words ^ (words >> np.uint64(31))) * np.uint64(multiplier)
    return words ^ (words >> np.uint64(31))
