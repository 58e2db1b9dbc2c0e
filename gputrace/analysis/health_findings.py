"""What a device's readings prove about its slow work. Throttling and sharing are normal until they cost time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gputrace.analysis.device_work import COMPUTE, roles_of
from gputrace.analysis.devices import DeviceVerdict
from gputrace.analysis.health import highest
from gputrace.analysis.intervals import run_starts, split_by
from gputrace.analysis.readings import ReadingSeries, covered_share
from gputrace.analysis.table.table import ABSENT, TASK, Ints, Mask, Table
from gputrace.analysis.wording import counted, duration, percent

_FEWEST_READINGS, _FEWEST_EXECS, _FEWEST_ALIKE = 3, 10, 3
_SLOWER, _COMPARABLE = 1.2, 0.3  # the second is the share of the device time that must have its like to compare with
_SIZE_STEP = 1.05  # sizes within this ratio count as one
_THROTTLED, _UNTHROTTLED, _CLOCK_FALL = 0.25, 0.05, 1.1
_BUSY, _UNEXPLAINED, _SLACK = 0.3, 0.25, 0.15  # shares of a reading
_SHORTEST_WINDOW_NS = 10**9 // 6  # over which a device measures its utilisation
_OUTLIER = 20  # times the median
# For each reason: its words, the advice, and the share of its top clock under which a device is slow beyond doubt.
# A device at full load often sits at its power limit, at two thirds of that clock.
_REASONS = {
    "power": ("at its power limit", "see whether the GPU's power limit can be raised: nvidia-smi -q -d POWER.", 0.5),
    "heat": ("for heat", "check the GPU's cooling: nvidia-smi -q -d TEMPERATURE.", 0.8),
    "hardware": ("by its hardware", "check the GPU's power supply and cooling: nvidia-smi -q -d PERFORMANCE.", 0.8),
}


class _Slowdown(NamedTuple):
    ratio: float
    lost_ns: float


def _slowdown(table: Table, series: ReadingSeries, during: Mask, otherwise: Mask) -> _Slowdown | None:
    """Compare the execs in two sets of readings, like with like: each label at each size, by their medians."""
    if not (during.any() and otherwise.any()):
        return None
    rows = series.timed
    # A batch is counted in place of its members, and what was kept for being slow is no fair sample.
    rows = rows[((table.kind[rows] != TASK) | (table.batch_size[rows] <= 1)) & (table.kept[rows] == ABSENT)]
    start, end = table.interval_ns("gpu", rows)
    middle = start + (end - start) // 2
    at = np.searchsorted(series.end_ns, middle).clip(max=len(series.end_ns) - 1)
    inside = (middle >= series.start_ns[at]) & (middle <= series.end_ns[at]) & (during | otherwise)[at]
    rows, is_during, spent = rows[inside], during[at[inside]], (end - start)[inside]
    sizes = (np.log(table.size[rows].clip(min=0) + 1.0) / np.log(_SIZE_STEP)).astype(np.int32)
    keys = (table.label[rows], sizes, table.batch_size[rows])
    order = np.lexsort((spent, is_during, *keys))
    sort_of, is_during, spent = np.cumsum(run_starts(*(key[order] for key in keys))), is_during[order], spent[order]
    firsts = np.flatnonzero(run_starts(2 * sort_of + is_during))
    counts = np.diff(firsts, append=len(spent))
    medians = spent[firsts + counts // 2].astype(float)
    # A sort that ran in both sets has two neighbouring entries, the one for `otherwise` first.
    usual = np.flatnonzero((np.diff(sort_of[firsts]) == 0) & (np.minimum(counts[:-1], counts[1:]) >= _FEWEST_ALIKE))
    expected_ns, taken_ns = (float(medians[own] @ counts[usual + 1]) for own in (usual, usual + 1))
    if min(counts[usual].sum(), counts[usual + 1].sum()) < _FEWEST_EXECS or not expected_ns:
        return None
    if taken_ns < _SLOWER * expected_ns or taken_ns < _COMPARABLE * spent[is_during].sum():
        return None
    return _Slowdown(taken_ns / expected_ns, taken_ns - expected_ns)


def _share_of(series: ReadingSeries, time_ns: float) -> float:
    return time_ns / max(1, int(series.length_ns.sum()))


def _throttling(table: Table, series: ReadingSeries) -> Iterator[DeviceVerdict]:
    clock, top_mhz = series.figures["clock_mhz"], highest(series.figures["clock_max_mhz"])
    is_free = np.fmax.reduce(list(series.throttled.values())) <= _UNTHROTTLED
    is_busy = series.utilization >= _BUSY  # an idle device lowers its clock by itself
    for reason, (words, advice, slow_clock) in _REASONS.items():
        if not (during := (series.throttled[reason] >= _THROTTLED) & (series.length_ns > 0)).any():
            continue
        throttled_ns = float(series.throttled[reason][during] @ series.length_ns[during])
        text = f"was throttled {words} for {percent(_share_of(series, throttled_ns))} of the time"
        low_mhz, usual_mhz = series.mean(clock, during), series.mean(clock, is_free & ~(series.utilization == 0))
        fall = usual_mhz / low_mhz if usual_mhz and low_mhz else None
        if slow := _slowdown(table, series, during, is_free):
            text += f", and its work took {slow.ratio:.1f} times as long then as otherwise."
            is_cause = reason != "power"  # heavier work also brings a device to its power limit
            if fall and fall >= _CLOCK_FALL:
                text += f" Its clock fell from {usual_mhz:,.0f} to {low_mhz:,.0f} MHz."
                if not (is_cause := slow.ratio - 1 <= 2 * (fall - 1)):
                    text += " That explains less than half of it."
            elif fall and not is_cause:
                continue
            yield DeviceVerdict("throttled", text, advice if is_cause else None, _share_of(series, slow.lost_ns))
            continue
        # With no other time to compare with, the clock must show it alone.
        held_mhz = series.mean(clock, held := during & is_busy)
        is_throughout = held.sum() >= max(_FEWEST_READINGS, 0.9 * is_busy.sum())
        if is_throughout and top_mhz and held_mhz and held_mhz <= slow_clock * top_mhz:
            text += f", which held its clock at {held_mhz:,.0f} of {top_mhz:,} MHz."
            busy_ns = float(series.utilization[held] @ series.length_ns[held])
            yield DeviceVerdict("throttled", text, advice, _share_of(series, busy_ns * (1 - held_mhz / top_mhz)))


def _sharing(table: Table, series: ReadingSeries) -> Iterator[DeviceVerdict]:
    others = series.other_processes
    if not highest(others):
        return
    excess = series.utilization - covered_share(table, series.timed, series.start_ns, series.end_ns)
    if table.estimated or table.dropped:
        excess[:] = np.nan
    # A process shows by its coming or, if it stays, by utilisation beyond that of the traced work.
    fewest = np.nanmin(others)
    splits = (others > fewest, others == fewest), ((others > 0) & (excess >= _UNEXPLAINED), excess <= _SLACK)
    for during, otherwise in splits:
        is_hosts_fault = (series.mean(excess, during) or 0) < -_SLACK  # kernels did not fill the slow execs
        if is_hosts_fault or not (slow := _slowdown(table, series, during, otherwise)):
            continue
        most = highest(others[during]) or 0
        text = (
            f"was shared with {'up to ' * (most > 1)}{counted(most, 'other process', 'other processes')} for "
            f"{percent(_share_of(series, series.length_ns[during].sum()))} of the time, and its work took "
            f"{slow.ratio:.1f} times as long then as otherwise."
        )
        advice = "find the other process with nvidia-smi, and give it a GPU or a MIG instance of its own."
        yield DeviceVerdict("shared_device", text, advice, _share_of(series, slow.lost_ns))
        return


def _usual_compute(table: Table, rows: Ints) -> Ints:
    """Leave out copies, which utilisation does not count, and the execs that may have been loading or compiling."""
    rows = rows[roles_of(table, rows) == COMPUTE]
    usual = [rows[:0]]
    for _, at in split_by(table.label[rows].astype(np.int64) << 32 | table.process[rows]):
        own = np.delete(rows[at], table.start_ns[rows[at]].argmin())
        spent = table.phase_ns["gpu"][own]
        usual.append(own[spent <= _OUTLIER * np.median(spent)] if len(own) >= _FEWEST_ALIKE else own[:0])
    return np.concatenate(usual)


def _launches(table: Table, series: ReadingSeries) -> Iterator[DeviceVerdict]:
    if table.estimated or len(series.end_ns) < _FEWEST_READINGS or not (series.utilization <= 0.5).any():
        return
    rows, end = _usual_compute(table, series.timed), series.end_ns
    stream = covered_share(table, rows, series.start_ns, end)
    # Utilisation may describe only the end of a reading, so work that came in a burst before that does not count.
    least = np.minimum(stream, covered_share(table, rows, end - _SHORTEST_WINDOW_NS, end))
    busy = (least >= _BUSY) & ~np.isnan(series.utilization)
    if (series.utilization[busy] <= least[busy] / 2).sum() < max(_FEWEST_READINGS, 2 / 3 * busy.sum()):
        return
    stream_share, utilization = series.mean(stream, busy) or 0, series.mean(series.utilization, busy) or 0
    if utilization <= stream_share / 2:
        busy_ns = int(series.length_ns[busy].sum())
        text = (
            f"had traced work on its streams for {percent(stream_share)} of {duration(busy_ns)}, but ran kernels for "
            f"only {percent(utilization)}. Launches, or other host work inside those calls, are the limit."
        )
        advice = "give each launch more to do: larger batches, CUDA graphs or torch.compile."
        yield DeviceVerdict("launch_bound", text, advice, _share_of(series, (stream_share - utilization) * busy_ns))


def health_verdicts(table: Table, series: ReadingSeries) -> list[DeviceVerdict]:
    # Two reasons to throttle often hold at once, and then describe the same loss.
    throttled = sorted(_throttling(table, series), key=lambda each: each.lost)[-1:]
    return [*throttled, *_sharing(table, series), *_launches(table, series)]
