"""Tell, from how late the watchdog wakes, that the GIL was held, and from the threads' CPU clocks by whom."""

import contextlib
import threading
import time
from typing import NamedTuple

LONG_WAIT_NS = 15_000_000  # three switch intervals, so one call held the GIL

_CONTENDED_NS, _CONTENDED_WAKE_UPS, _MOST_COUNTED = 3_000_000, 3, 5
_LONGEST_TURNS_NS = 60_000_000
_FEW_THREADS, _CLOCKS_EVERY_NS = 16, 200_000_000
_LEAST_SHARE = 0.15  # on a busy machine even the holder gets little CPU


class GilWait(NamedTuple):
    """A period in which threads had to wait for the GIL."""

    start_ns: int
    end_ns: int
    busy: tuple[int, ...]  # the threads that used the CPU meanwhile, the busiest first
    starved: frozenset[int]  # those that ran a little: waiting for the GIL wakes a thread often, and a sleep does not
    is_one_call: bool  # and not Python code, which gives the GIL up every switch interval


class GilGauge:
    """The readings that a late wake-up is compared with. Only the watchdog's thread uses it."""

    def __init__(self) -> None:
        self._clocks: dict[int, int] = {}
        self._read_ns = self._late_wake_ups = self._queued_ns = self._queue_read_ns = 0

    def measure(self, due_ns: int, now_ns: int) -> GilWait | None:
        """Note a wake-up, and return the wait that it shows, if any."""
        late_ns = now_ns - due_ns
        # One prompt wake-up does not end a contention, as the holder may just have let go.
        self._late_wake_ups = max(0, min(self._late_wake_ups + (1 if late_ns >= _CONTENDED_NS else -1), _MOST_COUNTED))
        is_one_call = late_ns >= LONG_WAIT_NS
        is_waiting = is_one_call or self._late_wake_ups >= _CONTENDED_WAKE_UPS
        before, since_ns, queued_ns = self._clocks, self._read_ns, self._queued_ns
        if self._late_wake_ups or len(before) <= _FEW_THREADS or now_ns - since_ns > _CLOCKS_EVERY_NS:
            self._clocks, self._read_ns = _cpu_clocks(), now_ns
        if self._late_wake_ups or now_ns - self._queue_read_ns > _CLOCKS_EVERY_NS:
            self._queued_ns, self._queue_read_ns = _run_queue_ns(), now_ns
        if not is_waiting:
            return None
        if (for_cpu_ns := self._queued_ns - queued_ns) > max(late_ns, _CONTENDED_NS) / 2:
            if late_ns - for_cpu_ns < _CONTENDED_NS or self._late_wake_ups < _CONTENDED_WAKE_UPS:
                return None  # what it waited for was a CPU
            is_one_call = False
        used = {ident: ns - before.get(ident, 0) for ident, ns in self._clocks.items()}
        least_ns = _LEAST_SHARE * (late_ns if is_one_call else now_ns - since_ns - for_cpu_ns)
        busy = sorted((ident for ident in used if used[ident] >= max(least_ns, 1)), key=used.__getitem__, reverse=True)
        if not busy:
            return None
        # Beside many threads that run Python, every wake-up is that late.
        is_one_call = is_one_call and (self._late_wake_ups < _CONTENDED_WAKE_UPS or late_ns > _LONGEST_TURNS_NS)
        starved = frozenset(ident for ident, used_ns in used.items() if 0 < used_ns < used[busy[0]] / 2)
        return GilWait(due_ns if is_one_call else since_ns, now_ns, tuple(busy), starved, is_one_call)


def _cpu_clocks() -> dict[int, int]:
    clocks = {}
    for ident, thread in threading._active.copy().items():  # type: ignore[attr-defined]
        # Linux's clock for a thread id. Asking by Python's id could crash if the thread has ended.
        with contextlib.suppress(OSError, TypeError):
            clocks[ident] = time.clock_gettime_ns(~thread._native_id << 3 | 6)
    return clocks


def _run_queue_ns() -> int:
    """Return how long this thread has waited for a CPU in all, or 0 if the kernel does not say."""
    with contextlib.suppress(OSError, ValueError, IndexError), open("/proc/thread-self/schedstat", "rb", 0) as file:
        return int(file.read(100).split()[1])
    return 0
