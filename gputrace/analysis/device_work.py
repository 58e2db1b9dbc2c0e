"""What a device ran: on each stream, by operator and by kernel, and how much of it overlapped."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gputrace.analysis.intervals import split_by, union_ns
from gputrace.analysis.table.table import ABSENT, Ints, Kernel, Label, Mask, Stream, Table

ROLES = ("compute", "copy", "collective")
COMPUTE, COPY, COLLECTIVE = range(3)

_COPY_WORDS = re.compile(r"(?<![a-z])(copy|memcpy|upload|download|transfer|h2d|d2h|htod|dtoh|to_(device|host|gpu|cpu))")
_PACED = 0.05  # of a call's stream time


class StreamUse(NamedTuple):
    stream: Stream
    busy_ns: int | None
    busy_share: float | None
    role: str  # in ROLES: that of most of its time
    work: Label  # which had most of its time


class Overlap(NamedTuple):
    """The time in which each sort of work ran on any stream, and the part of that in which compute ran too."""

    compute_ns: int
    copy_ns: int
    copy_hidden_ns: int
    collective_ns: int
    collective_hidden_ns: int
    inferred: bool  # copies were told by their tasks' names


class NamedTime(NamedTuple):
    name: str | None
    count: int  # type: ignore[assignment]
    gpu_ns: int
    share: float


def roles_of(table: Table, rows: Ints) -> Ints:
    """For each row, its position in ROLES. A kernel's is recorded, and a task's is a guess from its action."""
    of_labels = np.zeros(len(table.labels), np.int8)
    for code in np.flatnonzero(np.bincount(table.label[rows])).tolist():
        model, action = table.labels[code]
        of_labels[code] = COPY if _COPY_WORDS.search((action or model or "").lower()) else COMPUTE
    of_kernels = np.array([ROLES.index(k.role) if k.role in ROLES else COMPUTE for k in table.kernels] + [0], np.int8)
    return np.where(table.kernel[rows] == ABSENT, of_labels[table.label[rows]], of_kernels[table.kernel[rows]])


def _busy_ns(table: Table, rows: Ints, period: tuple[int, int]) -> int:
    return union_ns(*table.interval_ns("gpu", rows), period)


def stream_uses(table: Table, timed: Ints, roles: Ints, period: tuple[int, int]) -> tuple[StreamUse, ...]:
    """The streams of these rows, busiest first."""
    uses = []
    for code, at in split_by(table.stream[timed]):
        rows = timed[at]
        spent = table.phase_ns["gpu"][rows] * table.weight[rows] + 1
        label = table.labels[int(np.bincount(table.label[rows], spent).argmax())]
        busy_ns = None if table.estimated else _busy_ns(table, rows, period)
        share = None if busy_ns is None else busy_ns / max(1, period[1] - period[0])
        uses.append(
            StreamUse(table.streams[code], busy_ns, share, ROLES[np.bincount(roles[at], spent).argmax()], label)
        )
    return tuple(sorted(uses, key=lambda use: (-(use.busy_ns or 0), str(use.stream), str(use.stream.pid))))


def overlap_of(table: Table, timed: Ints, roles: Ints, period: tuple[int, int]) -> Overlap:
    compute_ns = _busy_ns(table, timed[roles == COMPUTE], period)

    def with_hidden(role: int) -> tuple[int, int]:
        if not (own_ns := _busy_ns(table, timed[roles == role], period)):
            return 0, 0
        return own_ns, own_ns + compute_ns - _busy_ns(table, timed[(roles == role) | (roles == COMPUTE)], period)

    inferred = bool((table.kernel[timed] == ABSENT).any())
    return Overlap(compute_ns, *with_hidden(COPY), *with_hidden(COLLECTIVE), inferred)


def host_paced_share(table: Table, timed: Ints) -> float:
    """The part of the stream time in calls whose work ended as they returned: the host may have set its pace."""
    timed = timed[table.kernel[timed] == ABSENT]
    spent = table.phase_ns["gpu"][timed]
    paced: Mask = table.spent_ns("gpu_wait", timed) + spent - table.spent_ns("exec", timed) <= _PACED * spent
    return float(spent[paced].sum()) / max(1, int(spent.sum()))


def _largest_first(times: Counter[str | None], counts: Counter[str | None]) -> tuple[NamedTime, ...]:
    total = max(1, times.total())
    found = [NamedTime(name, counts[name], time_ns, time_ns / total) for name, time_ns in times.items()]
    return tuple(sorted(found, key=lambda each: (-each.gpu_ns, each.name or "")))


def kernel_times(table: Table, rows: Ints, name_of: Callable[[Kernel], str | None]) -> tuple[NamedTime, ...]:
    """The summed lengths of the kernels and copies among these rows, by a name of theirs."""
    rows = rows[table.kernel[rows] != ABSENT]
    number, spent = np.bincount(table.kernel[rows]), np.bincount(table.kernel[rows], table.spent_ns("gpu", rows))
    times, counts = Counter[str | None](), Counter[str | None]()
    for code in np.flatnonzero(number).tolist():
        name = name_of(table.kernels[code])
        times[name] += int(spent[code])
        counts[name] += int(number[code])
    return _largest_first(times, counts)


def summed_times(lists: list[tuple[NamedTime, ...]]) -> tuple[NamedTime, ...]:
    """The times of several devices together."""
    times, counts = Counter[str | None](), Counter[str | None]()
    for each in (each for own in lists for each in own):
        times[each.name] += each.gpu_ns
        counts[each.name] += each.count
    return _largest_first(times, counts)
