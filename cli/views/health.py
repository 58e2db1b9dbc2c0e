"""The cells and columns of the report's table on the health of devices."""

from collections.abc import Mapping, Sequence

from gputrace.analysis.health import DeviceHealth
from gputrace.analysis.wording import energy, percent

from .terminal import TextColumn

GIB = 1 << 30


def of_limit(value: float | None, limit: float | None, unit: str, size: int = 1, decimals: int = 0) -> str:
    known = [f"{each / size:,.{decimals}f}" for each in (value, limit) if each is not None]
    return "-" if value is None else f"{'/'.join(known)} {unit}"


def throttling(shares: Mapping[str, float | None]) -> str:
    if not (known := {reason: share for reason, share in shares.items() if share is not None}):
        return "-"
    return ", ".join(f"{percent(share)} {reason}" for reason, share in known.items() if share) or "no"


def health_columns(devices: Sequence[DeviceHealth]) -> list[list[TextColumn]]:
    """Two blocks of columns, without those that no device gives."""
    use = {
        "kernels ran": [percent(each.overall.utilization) for each in devices],
        "peak memory": [of_limit(e.overall.memory_used_bytes, e.memory_total_bytes, "GiB", GIB, 1) for e in devices],
        "power": [of_limit(each.overall.power_w, each.power_limit_w, "W") for each in devices],
        "energy": [energy(each.energy_j) for each in devices],
    }
    limits = {
        "clock": [of_limit(each.overall.clock_mhz, each.clock_max_mhz, "MHz") for each in devices],
        "throttled": [throttling(each.throttled) for each in devices],
        "other processes": ["-" if (n := e.overall.other_processes) is None else f"{n:,}" for e in devices],
    }
    blocks = ([TextColumn(title, cells) for title, cells in block.items()] for block in (use, limits))
    return [[column for column in block if not column.is_empty] for block in blocks]
