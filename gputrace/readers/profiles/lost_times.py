"""Leave out events whose times the profiler lost, which it writes as 0 or as a number far from all the others."""

import numpy as np
from numpy.typing import NDArray

from gputrace.readers.context import ReadContext
from gputrace.readers.profiles.events import CALL_WIDTH, RANGE_WIDTH, WORK_WIDTH, Events, Rows, column, launches, rows

_DAY_NS = 86_400 * 10**9  # no profile has so long a pause
_SECOND_NS = 10**9


def drop_lost_times(events: Events, context: ReadContext) -> None:
    work, calls = rows(events.work, WORK_WIDTH), rows(events.calls, CALL_WIDTH)
    if not len(work):
        return
    starts_ns = np.concatenate([work[:, 0], calls[:, 1]])
    earliest_ns, latest_ns = _period(np.sort(starts_ns[starts_ns > 0]))

    def within(start_ns: Rows, end_ns: Rows) -> NDArray[np.bool_]:
        # A clock that starts with the trace may truly give 0, but then other events follow soon.
        known = (start_ns > 0) | (earliest_ns < 60 * _SECOND_NS)
        return known & (start_ns >= earliest_ns - _DAY_NS) & (end_ns - _DAY_NS <= latest_ns)

    calls = calls[within(calls[:, 1], calls[:, 1])]
    kept = within(work[:, 0], work[:, 0] + work[:, 1])
    kept &= (work[:, 0] > 0) | (work[:, 1] > 0) | (launches(work, calls)[0] <= 0)
    events.calls = column(calls)
    for by_thread in events.operators, events.annotations, events.others:
        for thread, values in by_thread.items():
            table = rows(values, RANGE_WIDTH)
            if not (good := within(table[:, 0], table[:, 1])).all():
                by_thread[thread] = column(table[good])
    if lost := int((~kept).sum()):
        events.work = column(work[kept])
        context.skip("the profiler lost the times of all its kernels and copies", lost)
        context.note("The profiler lost the times of some kernels or copies, so busy time leaves them out.")


def _period(sorted_ns: Rows) -> tuple[int, int]:
    """The first and the last of the largest run of times that has no pause of a day."""
    if not len(sorted_ns):
        return 0, 0
    edges = np.concatenate([[0], np.flatnonzero(np.diff(sorted_ns) > _DAY_NS) + 1, [len(sorted_ns)]])
    largest = np.diff(edges).argmax()
    return int(sorted_ns[edges[largest]]), int(sorted_ns[edges[largest + 1] - 1])
