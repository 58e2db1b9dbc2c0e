"""Format durations, shares and counts for people to read."""

import math


def duration(time_ns: float | None) -> str:
    """A time as three figures and a unit, or `-` if it was not measured."""
    if time_ns is None:
        return "-"
    for unit, size in (("ns", 1), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)):
        value = abs(time_ns) / size
        if value < 999.5:
            decimals = 0 if size == 1 or value >= 99.95 else 1 if value >= 9.995 else 2
            return f"{time_ns / size:.{decimals}f} {unit}"
    return f"{time_ns / 6e10:.1f} min" if abs(time_ns) < 6e12 else f"{time_ns / 3.6e12:,.1f} h"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "<1%" if 0 < share <= 0.005 else f"{share:.0%}"


def energy(joules: float | None) -> str:
    if joules is None:
        return "-"
    watt_hours = joules / 3600
    return f"{three_figures(watt_hours / 1000)} kWh" if watt_hours >= 1000 else f"{three_figures(watt_hours)} Wh"


def three_figures(value: float) -> str:
    """At least three figures, and never an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def memory_size(size_bytes: int) -> str:
    """An amount of memory in the binary units that allocators and nvidia-smi use."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size_bytes >= size:
            return f"{size_bytes / size:,.{2 if size_bytes < 10 * size else 1}f} {unit}"
    return counted(size_bytes, "byte")
