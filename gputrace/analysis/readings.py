"""One series of readings for each device, from those of all the processes that read it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.intervals import open_at, split_by
from gputrace.analysis.table.readings import COLUMNS, ReadingSource
from gputrace.analysis.table.table import ABSENT, GROUP, Device, Floats, Ints, Mask, Table
from gputrace.schema.record import THROTTLE_REASONS

# A process has a context before its first exec, and a count of processes may be ten seconds old.
_OWN_MARGIN_NS = 11 * 10**9
_START, _END, _ENERGY = map(COLUMNS.index, ("start_ns", "end_ns", "energy_mj"))


@dataclass(frozen=True, eq=False)
class ReadingSeries:
    """Readings in order that do not overlap. A figure that was not measured is NaN."""

    device: Device
    code: int  # in the table's devices, or ABSENT if no exec on it has ended
    product: str | None
    timed: Ints  # the rows of the execs on it
    start_ns: Ints  # cut to the reported period
    end_ns: Ints
    figures: Mapping[str, Floats]  # by the names of a record's fields
    energy_j: Floats  # used in each
    throttled: Mapping[str, Floats]  # the share of each, by reason
    other_processes: Floats  # beyond those that the recording has

    @property
    def length_ns(self) -> Ints:
        return self.end_ns - self.start_ns

    @property
    def utilization(self) -> Floats:
        return self.figures["utilization_percent"] / 100

    def mean(self, values: Floats, chosen: Mask | slice = slice(None)) -> float | None:
        """The mean over time, of the chosen readings that have a value."""
        values, weights = values[chosen], self.length_ns[chosen] + 1.0  # a process's first reading has no length
        known = ~np.isnan(values)
        return float(np.average(values[known], weights=weights[known])) if known.any() else None


def covered_share(table: Table, rows: Ints, since: Ints, until: Ints) -> Floats:
    """For each interval, the share of it in which any of these execs was on its stream."""
    if not len(rows):
        return np.zeros(len(since))
    start, end = map(np.sort, table.interval_ns("gpu", rows))
    np.maximum(start[1:], end[:-1], out=start[1:])  # which makes them disjoint, and keeps their union
    before = np.concatenate(([0], np.cumsum(end - start)))

    def covered_by(times: Ints) -> Ints:
        at = np.searchsorted(end, times).clip(max=len(end) - 1)
        covered: Ints = before[at] + (np.minimum(times, end[at]) - start[at]).clip(min=0)
        return covered

    return np.asarray((covered_by(until) - covered_by(since)) / np.maximum(until - since, 1))


def _with_energy_used(own: Ints) -> Ints:
    """One process's readings in order, with the energy since the one before in place of the driver's total."""
    own = own[np.argsort(own[:, _END], kind="stable")]
    total = own[:, _ENERGY]
    follows = np.concatenate(([False], (own[1:, _START] == own[:-1, _END]) & (total[:-1] >= 0)))
    own[:, _ENERGY] = np.where(follows, np.diff(total, prepend=0), ABSENT)  # negative, too, if the driver was reloaded
    return own


def _without_overlaps(readings: Ints) -> Ints:
    """Processes that share a device each read all of it, so one is followed for as long as it lasts."""
    readings = readings[np.lexsort((readings[:, _START], readings[:, _END]))]
    kept, reached = list[int](), -1
    for at, (start, end) in enumerate(readings[:, [_START, _END]].tolist()):
        # A new process's first reading has no length, and must not take over in the middle of another's.
        if reached <= start < end or not kept:
            kept.append(at)
            reached = end
    return readings[kept]


def _own_processes(table: Table, timed: Ints, sources: list[Ints], times: Ints) -> Ints:
    """How many processes of the recording may have had a context at each time, by their readings or their execs."""
    lives = [[(int(own[0, _START]), int(own[-1, _END])) for own in sources], []]
    for _, at in split_by(table.process[timed]):
        lives[1].append((int(table.start_ns[timed[at]].min()), int(table.end_ns(timed[at]).max())))
    bounds = (np.array(each, np.int64).reshape(-1, 2) for each in lives)
    counts = [open_at(times, own[:, 0] - _OWN_MARGIN_NS, own[:, 1] + _OWN_MARGIN_NS) for own in bounds]
    return np.max(counts, axis=0)  # type: ignore[no-any-return]


def reading_series(table: Table, period: tuple[int, int]) -> Iterator[ReadingSeries]:
    """The devices that were read in the period; or at any time, if the recording has only readings."""
    by_device: dict[tuple[object, str | None], list[ReadingSource]] = {}
    for source in table.readings:
        by_device.setdefault((source.host, source.uuid), []).append(source)
    since, until = period if len(table) else (0, np.iinfo(np.int64).max)
    codes = {(device.host, device.uuid): code for code, device in enumerate(table.devices)}
    for key, sources in sorted(by_device.items(), key=str):
        each_process = [_with_energy_used(table.readings[source]) for source in sources]
        readings = _without_overlaps(np.concatenate(each_process))
        if not len(readings := readings[(readings[:, _END] >= since) & (readings[:, _START] <= until)]):
            continue
        code, first = codes.get(key, ABSENT), min(sources, key=str)  # type: ignore[arg-type]
        is_timed = (table.device == code) & (table.phase_ns["gpu"] >= 0) & (table.kind < GROUP)
        timed = np.flatnonzero(is_timed & (code != ABSENT))
        figures = {name: np.where(own < 0, np.nan, own) for name, own in zip(COLUMNS, readings.T, strict=True)}
        start, end = (readings[:, column].clip(since, until) for column in (_START, _END))
        whole_ns = np.maximum(readings[:, _END] - readings[:, _START], 1)
        own_processes = _own_processes(table, timed, each_process, readings[:, _END])
        yield ReadingSeries(
            device=Device(first.name or "", first.uuid, first.host, None) if code == ABSENT else table.devices[code],
            code=code,
            product=None if first.product is None else str(first.product),
            timed=timed,
            start_ns=start,
            end_ns=end,
            figures=figures,
            energy_j=figures["energy_mj"] / 1e3 * (end - start) / whole_ns,
            throttled={each: (figures[f"throttled_{each}_ns"] / whole_ns).clip(max=1) for each in THROTTLE_REASONS},
            other_processes=(figures["device_processes"] - own_processes).clip(min=0),
        )
