"""The figures of each rank of a job. All are lengths of time, so the clocks of different hosts need not agree."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.device_work import COLLECTIVE, roles_of
from gputrace.analysis.devices import DeviceDetail, own_period
from gputrace.analysis.intervals import split_by, union_ns
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.table.table import ABSENT, GROUP, STEP, Ints, Table

_PROFILER_STEP = "ProfilerStep"


@dataclass(frozen=True, slots=True)
class RankRow:
    rank: int
    steps: int
    step: Figures | None
    causes: tuple[Share, ...]  # of its steps
    span_ns: int  # the part of the period that it recorded
    collective_ns: int | None
    devices: tuple[DeviceDetail, ...]
    device_busy_ns: int | None  # summed over its devices, with collectives
    step_rows: Ints = field(repr=False, compare=False)
    collective_rows: Ints = field(repr=False, compare=False)  # kernels, by start

    @property
    def device_busy_share(self) -> float | None:
        busy_ns = self.device_busy_ns
        return None if busy_ns is None else busy_ns / max(1, self.span_ns * len(self.devices))


def _busy_ns(table: Table, rows: Ints, period: tuple[int, int]) -> int:
    rows = rows[(table.phase_ns["gpu"][rows] >= 0) & (table.kind[rows] < GROUP)]
    return sum(union_ns(*table.interval_ns("gpu", rows[at]), period) for _, at in split_by(table.device[rows]))


def summarise_ranks(causes: Causes, devices: Sequence[DeviceDetail], period: tuple[int, int]) -> tuple[RankRow, ...]:
    table, found = causes.table, []
    ranked = np.flatnonzero(table.rank != ABSENT).astype(np.int32)
    profiled = np.array([label.model == _PROFILER_STEP for label in table.labels], bool)
    for rank, at in split_by(table.rank[ranked]):
        rows = ranked[at]
        span = own_period(table, rows, period)
        begun = rows[(table.start_ns[rows] >= period[0]) & (table.start_ns[rows] < period[1])]
        steps = begun[table.kind[begun] == STEP]
        # A profiler's step may begin before the first kernel, and so before the period.
        marked = rows[(table.kind[rows] == GROUP) & profiled[table.label[rows]]]
        marked = marked[(table.start_ns[marked] < period[1]) & (table.end_ns(marked) > period[0])]
        counted, kernels = steps if len(steps) else marked, begun[table.kernel[begun] != ABSENT]
        collectives = kernels[roles_of(table, kernels) == COLLECTIVE]
        weights = table.weight[steps]
        shares = causes.shares(steps, weights, not table.estimated) if weights.any() else ()
        collective_ns = int(table.spent_ns("gpu", collectives).sum()) if len(kernels) else None
        if share := sum(each.share for each in shares if each.kind == "collective"):
            collective_ns = round(share * float((table.total_ns[steps] * weights).sum()))
        own = tuple(device for device in devices if rank in device.ranks)
        row = RankRow(
            rank=rank,
            steps=round(float(table.weight[counted].sum())),
            step=figures(table.total_ns[counted], table.weight[counted]),
            causes=shares,
            span_ns=span[1] - span[0],
            collective_ns=collective_ns,
            devices=own,
            device_busy_ns=_busy_ns(table, rows, span) if own and not table.estimated else None,
            step_rows=steps,
            collective_rows=collectives[np.argsort(table.interval_ns("gpu", collectives)[0], kind="stable")],
        )
        found.append(row)
    return tuple(found)
