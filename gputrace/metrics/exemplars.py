"""Exemplars: for each bucket of a latency histogram, the latest exported span that fell in it."""

import struct
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from gputrace.metrics.totals import Key, Series, Totals, gen_ai_labels
from gputrace.schema import metrics
from gputrace.schema.metrics import DURATION_BOUNDS_NS, Instrument
from gputrace.schema.record import Record

_MARKER = "exemplar"  # begins the key of an exemplar in a file of series
_IDS = struct.Struct("6I")  # words small enough for the doubles of that file
_MOST_PENDING = 4096
_DURATIONS = {"task": metrics.TASK_DURATION, "request": metrics.REQUEST_DURATION, "step": metrics.STEP_DURATION}


class Exemplar(NamedTuple):
    time_ms: int  # when the span ended. It is first, so that the later of two is the greater
    value_ns: int
    trace_id: str
    span_id: str


Exemplars: TypeAlias = dict[Key, dict[int, Exemplar]]  # by histogram, and by the index of the bucket


class ExemplarPicker:
    """Keeps one exported record for each label and bucket. All other work waits until they are taken."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._pending: dict[object, Record] = {}

    def note(self, exported: Sequence[Record]) -> None:
        if len(pending := self._pending) < _MOST_PENDING:
            for r in exported:
                pending[r.kind, r.model, r.action, bisect_left(DURATION_BOUNDS_NS, r.end_ns - r.start_ns)] = r

    def take(self) -> Exemplars:
        """Return those noted since the last call."""
        pending, self._pending = self._pending, {}
        found: Exemplars = {}
        for record in list(pending.values()):
            for instrument, value_ns, labels in _measurements(record):
                exemplar = Exemplar(record.end_ns // 10**6, value_ns, record.trace_id, record.span_id)
                bucket = bisect_left(instrument.bounds, value_ns)
                keep_later(found, self._totals.key(instrument, *labels), bucket, exemplar)
        return found


def _measurements(record: Record) -> Iterator[tuple[Instrument, int, Sequence[str | None]]]:
    who = record.model, record.action
    if record.kind in _DURATIONS:
        yield _DURATIONS[record.kind], record.total_ns, who
    if record.kind != "task":
        return
    if record.queue_ns is not None:
        yield metrics.PHASE_DURATION, record.queue_ns, (*who, "queue")
    if record.token_gap_max_ns is not None:
        yield metrics.TOKEN_GAP, record.token_gap_max_ns, who
    if record.first_token_ns is not None and record.result == "ok":
        yield metrics.FIRST_TOKEN, record.first_token_ns, gen_ai_labels(record)
        yield metrics.GENERATION_DURATION, record.total_ns, (*gen_ai_labels(record), "")


def keep_later(exemplars: Exemplars, key: Key, bucket: int, exemplar: Exemplar) -> None:
    buckets = exemplars.setdefault(key, {})
    buckets[bucket] = max(exemplar, buckets.get(bucket, exemplar))


def to_series(exemplars: Exemplars) -> Series:
    """Return them as entries for a file of series. Each ends with a checksum, as it may be read half written."""
    entries = {}
    for key, buckets in exemplars.items():
        for bucket, (time_ms, value_ns, trace_id, span_id) in buckets.items():
            words = [time_ms, value_ns, *_IDS.unpack(bytes.fromhex(trace_id + span_id))]
            entries[_MARKER, str(bucket), *key] = [*words, sum(words) % 2**32]
    return entries


def move_from_series(series: Series, exemplars: Exemplars, fold: Callable[[Key], Key]) -> None:
    """Take the entries of `to_series` out of `series`, and keep those that are whole."""
    for entry in [key for key in series if key[0] == _MARKER]:
        *words, checksum = series.pop(entry)
        if sum(words) % 2**32 == checksum:
            ids = _IDS.pack(*words[2:]).hex()
            keep_later(exemplars, fold(entry[2:]), int(entry[1]), Exemplar(words[0], words[1], ids[:32], ids[32:]))
