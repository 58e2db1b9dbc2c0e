"""The counts, lengths and causes of the spans that ended in the last minute, whatever the sample rate."""

import time
from collections import deque
from random import Random

from gputrace.core.span import Span
from gputrace.pipeline.progress import Key, Progress, key_of
from gputrace.pipeline.span_times import length_of
from gputrace.schema.live import SHOWN_KINDS, WINDOW_NS, Latencies
from gputrace.schema.record import OTHER, Record

_SLICE_NS = 5_000_000_000
_MOST_KEYS = 200
# Beyond this many spans of one key in a slice, a sample of each round is measured, so a busy process pays little.
_MOST_EXACT, _MOST_LENGTHS = 1500, 32


class RecentSpans:
    """The figures of the last minute, in slices. It also tells `progress` what has ended. Only the writer uses it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._since_ns = time.monotonic_ns()
        self._slices: deque[tuple[int, dict[Key, Latencies]]] = deque(maxlen=WINDOW_NS // _SLICE_NS + 1)
        self._first_among = Random().randrange

    def add(self, spans: list[Span]) -> None:
        """Take spans that have one kind and one site."""
        now_ns = time.monotonic_ns()
        self._progress.note_ended(spans, now_ns)
        if spans[0].kind in SHOWN_KINDS:
            self._count(self._latencies(key_of(spans[0]), now_ns), spans)

    def _count(self, latencies: Latencies, spans: list[Span]) -> None:
        latencies.count += len(spans)
        latencies.failed += [span.result for span in spans].count("failed")
        step = 1 if latencies.count <= _MOST_EXACT else (len(spans) - 1) // _MOST_LENGTHS + 1
        for span in spans[self._first_among(step) :: step] if step > 1 else spans:
            latencies.add_length(length_of(span), step)

    def add_explained(self, record: Record) -> None:
        if record.cause_kind is not None and record.kind in SHOWN_KINDS:
            cause = record.cause_kind, record.cause_name, record.cause_where, record.cause_ns or 0
            key = record.kind, (record.model, record.action)
            self._latencies(key, time.monotonic_ns()).add_slow((record.total_ns, *cause))

    def _latencies(self, key: Key, now_ns: int) -> Latencies:
        if not self._slices or now_ns - self._slices[-1][0] >= _SLICE_NS:
            self._slices.append((now_ns, {}))
        by_key = self._slices[-1][1]
        if key not in by_key and len(by_key) >= _MOST_KEYS:
            key = key[0], (OTHER, OTHER)
        return by_key.get(key) or by_key.setdefault(key, Latencies(key[0], *key[1]))

    def last_minute(self) -> tuple[int, list[Latencies]]:
        """Return how long a period the figures cover, up to now, and the figures."""
        now_ns, totals = time.monotonic_ns(), dict[Key, Latencies]()
        since_ns = max(self._since_ns, now_ns - WINDOW_NS)
        for start_ns, by_key in self._slices:
            if start_ns + _SLICE_NS > now_ns - WINDOW_NS:
                since_ns = min(since_ns, start_ns)
                for key, latencies in by_key.items():
                    totals.setdefault(key, Latencies(key[0], *key[1])).add(latencies)
        return now_ns - since_ns, list(totals.values())
