"""The fields of a span that both Python and the extension use, and the source of its random ids."""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING, Any, Literal

from gputrace.core.buffer import buffer
from gputrace.native.twins import twin
from gputrace.schema.tracecontext import RANDOM_BITS

if TYPE_CHECKING:
    from gputrace.core.generations import Generation
    from gputrace.core.sites import Site
    from gputrace.core.units import Unit
    from gputrace.core.values import Failure
    from gputrace.core.worker import Worker
    from gputrace.cuda.timeline import Times
    from gputrace.schema.record import AttributeValue, Kind, Result
    from gputrace.schema.tracecontext import Identity

RawLink = tuple[int, int, Literal["batch", "member", "after"]]

TRACE_BITS = (1 << 128) - 1

_id_generator = Random()  # our own, so that the program's seed neither repeats ids nor is advanced by them
draw_random_ids = _id_generator.getrandbits


@twin
class SpanFields:
    """The fields of a span that the extension reads too. native/span.h must list the same.

    What a plain call needs is in slots, which are three times as fast to use. The rest has its default on the class,
    and costs nothing until it is set. `Span` gives the types of the fields that refer to other spans.
    """

    __slots__ = (
        *("site", "random_ids", "kind", "parent", "identity", "worker", "executor", "holds_executor", "outermost"),
        *("enqueued_ns", "dequeued_ns", "started_ns", "completed_ns", "ended_ns", "attributes", "detailed"),
        *("stage", "waits", "group", "outer", "otel_context", "timings", "token", "handle", "exported"),
        "payload_size",
    )

    # While `detailed` is false these have their defaults, which lets the pipeline skip them.
    result: Result = "ok"
    failure: Failure | None = None
    device: Times | None = None
    action_id: str | None = None
    size: int | None = None
    marks: list[tuple[str, int]] | None = None
    links: tuple[RawLink, ...] = ()
    batch_size: int | None = None
    members: Any = ()  # of a batch or an iteration that is open
    generation: Generation | None = None
    queue_inferred: bool | None = None

    unit: Unit | None = None  # that it is the span of, or a task of
    within: Unit | None = None  # that the spans below it belong to; a batch and an inner group have this too
    pending_parent: Any = None  # until the first task's model is known
    joined: bool | None = None  # a request, for which the program has a server span of its own
    automatic = False  # a pool's or Dask's, inside which the hooks go on recording
    mutes = False  # a scope inside which the hooks record nothing
    iterating = False  # it is held open for further iterations, which need not tell it of themselves
    step_number: int | None = None

    # The pipeline's own notes.
    wanted = False  # a slow task waited behind it
    times_ns: Any = None  # of a step, by cause
    prefill: tuple[int, int] | None = None  # how many of an iteration's tasks were prefilling, and the time that took

    def __init__(self, site: Site, /) -> None:
        self.site = site
        self.random_ids = draw_random_ids(192)  # the span's id, and below it the trace's id if there is no parent
        self.kind: Kind = "task"
        self.parent: Identity | None = None
        self.identity: Identity | None = None  # worked out only if something refers to this span
        self.worker: Worker | None = None
        self.executor: str | None = None
        self.holds_executor: bool | None = None
        self.outermost = False  # it held its executor, inside no other exec
        self.detailed = False
        self.enqueued_ns: int | None = None
        self.dequeued_ns: int | None = None
        self.started_ns: int | None = None
        self.completed_ns: int | None = None
        self.ended_ns: int | None = None  # where the end is not the end of the exec
        self.attributes: dict[str, AttributeValue] | None = None
        self.stage = 0  # the first of the stages that span.py names
        self.waits: set[object] | None = None  # what keeps it open after its exec
        self.group: Any = None
        self.outer: Any = None  # what was innermost when its exec began
        self.otel_context: object = None  # and OpenTelemetry's context then
        self.timings: tuple[Any, ...] = ()  # one for each stream that its exec is being timed on
        self.token: Any = None  # from making it innermost
        self.handle: Any = None  # its `Task`, during the exec only: for longer, the two would form a cycle
        self.exported: bool | None = None  # None until sampling has decided
        self.payload_size = 0  # once it is in the buffer
        if buffer.needs_writer:
            buffer.start_writer()

    @property
    def randomness(self) -> int:
        """The bits of its own trace's id that decide whether that is sampled."""
        return self.random_ids & RANDOM_BITS


def renew_ids() -> None:
    """Draw ids that no other process does. A forked child would repeat its parent's."""
    _id_generator.seed()
    _seed_ids(_id_generator.randbytes(32))


@twin
def _seed_ids(seed: bytes, /) -> None:
    _id_generator.seed(seed)


renew_ids()
