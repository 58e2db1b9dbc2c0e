"""The series that come from the readings of devices. Those of two processes describe one thing, and are never added."""

import time
from collections.abc import Iterator

from gputrace.schema import metrics
from gputrace.schema.metrics import WHOLE, Instrument
from gputrace.schema.record import STALE_READING_NS, THROTTLE_REASONS, Record


def figures_of(reading: Record) -> Iterator[tuple[Instrument, tuple[str, ...], list[int]]]:
    """Each instrument that was measured, with its labels after the service's, and its figures.

    A gauge's value follows the time of its reading, so that of two lists the greater is always the later.
    """
    device, length_ns = (reading.device_uuid or "",), reading.total_ns
    used, total = reading.memory_used_bytes, reading.memory_total_bytes
    gauges = [
        (metrics.GPU_UTILIZATION, device, _scaled(reading.utilization_percent, WHOLE, 100)),
        (metrics.GPU_MEMORY_USAGE, device, used),
        (metrics.GPU_MEMORY_LIMIT, device, total),
        (metrics.GPU_MEMORY_UTILIZATION, device, _scaled(used, WHOLE, total)),
        (metrics.GPU_POWER, (*device, "gpu"), reading.power_mw),
        (metrics.GPU_CLOCK, device, _scaled(reading.clock_mhz, 10**6, 1)),
        (metrics.GPU_PROCESSES, device, reading.device_processes),
    ]
    for reason in THROTTLE_REASONS:
        share = _scaled(getattr(reading, f"throttled_{reason}_ns"), WHOLE, length_ns)
        gauges.append((metrics.GPU_THROTTLED, (*device, reason), share))
    for instrument, labels, value in gauges:
        if value is not None:
            yield instrument, labels, [reading.end_ns // 10**6, value]
    if reading.energy_mj is not None:
        yield metrics.GPU_ENERGY, (*device, "gpu"), [reading.energy_mj]


def _scaled(value: int | None, times: int, over: int | None) -> int | None:
    return None if value is None or not over else value * times // over


def is_stale(instrument: Instrument, figures: list[int]) -> bool:
    """Whether it is a gauge that nobody has read of late, as when the device is lost."""
    return instrument.kind == "gauge" and time.time_ns() - figures[0] * 10**6 > STALE_READING_NS
