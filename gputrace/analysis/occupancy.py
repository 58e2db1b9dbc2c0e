"""How busy each executor and device was, and whose work the device ran."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.intervals import NEVER, idle_since, run_starts, split_by, union_ns
from gputrace.analysis.table.table import ABSENT, PART, Device, ExecutorId, Ints, Table
from gputrace.schema.record import AttributeValue

HOUR_NS = 3600e9


@dataclass(frozen=True, slots=True)
class ExecutorUse:
    """How busy an executor was. Busy time is a union of intervals, which a sample cannot give: then it is `None`."""

    code: int
    executor: ExecutorId
    workers: int
    busy_ns: int | None
    busy_share: float | None


@dataclass(frozen=True, slots=True)
class ModelUse:
    model: str | None
    by_value: AttributeValue | None
    gpu_ns: int
    share: float  # of all the models' time on the device
    energy_j: float | None  # that share of all that the device used, idle or not


@dataclass(frozen=True, slots=True)
class BillRow:
    by_value: AttributeValue | None
    gpu_ns: int
    share: float
    energy_j: float | None


@dataclass(frozen=True, slots=True)
class DeviceUse:
    code: int
    device: Device
    busy_ns: int | None
    busy_share: float | None
    models: tuple[ModelUse, ...]  # largest first


def _busy(table: Table, lane: Ints, start: Ints, end: Ints, lanes: int, period: tuple[int, int]) -> list[int | None]:
    if table.estimated:
        return [None] * lanes
    busy = {code: union_ns(start[at], end[at], period) for code, at in split_by(lane)}
    return [busy.get(code, 0) for code in range(lanes)]


def _share(busy_ns: int | None, period: tuple[int, int]) -> float | None:
    return None if busy_ns is None else busy_ns / max(1, period[1] - period[0])


def _used(codes: Ints) -> list[int]:
    return list(np.flatnonzero(np.bincount(codes[codes != ABSENT])).tolist())


def executor_use(blame: Blame, rows: Ints, period: tuple[int, int]) -> tuple[ExecutorUse, ...]:
    """The executors of `rows`, busiest first, with all the work that they did."""
    table, holds = blame.table, blame.on_executors
    start = np.maximum(holds.start_ns, table.interval_ns("exec", holds.cause)[0])  # these figures leave prepare out
    execs = run_starts(holds.exec_of[holds.cause]) & (holds.end_ns > start)
    lane, start, end = holds.resource[execs], start[execs], holds.end_ns[execs]
    workers = np.bincount(lane[idle_since(lane, start, end) == NEVER], minlength=len(table.executors)).clip(min=1)
    busy = _busy(table, lane, start, end, len(table.executors), period)
    uses = [
        ExecutorUse(code, table.executors[code], int(workers[code]), busy[code], _share(busy[code], period))
        for code in _used(table.executor[rows])
    ]
    return tuple(sorted(uses, key=lambda use: (-(use.busy_ns or 0), use.executor.name, str(use.executor))))


def _models(table: Table, rows: Ints, energy_j: float | None) -> tuple[ModelUse, ...]:
    whole = table.spent_ns("gpu", rows) / np.maximum(table.batch_size[rows], 1)
    spent = np.where(table.gpu_share_ns[rows] >= 0, table.gpu_share_ns[rows], whole) * table.weight[rows]
    times: dict[tuple[str | None, int], float] = {}
    for value, at in split_by(table.by_value[rows]) if table.by else [(ABSENT, slice(None))]:
        by_label = np.bincount(table.label[rows[at]], spent[at])
        for label in np.flatnonzero(by_label).tolist():
            key = table.labels[label].model, value
            times[key] = times.get(key, 0) + float(by_label[label])
    total = sum(times.values())
    uses = [
        ModelUse(
            model=model,
            by_value=None if value == ABSENT else table.by_values[value],
            gpu_ns=round(time),
            share=time / total,
            energy_j=None if energy_j is None else energy_j * time / total,
        )
        for (model, value), time in times.items()
    ]
    return tuple(sorted(uses, key=lambda use: (-use.gpu_ns, use.model or "", str(use.by_value))))


def bill(devices: Sequence[DeviceUse]) -> list[BillRow]:
    """The device time and energy of each value of the `by` attribute, over all devices and models, largest first."""
    by_value: dict[tuple[AttributeValue | None, type], list[ModelUse]] = {}  # the type keeps True apart from 1
    for use in (use for device in devices for use in device.models):
        by_value.setdefault((use.by_value, type(use.by_value)), []).append(use)
    total_ns, rows = sum(use.gpu_ns for device in devices for use in device.models), []
    for (value, _), uses in by_value.items():
        gpu_ns, energies = sum(use.gpu_ns for use in uses), [use.energy_j for use in uses if use.energy_j is not None]
        energy_j = sum(energies) if len(energies) == len(uses) else None  # a part would pass for the whole
        rows.append(BillRow(value, gpu_ns, gpu_ns / max(1, total_ns), energy_j))
    return sorted(rows, key=lambda row: (-row.gpu_ns, str(row.by_value)))


def device_use(
    blame: Blame, rows: Ints, period_rows: Ints, period: tuple[int, int], energies_j: Mapping[int, float | None]
) -> tuple[DeviceUse, ...]:
    """The devices that timed any of `rows` or a part of a step, with the time of every task of the period."""
    table, holds = blame.table, blame.on_streams
    busy = _busy(table, table.device[holds.cause], holds.start_ns, holds.end_ns, len(table.devices), period)
    used = set(_used(table.device[rows[(table.phase_ns["gpu"][rows] >= 0) | (table.gpu_share_ns[rows] >= 0)]]))
    used.update(_used(table.device[(table.kind == PART) & (table.phase_ns["gpu"] >= 0)]))
    models = {
        code: _models(table, period_rows[at], energies_j.get(code))
        for code, at in split_by(table.device[period_rows])
        if code in used
    }
    uses = [
        DeviceUse(code, table.devices[code], busy[code], _share(busy[code], period), models.get(code, ()))
        for code in used
    ]
    return tuple(sorted(uses, key=lambda use: (str(use.device.host), str(use.device))))
