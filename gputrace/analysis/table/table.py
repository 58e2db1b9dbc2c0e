"""A recording as columns: a row for each span that does work or contains it."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from gputrace.analysis.table.generation_columns import GenerationTables
from gputrace.analysis.table.memory_columns import OutOfMemory
from gputrace.analysis.table.open_reports import OpenReports
from gputrace.analysis.table.readings import ReadingSource
from gputrace.schema.causes import Cause
from gputrace.schema.record import AttributeValue, Result

Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

ABSENT = -1  # in every integer column
MOST_ANCESTORS = 64  # that a search climbs through, which also ends a cycle of parents in a corrupt file
# Those before GROUP do work, and the others contain it. A remainder is what follows a loop's last step.
KINDS = ("task", "batch", "iteration", "part", "group", "request", "step", "remainder")
TASK, BATCH, ITERATION, PART, GROUP, REQUEST, STEP, REMAINDER = range(8)
RESULTS: tuple[Result, ...] = ("ok", "failed", "cancelled", "abandoned", "unknown")
KEPT = ("error", "slow", "blocker")
PHASES = ("queue", "prepare", "exec", "async", "gpu_wait", "gpu")

LONGEST_NAME = 60


class SimilarName(str):
    """A long name that would read like another with its middle cut out. It carries a short form that does not."""

    short: str


def shorten(name: str, width: int = LONGEST_NAME) -> str:
    """Cut the middle out of a long name: kernels often differ only in the last template argument."""
    if len(name) <= width:
        return name
    if isinstance(name, SimilarName):
        return name.short
    end = (width - 3) // 3
    return f"{name[: width - 3 - end]}...{name[len(name) - end :]}"


class Label(NamedTuple):
    model: str | None
    action: str | None

    def __str__(self) -> str:
        return "/".join(shorten(part) for part in self if part) or "unlabelled work"

    @property
    def order(self) -> tuple[str, str]:
        return self.model or "", self.action or ""


class ExecutorId(NamedTuple):
    name: str
    host: AttributeValue | None
    pid: AttributeValue | None
    instance: AttributeValue | None


class Device(NamedTuple):
    name: str
    uuid: str | None
    host: AttributeValue | None
    instance: AttributeValue | None  # stands in for a missing host


class Stream(NamedTuple):
    device: str | None
    name: str | None
    host: AttributeValue | None
    pid: AttributeValue | None
    instance: AttributeValue | None

    def __str__(self) -> str:
        return " ".join(filter(None, (self.device, self.name and f"stream {shorten(self.name)}")))


class Kernel(NamedTuple):
    """What a profiler says of a kernel or a copy."""

    role: str
    name: str | None
    operator: str | None


class Sparse(NamedTuple):
    """A column for a value that few rows have. `rows` ascends."""

    rows: Ints
    values: Ints


class StoredCauses(NamedTuple):
    """The causes that spans carry, with an entry for each cause of each span. `rows` ascends."""

    rows: Ints
    cause: Ints
    time_ns: Ints
    causes: Sequence[Cause]


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A recording as read-only columns, in the order read. A column of codes indexes the list with its plural name."""

    kind: Ints  # KINDS
    result: Ints  # RESULTS
    kept: Ints  # KEPT
    start_ns: Ints  # since the Unix epoch
    total_ns: Ints
    phase_ns: Mapping[str, Ints]  # by the names in PHASES
    gpu_share_ns: Ints
    size: Ints
    batch_size: Ints
    step_number: Ints
    weight: Floats
    has_weight: Mask  # where it is false, `weight` is 1
    holds_executor: Mask
    queue_inferred: Mask
    gpu_overlapped: Mask
    label: Ints
    process: Ints  # equal for rows of one process
    rank: Ints  # the number itself
    executor: Ints
    pool: Ints
    thread: Ints  # equal for rows of one thread
    stream: Ints
    device: Ints
    kernel: Ints
    error_type: Ints
    by_value: Ints
    blocker: Ints  # a label: what the traced process itself saw the task wait behind longest
    blocker_ns: Ints
    parent: Ints  # a row
    after: Sparse  # the row that a row ran after, once for each link
    trace_ids: NDArray[np.uint64]  # two columns
    span_ids: NDArray[np.uint64]
    action_ids: Sequence[tuple[int, bytes]]  # first rows and JSON lists, as a million `str` would not fit
    marks: Mapping[str, Sparse]  # the time from the start to the first mark of each name
    timings: Mapping[str, Sparse]  # the user's integer attributes that end in `_ns`
    allocator: Mapping[str, Sparse]  # retries and new peaks, by their attributes
    out_of_memory: Mapping[int, OutOfMemory]  # by row
    stored: StoredCauses
    generations: GenerationTables
    readings: Mapping[ReadingSource, Ints]

    labels: Sequence[Label]
    executors: Sequence[ExecutorId]
    pools: Sequence[str]
    streams: Sequence[Stream]
    devices: Sequence[Device]
    kernels: Sequence[Kernel]
    error_types: Sequence[str]
    by: str | None
    by_values: Sequence[AttributeValue]
    dropped: Mapping[str, int]  # by reason
    hidden: int  # tasks that unsampled parents hid, and for which no weight accounts
    open_reports: OpenReports
    written_at_ns: int | None  # when its files were found, if some process was still writing them
    no_watchdog: Sequence[str]  # why some processes had none
    weighted: bool  # some tasks or requests stand for others, or for none

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def estimated(self) -> bool:
        """Whether some tasks were sampled out."""
        return self.weighted or self.hidden > 0

    @cached_property
    def _measured_phases(self) -> set[str]:
        return {phase for phase, lengths in self.phase_ns.items() if lengths.max(initial=0) > 0}

    @property
    def tasks(self) -> Ints:
        """The rows that are tasks."""
        return np.flatnonzero(self.kind == TASK)

    def spent_ns(self, phase: str, rows: Ints) -> Ints:
        """The length of a phase, with 0 where it is absent."""
        return np.maximum(self.phase_ns[phase][rows], 0)

    def end_ns(self, rows: Ints) -> Ints:
        return self.start_ns[rows] + self.total_ns[rows]

    def interval_ns(self, phase: str, rows: Ints) -> tuple[Ints, Ints]:
        """When a phase began and ended. An absent one is empty."""
        start = self.start_ns[rows]
        for earlier in _EARLIER_PHASES[phase]:
            if earlier in self._measured_phases:
                start = start + self.spent_ns(earlier, rows)
        return start, start + self.spent_ns(phase, rows)

    def trace_id(self, row: int) -> str:
        return "{:016x}{:016x}".format(*self.trace_ids[row].tolist())

    def span_id(self, row: int) -> str:
        return f"{int(self.span_ids[row]):016x}"

    def action_id(self, row: int) -> str | None:
        first, chunk = self.action_ids[bisect_right(self.action_ids, row, key=itemgetter(0)) - 1]
        found: str | None = msgspec.json.decode(chunk)[row - first] if chunk else None
        return found


_EARLIER_PHASES = {
    "queue": (),
    "prepare": ("queue",),
    "exec": ("queue", "prepare"),
    "async": ("queue", "prepare", "exec"),
    "gpu_wait": ("queue", "prepare"),
    "gpu": ("queue", "prepare", "gpu_wait"),
}
