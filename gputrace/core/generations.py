"""What the program's threads note about generations, which are tasks that take many iterations or produce tokens."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from gputrace.core.worker import Worker
from gputrace.native.twins import bind
from gputrace.schema.token_gaps import GapHistogram, LongGap, TokenTimes

CHUNK = 128  # token times that go to the writer together
_MOST_CHUNKS = 3
_MOST_SPILLED_GAPS = 128
_MOST_ENGINES = 256

pending_iterations: dict[Any, None] = {}  # the spans of those that are open on the host or on the device
# Each thread's: when it ended, its tasks' spans, and a weak reference to the asyncio task that ran it.
latest_iterations: dict[Worker, tuple[int, Sequence[Any], Any]] = {}
with_chunks: deque[Any] = deque()  # the spans that have token times for the writer


class Usage:
    any_generation = False  # until there is one, the writer does not look for them


class Generation:
    """A task's tokens. The program appends times, and the writer takes them in chunks, which bounds their memory."""

    __slots__ = (
        *("times", "chunks", "is_listed", "earlier_tokens", "first_token_ns", "spilled", "spilled_gaps"),
        *("failure", "has_own_exec", "account", "summary"),
    )

    def __init__(self) -> None:
        Usage.any_generation = True
        self.times = array("q")  # of each call of `token`; after a cut, the first is also its chunk's last
        self.chunks: deque[TokenTimes] = deque()
        self.is_listed = False  # in `with_chunks`
        self.earlier_tokens = 0  # those that `times` does not count
        self.first_token_ns: int | None = None  # once `times` has lost it
        self.spilled: GapHistogram | None = None  # the gaps that the writer was too late for
        self.spilled_gaps: list[LongGap] = []  # the longest of those, which it may still explain
        self.failure: tuple[Any, Any] | None = None  # the result and the error of its last iteration, if that raised
        self.has_own_exec = True
        self.account: Any = None  # the writer's totals, while the task is open
        self.summary: Any = None  # what the writer makes of those once it has ended

    @property
    def tokens(self) -> int:
        return self.earlier_tokens + len(self.times)

    def first_token(self) -> int | None:
        times = self.times  # before the field is read, in case it is cut meanwhile
        return self.first_token_ns or (times[0] if times else None)

    def cut(self, span: Any) -> None:
        """Hand the times to the writer."""
        if not (chunk := self.times):  # another thread has ended the task, and the writer has taken them
            return
        self.first_token_ns = self.first_token_ns or chunk[0]
        self.chunks.append(chunk)
        self.times = chunk[-1:]
        self.earlier_tokens += len(chunk) - 1
        if len(self.chunks) > _MOST_CHUNKS:
            self._spill()
        if not self.is_listed:
            self.is_listed = True
            with_chunks.append(span)

    def _spill(self) -> None:
        try:
            chunk = self.chunks.popleft()
        except IndexError:  # the writer has taken them all meanwhile
            return
        spilled = self.spilled = self.spilled or GapHistogram()
        long_gaps = self.spilled_gaps + spilled.add(chunk)
        self.spilled_gaps = sorted(long_gaps, key=lambda gap: gap.start_ns - gap.end_ns)[:_MOST_SPILLED_GAPS]


def generation_of(span: Any) -> Generation:
    if span.generation is None:
        fresh = Generation()
        if span.generation is None:  # another thread may have got there meanwhile
            span.generation, span.detailed = fresh, True
    generation: Generation = span.generation
    return generation


def add_tokens(span: Any, count: int) -> None:
    """Note that a task has produced output now."""
    generation = span.generation or generation_of(span)
    generation.earlier_tokens += count - 1
    try:
        generation.times.append(monotonic_ns())
    except OverflowError:  # a test has frozen the clock after the year 2262
        generation.earlier_tokens += 1
    if len(generation.times) > CHUNK:
        generation.cut(span)


def note_latest(worker: Worker, end_ns: int, members: Sequence[Any], runner: object) -> None:
    if worker not in latest_iterations and len(latest_iterations) >= _MOST_ENGINES:
        latest_iterations.clear()
    latest_iterations[worker] = end_ns, members, runner


def forget_all() -> None:
    """Forget the parent's generations, in a forked child."""
    pending_iterations.clear()
    latest_iterations.clear()
    with_chunks.clear()


bind(Generation=Generation, CHUNK=CHUNK, one_time=array("q", [0]))
