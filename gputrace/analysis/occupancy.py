"""How busy each executor and device was, and whose work the device ran."""

from dataclasses import dataclass

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.intervals import NEVER, idle_since, run_starts, split_by, union_ns
from gputrace.analysis.table.table import ABSENT, PART, Device, ExecutorId, Ints, Table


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
    gpu_ns: int
    share: float  # of all the models' time on the device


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


def _models(table: Table, rows: Ints) -> tuple[ModelUse, ...]:
    whole = table.spent_ns("gpu", rows) / np.maximum(table.batch_size[rows], 1)
    spent = np.where(table.gpu_share_ns[rows] >= 0, table.gpu_share_ns[rows], whole) * table.weight[rows]
    by_label = np.bincount(table.label[rows], spent)
    by_model: dict[str | None, float] = {}
    for label in np.flatnonzero(by_label).tolist():
        model = table.labels[label].model
        by_model[model] = by_model.get(model, 0) + float(by_label[label])
    total = sum(by_model.values())
    uses = [ModelUse(model, round(time), time / total) for model, time in by_model.items()]
    return tuple(sorted(uses, key=lambda use: (-use.gpu_ns, use.model or "")))


def device_use(blame: Blame, rows: Ints, period_rows: Ints, period: tuple[int, int]) -> tuple[DeviceUse, ...]:
    """The devices that timed any of `rows` or a part of a step, with the time of every task of the period."""
    table, holds = blame.table, blame.on_streams
    busy = _busy(table, table.device[holds.cause], holds.start_ns, holds.end_ns, len(table.devices), period)
    used = set(_used(table.device[rows[(table.phase_ns["gpu"][rows] >= 0) | (table.gpu_share_ns[rows] >= 0)]]))
    used.update(_used(table.device[(table.kind == PART) & (table.phase_ns["gpu"] >= 0)]))
    models = {code: _models(table, period_rows[at]) for code, at in split_by(table.device[period_rows]) if code in used}
    uses = [
        DeviceUse(code, table.devices[code], busy[code], _share(busy[code], period), models.get(code, ()))
        for code in used
    ]
    return tuple(sorted(uses, key=lambda use: (str(use.device.host), str(use.device))))
