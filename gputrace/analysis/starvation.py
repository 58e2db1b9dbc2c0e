"""Tell a worker that a slow producer starves from one that serves a light load."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.explanation import Explanation
from gputrace.analysis.findings import Finding
from gputrace.analysis.holds import EXECUTORS
from gputrace.analysis.intervals import split_by, union_ns
from gputrace.analysis.table.table import ABSENT, GROUP, Ints, shorten
from gputrace.analysis.wording import duration, percent

_FEWEST = 20
_STEADY = 1.5  # the upper quartile of the gaps between items, over the lower; for random arrivals it is 4.8
_LONGEST_PAUSE = 0.2  # of the time
_LEAST_BUSY, _MOST_BUSY = 0.1, 0.6
_BETWEEN_PROCESSES = ("Queue-", "JoinableQueue-", "SimpleQueue-")


def _starved_workers(blame: Blame, rows: Ints) -> Iterator[Finding]:
    """The consumers of a multiprocessing queue that another loop feeds, without a pause, more slowly than they work."""
    table = blame.table
    if table.estimated or table.dropped or (table.kind > GROUP).any():  # requests and steps have their own causes
        return
    rows = rows[(table.pool[rows] != ABSENT) & (table.phase_ns["queue"][rows] >= 0)]
    for code, at in split_by(table.pool[rows]):
        if len(at) < _FEWEST or not table.pools[code].startswith(_BETWEEN_PROCESSES):
            continue
        own = rows[at]
        gaps = np.diff(np.sort(table.start_ns[own]))
        low, usual, high = np.quantile(gaps, (0.25, 0.5, 0.75))
        period = int(table.start_ns[own].min()), int(table.end_ns(own).max())
        span_ns = max(1, period[1] - period[0])
        if high > _STEADY * low or gaps.max() > _LONGEST_PAUSE * span_ns:
            continue
        place = blame.place(EXECUTORS, len(table.executors) + code)
        held_ns = int((place.end_ns.clip(*period) - place.start_ns.clip(*period)).sum())
        busy = held_ns / span_ns / max(1, place.workers)
        empty = 1 - union_ns(*table.interval_ns("queue", own), period) / span_ns
        if _LEAST_BUSY <= busy <= _MOST_BUSY and empty >= 1 - busy - _LEAST_BUSY:
            label = table.labels[int(np.bincount(table.label[own]).argmax())]
            yield Finding(
                "starved_worker",
                f"{label} is starved of input: it was idle for {percent(1 - busy)} of the time, with "
                f"{shorten(table.pools[code])} empty. An item comes every {duration(float(usual))} and takes "
                f"{duration(held_ns / len(own))}, so whatever fills the queue sets the pace.",
                (1 - busy) * span_ns,
            )


def with_starvation(explanation: Explanation, blame: Blame, rows: Ints) -> Explanation:
    """Add a finding for each starved queue. No task of such a run is slow, so it would otherwise read as healthy."""
    if not (starved := tuple(_starved_workers(blame, rows))):
        return explanation
    sentences = explanation.without_calm().sentences
    return replace(explanation, sentences=sentences, findings=(*explanation.findings, *starved))
