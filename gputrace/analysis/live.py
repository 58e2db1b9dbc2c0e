"""Add up the states of processes into what `gputrace top` shows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gputrace.analysis.open_work import OpenRow, combine
from gputrace.analysis.table.table import Label
from gputrace.schema.causes import Cause
from gputrace.schema.live import SHOWN_KINDS, DeviceState, Latencies, ProcessState, ThreadState

_SHORTEST_WINDOW_NS = 1_000_000_000

Status = Literal["running", "no work yet", "stopped", "not answering", "recorded"]


class Observed(NamedTuple):
    """A process, with its state if that could be had."""

    pid: int | None
    name: str | None
    status: Status
    state: ProcessState | None


@dataclass(frozen=True, slots=True)
class RateRow:
    """The last minute of one kind, model and action."""

    kind: str
    label: Label
    count: int
    failed: int
    per_second: float
    p50_ns: int | None
    p99_ns: int | None
    queued: int  # now
    cause: Cause | None  # the largest in its slowest 1%


@dataclass(frozen=True, slots=True)
class Overview:
    time_ns: int
    window_ns: int
    processes: tuple[Observed, ...]
    rates: tuple[RateRow, ...]
    open: tuple[OpenRow, ...]
    threads: tuple[tuple[int | None, ThreadState], ...]  # each with its pid
    devices: tuple[DeviceState, ...]


def overview(processes: Sequence[Observed], time_ns: int) -> Overview:
    states = [(process.pid, process.state) for process in processes if process.state is not None]
    open_rows = combine(OpenRow.of(work, it.time_ns, it.host, pid, it.rank) for pid, it in states for work in it.open)
    window_ns = max((state.window_ns for _, state in states), default=0)
    threads = [(pid, thread) for pid, state in states for thread in state.threads]
    devices = [device for _, state in states for device in state.devices]
    with_readings_last = sorted(devices, key=lambda device: device.memory_used_bytes is not None)
    return Overview(
        time_ns,
        window_ns,
        tuple(processes),
        _rates([each for _, state in states for each in state.latencies], open_rows, window_ns),
        open_rows,
        tuple(sorted(threads, key=lambda each: (each[1].is_idle, -(each[1].age_ns or 0)))),
        tuple({device.device_uuid: device for device in with_readings_last}.values()),
    )


def _rates(parts: Sequence[Latencies], open_rows: Sequence[OpenRow], window_ns: int) -> tuple[RateRow, ...]:
    totals: dict[tuple[str, Label], Latencies] = {}
    queued: Counter[tuple[str, Label]] = Counter()
    for row in open_rows:
        queued[row.kind, row.label] += row.spans * (row.phase == "queue")
    for part in [*parts, *(Latencies(kind, *label) for kind, label in +queued)]:
        key = part.kind, Label(part.model, part.action)
        totals.setdefault(key, Latencies(part.kind, *key[1])).add(part)
    rows = [
        RateRow(
            *key,
            round(total.count),
            round(total.failed),
            total.count * 1e9 / max(window_ns, _SHORTEST_WINDOW_NS),
            total.percentile_ns(0.5),
            total.percentile_ns(0.99),
            queued[key],
            _leading_cause(total),
        )
        for key, total in totals.items()
    ]
    order = {kind: at for at, kind in enumerate(SHOWN_KINDS)}
    return tuple(sorted(rows, key=lambda row: (order.get(row.kind, len(order)), -row.queued, -row.count)))


def _leading_cause(latencies: Latencies) -> Cause | None:
    """Causes are known only for slow spans that were sampled, so those far under the p99 do not speak for it."""
    least_ns = (latencies.percentile_ns(0.99) or 0) / 2
    times_ns: Counter[Cause] = Counter()
    for total_ns, kind, name, where, cause_ns in latencies.slowest[: max(1, round(latencies.count / 100))]:
        if total_ns >= least_ns:
            times_ns[Cause(kind, name, where)] += cause_ns
    return next((cause for cause, _ in times_ns.most_common(1)), None)
