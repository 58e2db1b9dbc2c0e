"""The HTML report's charts of the devices' readings."""

from typing import Any

from gputrace.analysis.health import DeviceHealth, HealthPoint
from gputrace.analysis.report import Report

from .names import Names

_MOST_CHARTS = 4


def _shares(device: DeviceHealth, point: HealthPoint) -> dict[tuple[str, str], float | None]:
    """By each line's name and colour, its value from 0 to 1."""

    def of(value: float | None, limit: float | None) -> float | None:
        return value / limit if value is not None and limit else None

    return {
        ("kernels ran", "gpu"): point.utilization,
        ("traced work", "series-0"): point.stream_share,
        ("memory", "series-3"): of(point.memory_used_bytes, device.memory_total_bytes),
        ("power", "queue"): of(point.power_w, device.power_limit_w),
        ("clock", "series-other"): of(point.clock_mhz, device.clock_max_mhz),
        ("throttled", "danger"): point.throttled_share if device.overall.throttled_share else None,
    }


def _chart(device: DeviceHealth, name: str, origin_ns: int) -> dict[str, Any]:
    # A reading holds from its start, and nothing is drawn from its end to the start of a later one.
    steps: dict[int, dict[tuple[str, str], float | None]] = {}
    for point in device.series:
        steps[point.start_ns], steps[point.end_ns] = _shares(device, point), {}
    times = sorted(steps)
    if times:
        steps[times[-1]] = steps[times[-2]]  # or the last reading would have no width
    lines = [
        {"name": line[0], "colour": line[1], "shares": [share and round(share, 3) for share in shares]}
        for line in _shares(device, device.overall)
        if (shares := [steps[time].get(line) for time in times]).count(None) < len(times)
    ]
    return {"name": name, "times": [time - origin_ns for time in times], "lines": lines}


def health_charts(report: Report, names: Names) -> list[dict[str, Any]]:
    """Of the devices that were most throttled, and then of the least used."""
    worst = sorted(
        report.health, key=lambda each: (-(each.overall.throttled_share or 0), each.overall.utilization or 0)
    )
    shown = [each for each in report.health if each in worst[:_MOST_CHARTS]]
    return [chart for each in shown if (chart := _chart(each, names.devices[each.code], report.start_ns))["lines"]]
