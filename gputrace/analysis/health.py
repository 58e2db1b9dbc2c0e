"""What NVML said of each device over the reported period: in all, and over time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gputrace.analysis.readings import ReadingSeries, covered_share
from gputrace.analysis.table.table import Device, Floats, Table

_MOST_POINTS = 300


class HealthPoint(NamedTuple):
    """A reading, or in a long recording the mean of several; of memory and processes, their highest."""

    start_ns: int
    end_ns: int
    utilization: float | None  # the share of the time in which a kernel of any process ran
    stream_share: float | None  # the share in which a stream had traced work, which a sample cannot give
    memory_used_bytes: int | None
    power_w: float | None
    clock_mhz: float | None
    throttled_share: float | None  # for the reason that held longest
    other_processes: int | None


@dataclass(frozen=True, slots=True)
class DeviceHealth:
    """What the device does not give is `None`."""

    code: int
    device: Device
    product: str | None
    measured_ns: int  # the part of the period that the readings cover
    overall: HealthPoint
    memory_total_bytes: int | None
    power_limit_w: float | None
    clock_max_mhz: int | None
    energy_j: float | None
    throttled: Mapping[str, float | None]  # the share of the measured time, by reason
    series: tuple[HealthPoint, ...]


def highest(values: Floats) -> int | None:
    return None if np.isnan(values).all() else int(np.nanmax(values))


def device_health(table: Table, series: ReadingSeries) -> DeviceHealth:
    figures, count = series.figures, len(series.end_ns)
    power_w, throttled = figures["power_mw"] / 1e3, np.fmax.reduce(list(series.throttled.values()))
    stream_share = covered_share(table, series.timed, series.start_ns, series.end_ns)
    if table.estimated or table.dropped:
        stream_share[:] = np.nan

    def point(first: int, stop: int) -> HealthPoint:
        own = slice(first, stop)
        return HealthPoint(
            start_ns=int(series.start_ns[first]),
            end_ns=int(series.end_ns[stop - 1]),
            utilization=series.mean(series.utilization, own),
            stream_share=series.mean(stream_share, own),
            memory_used_bytes=highest(figures["memory_used_bytes"][own]),
            power_w=series.mean(power_w, own),
            clock_mhz=series.mean(figures["clock_mhz"], own),
            throttled_share=series.mean(throttled, own),
            other_processes=highest(series.other_processes[own]),
        )

    step, limit_mw = -(-count // _MOST_POINTS), highest(figures["power_limit_mw"])
    points = [point(first, min(first + step, count)) for first in range(0, count, step)]
    return DeviceHealth(
        code=series.code,
        device=series.device,
        product=series.product,
        measured_ns=int(series.length_ns.sum()),
        overall=point(0, count),
        memory_total_bytes=highest(figures["memory_total_bytes"]),
        power_limit_w=None if limit_mw is None else limit_mw / 1e3,
        clock_max_mhz=highest(figures["clock_max_mhz"]),
        energy_j=None if np.isnan(series.energy_j).all() else float(np.nansum(series.energy_j)),
        throttled={reason: series.mean(shares) for reason, shares in series.throttled.items()},
        series=tuple(each for each in points if each.end_ns > each.start_ns),
    )
