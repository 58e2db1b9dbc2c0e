"""A span as the program's threads leave it: raw stamps and shared labels, with nothing worked out yet."""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from gputrace.schema.record import AttributeValue, Kind, Result
    from gputrace.schema.tracecontext import Identity

Label = tuple[str | None, str | None]  # a model and an action
RawLink = tuple[int, int, Literal["batch", "member", "after"]]

_TRACE_BITS = (1 << 128) - 1
ids = Random()  # our own, so that the program's seed neither repeats ids nor is advanced by them
draw_random_ids = ids.getrandbits


class Site:
    """The labels that recur from task to task."""

    __slots__ = ("action", "executor", "function", "label", "model", "model_version", "pool")

    def __init__(
        self,
        model: str | None,
        action: str | None,
        model_version: str | None,
        function: str | None,
        executor: str | None,
        pool: str | None,
    ) -> None:
        self.model, self.action, self.model_version, self.function = model, action, model_version, function
        self.executor, self.pool = executor, pool
        self.label: Label = (model, action)


class Worker:
    """One thread's place as a worker."""

    __slots__ = ("counted_in", "holder", "pool", "thread_id")

    def __init__(self, thread_id: int, pool: str | None) -> None:
        self.thread_id, self.pool = thread_id, pool
        self.holder: Entry | None = None  # the outermost exec that is open on it
        self.counted_in: object = None  # the statistics that have seen this worker


class Failure(NamedTuple):
    """An exception as text, which keeps none of its frames alive."""

    type: str
    message: str
    stack: str


class StreamTime(Protocol):
    """When a stream ran an exec's work, on the host's clock."""

    @property
    def start_ns(self) -> int: ...
    @property
    def end_ns(self) -> int: ...
    @property
    def gpu_ns(self) -> int: ...
    @property
    def share_ns(self) -> int: ...
    @property
    def overlapped(self) -> bool: ...
    @property
    def device(self) -> str: ...
    @property
    def device_uuid(self) -> str: ...
    @property
    def stream(self) -> str: ...


# A plain task: it succeeded, held its executor, ended with its exec, and has no parent, child or details. It is the
# site, bits (0 if none were drawn yet), seat, executor, first four stamps and attributes of an `Entry`, in a third of
# the memory, which spares the caller's thread most of its cache misses and garbage collection.
Row = tuple[Site, int, Worker, str, int | None, int | None, int, int, "dict[str, AttributeValue] | None"]


class Entry:
    """A task, a batch or a group. Stamps are from `time.monotonic_ns`.

    What a plain call needs is in slots, which are three times as fast to use. The rest has its default on the class,
    and costs nothing until it is set. `capture.state.State` gives the slots their first values.
    """

    __slots__ = (
        *("site", "random_ids", "kind", "parent", "identity", "worker", "executor", "holds_executor", "outermost"),
        *("enqueued_ns", "dequeued_ns", "started_ns", "completed_ns", "ended_ns"),
        *("attributes", "detailed", "exported", "__dict__"),
    )

    site: Site
    random_ids: int  # random: the span's id, and below it the trace's id if there is no parent
    kind: Kind
    parent: Identity | None
    identity: Identity | None  # worked out only if something refers to this span
    worker: Worker | None
    executor: str | None
    holds_executor: bool | None
    outermost: bool  # it held its executor, inside no other exec
    enqueued_ns: int | None
    dequeued_ns: int | None
    started_ns: int | None
    completed_ns: int | None
    ended_ns: int | None  # where the end is not the end of the exec
    attributes: dict[str, AttributeValue] | None

    detailed: bool  # false while all of the next fields have their defaults, which lets the pipeline skip them
    result: Result = "ok"
    failure: Failure | None = None
    device: StreamTime | None = None
    action_id: str | None = None
    size: int | None = None
    marks: list[tuple[str, int]] | None = None
    links: tuple[RawLink, ...] = ()
    batch: Entry | None = None
    batch_size: int | None = None
    queue_inferred: bool | None = None

    # The pipeline's own notes.
    exported: bool | None  # None until it is decided
    wanted = False  # a slow task waited behind it
    skipped_members: list[Entry] | None = None  # of a batch: those that were skipped
    indexed = 0

    @staticmethod
    def of_row(row: Row) -> Entry:
        entry = Entry()
        entry.site, random_ids, entry.worker, entry.executor = row[:4]
        entry.random_ids = random_ids or draw_random_ids(192)
        entry.enqueued_ns, entry.dequeued_ns, entry.started_ns, entry.completed_ns, entry.attributes = row[4:]
        entry.kind, entry.holds_executor, entry.outermost, entry.detailed = "task", True, True, False
        entry.parent = entry.identity = entry.ended_ns = entry.exported = None
        return entry

    def ids(self) -> tuple[int, int]:
        """The trace's id and the span's."""
        return self.parent.trace_id if self.parent else self.random_ids & _TRACE_BITS, self.random_ids >> 128

    def pool(self) -> str | None:
        """The pool that was named, or the thread's unless another executor was named."""
        site = self.site
        return site.pool or (self.worker.pool if self.worker and not site.executor else None)
