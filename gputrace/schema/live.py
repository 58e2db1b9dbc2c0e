"""What a traced process tells `gputrace top`. It travels as JSON, with these names as the keys."""

from dataclasses import dataclass, field, fields
from math import log2

from gputrace.schema.open_work import OpenWork
from gputrace.schema.record import THROTTLE_REASONS, Record

FILE_NAME = "gputrace-live-"  # and the pid: a file in memory, which only `/proc` can find
WINDOW_NS = 60_000_000_000
SHOWN_KINDS = ("request", "step", "group", "task")

_BUCKETS_PER_DOUBLING = 32  # so a percentile is good to 1%
_MOST_SLOWEST = 16

SlowSpan = tuple[int, str, str | None, str | None, int]  # its length, and its largest cause: kind, name, place and time


@dataclass(slots=True)
class Latencies:
    """The spans of one kind, model and action that ended in a period. Those of several periods can be added up."""

    kind: str
    model: str | None
    action: str | None
    count: float = 0
    failed: float = 0
    buckets: dict[int, float] = field(default_factory=dict)
    slowest: list[SlowSpan] = field(default_factory=list)  # of those whose causes are known, longest first

    def add_length(self, total_ns: int, weight: float) -> None:
        bucket = round(_BUCKETS_PER_DOUBLING * log2(total_ns)) if total_ns > 0 else 0
        self.buckets[bucket] = self.buckets.get(bucket, 0) + weight

    def add_slow(self, *spans: SlowSpan) -> None:
        if len(self.slowest) < _MOST_SLOWEST or any(span[0] > self.slowest[-1][0] for span in spans):
            self.slowest = sorted([*self.slowest, *spans], key=lambda span: -span[0])[:_MOST_SLOWEST]

    def add(self, other: "Latencies") -> None:
        self.count += other.count
        self.failed += other.failed
        for bucket, weight in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + weight
        self.add_slow(*other.slowest)

    def percentile_ns(self, share: float) -> int | None:
        left = share * sum(self.buckets.values())
        for bucket in sorted(self.buckets):
            if (left := left - self.buckets[bucket]) <= 0:
                return round(2 ** (bucket / _BUCKETS_PER_DOUBLING))
        return None


@dataclass(slots=True)
class ThreadState:
    """What one of the program's threads is doing."""

    name: str
    task: str | None  # the innermost one that holds it
    age_ns: int | None  # of that task's exec
    where: str | None
    is_idle: bool  # it waits for work


@dataclass(slots=True)
class DeviceState:
    """A device that the process uses, with its latest reading if it has one. The fields are named as in `Record`."""

    device_uuid: str
    device: str | None = None
    utilization_percent: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_mw: int | None = None
    clock_mhz: int | None = None
    device_processes: int | None = None
    throttled: list[str] = field(default_factory=list)  # the reasons

    @classmethod
    def of(cls, reading: Record) -> "DeviceState":
        figures = {each.name: getattr(reading, each.name) for each in fields(cls) if each.name != "throttled"}
        return cls(**figures, throttled=[why for why in THROTTLE_REASONS if getattr(reading, f"throttled_{why}_ns")])


@dataclass(slots=True)
class ProcessState:
    """One process at one moment. A field is only ever added, with a default, as the two sides may differ in release."""

    pid: int | None
    host: str | None
    service: str | None
    time_ns: int  # since the Unix epoch
    window_ns: int  # how long before that `latencies` begin
    latencies: list[Latencies] = field(default_factory=list)
    open: list[OpenWork] = field(default_factory=list)
    threads: list[ThreadState] = field(default_factory=list)
    devices: list[DeviceState] = field(default_factory=list)
    rank: int | None = None
    recordings: list[str] = field(default_factory=list)  # the directories that it writes to
