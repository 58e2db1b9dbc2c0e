"""Time the garbage collector's runs, and note the long ones as pauses.

The callbacks are built from iterators and run no bytecode. A Python function there would run the program's signal
handlers and lose what they raise, such as a Ctrl-C during a collection. It would also be offered to `torch.compile`,
and would let other threads in before it had read the clock.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import call, getitem, sub
from time import monotonic_ns
from typing import Any, NamedTuple

from gputrace import native
from gputrace.core import pauses
from gputrace.probes import frames
from gputrace.probes.stacks import Stack
from gputrace.schema.causes import Cause

LEAST_PAUSE_NS = 1_000_000


class _Collection(NamedTuple):
    """A `Pause` that can be made without running Python. Its reader works out the cause."""

    start_ns: int
    end_ns: int
    generation: int
    stack: Stack
    worker: None

    @property
    def cause(self) -> Cause:
        place = frames.place(self.stack)
        return Cause("gc", f"generation {self.generation}", place[1] if place else None)


class CollectionTimer:
    """Our entries in `gc.callbacks`. Without the extension, a collection has no place in the code."""

    def __init__(self) -> None:
        self._latest: dict[str, Any] = {}  # the collector's details of each phase, and when the collection began
        latest, extension = repeat(self._latest), native.extension()
        now = map(call, repeat(monotonic_ns))
        began = map(getitem, latest, repeat("began"))
        generation = map(getitem, map(getitem, latest, repeat("stop")), repeat("generation"))
        stack = map(call, repeat(extension.own_stack if extension else tuple))
        fields = zip(began, now, generation, stack, repeat(None))
        collections: Iterator[Any] = map(tuple.__new__, repeat(_Collection), fields)
        note_if: tuple[Callable[[], object], ...] = (tuple, map(pauses.recent.append, collections).__next__)
        is_long = map(LEAST_PAUSE_NS.__le__, map(sub, now, began))

        class Phases:
            """Reading the attribute that a phase names takes one step of its iterator."""

            start = property(functools.partial(next, map(self._latest.__setitem__, repeat("began"), now)))
            stop = property(functools.partial(next, map(call, map(getitem, repeat(note_if), is_long))))

        self._callbacks: list[Any] = [self._latest.__setitem__, functools.partial(getattr, Phases())]

    def apply(self) -> None:
        if self._callbacks[0] not in gc.callbacks:
            self._latest["began"] = monotonic_ns()  # a collection may be under way
            gc.callbacks.extend(self._callbacks)

    def undo(self) -> None:
        for callback in reversed(self._callbacks):
            if callback in gc.callbacks:
                gc.callbacks.remove(callback)
