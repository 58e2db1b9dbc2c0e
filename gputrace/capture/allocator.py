"""Note the retries of PyTorch's CUDA allocator during an exec, and a new peak of its memory."""

from __future__ import annotations

import math
import sys
from time import monotonic
from typing import Any, NamedTuple

from gputrace.capture.start import add_details
from gputrace.core import observers
from gputrace.core.buffer import buffer
from gputrace.core.identity import identity_of
from gputrace.core.span import RUNNING, Span, running
from gputrace.cuda.streams import CurrentOn
from gputrace.process.import_hooks import when_imported
from gputrace.schema.memory import PEAK_KEY, RETRIES_KEY

# For each reading PyTorch builds a dictionary of over a hundred figures, so beyond a burst execs are spaced out.
_EVERY_S, _BURST_S = 0.004, 1.0


class _AllocatorCounts(NamedTuple):
    device: int
    retries: int
    peak_bytes: int


def _read(cuda: Any, device: int) -> _AllocatorCounts:
    stats = cuda.memory_stats_as_nested_dict(device)
    return _AllocatorCounts(device, stats["num_alloc_retries"], stats["allocated_bytes"]["all"]["peak"])


def _is_alone(span: Span) -> bool:
    """Whether every other open exec is a member of this one, or is waiting for it."""
    waiting, outer = set(span.members), span.outer
    while outer is not None:
        if outer.worker is span.worker or not outer.holds_executor:
            waiting.add(outer)
        outer = outer.outer
    return all(
        other is span or other.started_ns is None or other in waiting or _is_worker_loop(other)
        for other in list(running)
    )


def _is_worker_loop(span: Span) -> bool:
    """Whether it is a pool's task that has given up its thread to the execs inside it."""
    return span.automatic and not span.holds_executor


class _AllocatorObserver(observers.Observer):
    """Reads the allocator's counts around an exec. They are the whole process's, so another exec spoils the reading."""

    def __init__(self) -> None:
        self._watched: Span | None = None
        self._before: _AllocatorCounts | None = None
        self._next_at = 0.0

    def on_start(self, span: Span, stream: object, in_coroutine: bool) -> None:
        if (watched := self._watched) is not None:
            if span.worker is watched.worker and watched.stage == RUNNING and not span.outermost:
                return  # it is nested
            self._watched = None
        if not (span.outermost or span.kind == "part") or (now := monotonic()) < self._next_at:
            return
        if buffer.gpu_timing == "off" or not any(identity_of(each).sampled for each in span.members or (span,)):
            return
        self._next_at = max(self._next_at, now - _BURST_S) + _EVERY_S
        self._watched = span  # first, so that an exec that begins during the search spoils it too
        try:
            if _is_alone(span) and (before := self._first_reading(stream)) is not None:
                self._before = before
                return
        except RecursionError:
            pass
        except Exception:  # an allocator that keeps no such counts
            self._next_at = math.inf
        self._watched = None

    def _first_reading(self, stream: object) -> _AllocatorCounts | None:
        cuda = sys.modules["torch.cuda"]
        if not cuda.is_initialized():  # as in a forked child
            return None
        if cuda.get_allocator_backend() != "native":  # the others never retry, and would call the driver with the GIL
            self._next_at = math.inf
            return None
        device = stream.device if type(stream) is CurrentOn else getattr(stream, "device_index", None)
        return _read(cuda, cuda.current_device() if device is None else device)

    def on_end(self, span: Span) -> None:
        if span is not self._watched or (before := self._before) is None:
            return
        try:
            after = _read(sys.modules["torch.cuda"], before.device)
        except Exception:  # at exit, or with no room on the stack
            after = before
        is_spoilt, self._watched = self._watched is not span, None
        if is_spoilt or span.stage != RUNNING or not (span.outermost or span.kind == "part"):
            return
        noted = {RETRIES_KEY: after.retries - before.retries} if after.retries > before.retries else {}
        if after.peak_bytes > before.peak_bytes:
            noted[PEAK_KEY] = after.peak_bytes
        if noted:
            add_details(span, None, None, noted, None)


def _wait_for_cuda(cuda: Any) -> None:
    if (call_once_started := getattr(cuda, "_lazy_call", None)) is not None:
        call_once_started(lambda: observers.everywhere.append(_AllocatorObserver()))


def watch_allocator() -> None:
    """Begin once PyTorch has started CUDA, so that no other program pays anything."""
    when_imported("torch.cuda", _wait_for_cuda)
