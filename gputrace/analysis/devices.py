"""Each device in depth: why it was idle, and what its streams ran."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from gputrace.analysis import device_work
from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.device_work import NamedTime, Overlap, StreamUse
from gputrace.analysis.idle import explain_idleness
from gputrace.analysis.intervals import split_by
from gputrace.analysis.occupancy import DeviceUse
from gputrace.analysis.table.table import ABSENT, GROUP, PART, STEP, Ints, Table


@dataclass(frozen=True, slots=True)
class DeviceDetail:
    """What a sample cannot give is `None`, or empty."""

    use: DeviceUse
    ranks: tuple[int, ...]  # that used it
    steps: int  # of the processes that used it
    execs: int
    span_ns: int  # the period, or the part of it that its ranks recorded
    idle_ns: int | None
    warm_up_ns: int  # the idle time in a loop's first step
    idle_causes: tuple[Share, ...]
    streams: tuple[StreamUse, ...]
    overlap: Overlap | None
    host_paced_share: float
    operators: tuple[NamedTime, ...]
    kernels: tuple[NamedTime, ...]

    @property
    def idle_share(self) -> float | None:
        return None if self.idle_ns is None else self.idle_ns / max(1, self.span_ns)


class DeviceVerdict(NamedTuple):
    """Something that cost a device time. The costliest of each kind becomes a finding."""

    kind: str
    text: str  # follows the device's name
    advice: str | None
    lost: float  # the share of the time
    lost_ns: float = 0


def own_period(table: Table, rows: Ints, period: tuple[int, int]) -> tuple[int, int]:
    """The part of the period that these rows span. The clocks of other hosts may make the period far longer."""
    if not len(rows := rows[table.kind[rows] != PART]):
        return period
    since = min(max(period[0], int(table.start_ns[rows].min())), period[1])
    return since, max(since, min(period[1], int(table.end_ns(rows).max())))


def device_details(causes: Causes, uses: Sequence[DeviceUse], period: tuple[int, int]) -> tuple[DeviceDetail, ...]:
    table, details = causes.table, []
    if not uses:
        return ()
    every = np.flatnonzero((table.phase_ns["gpu"] >= 0) & (table.kind < GROUP)).astype(np.int32)
    timed_by = {code: every[at] for code, at in split_by(table.device[every])}
    rows_by = {code: at.astype(np.int32) for code, at in split_by(table.process)}
    for use in uses:
        timed = timed_by.get(use.code, every[:0])
        rows = np.concatenate([every[:0], *(rows_by[code] for code in np.unique(table.process[timed]).tolist())])
        ranks = tuple(rank for rank in np.unique(table.rank[timed]).tolist() if rank != ABSENT)
        span = own_period(table, rows, period) if ranks else period
        idleness = None if table.estimated or not len(timed) else explain_idleness(causes, timed, rows, span)
        start, end = table.interval_ns("gpu", timed)
        timed = timed[(start <= span[1]) & (end >= span[0])]
        del start, end
        roles = device_work.roles_of(table, timed)
        detail = DeviceDetail(
            use=use,
            ranks=ranks,
            steps=int((table.kind[rows] == STEP).sum()),
            execs=len(timed),
            span_ns=span[1] - span[0],
            idle_ns=idleness.idle_ns if idleness else None,
            warm_up_ns=idleness.warm_up_ns if idleness else 0,
            idle_causes=idleness.causes if idleness else (),
            streams=device_work.stream_uses(table, timed, roles, span),
            overlap=device_work.overlap_of(table, timed, roles, span) if idleness else None,
            host_paced_share=device_work.host_paced_share(table, timed[roles == device_work.COMPUTE]),
            operators=device_work.kernel_times(table, timed, attrgetter("operator")),
            kernels=device_work.kernel_times(table, timed, attrgetter("name")),
        )
        details.append(detail)
    return tuple(details)
