"""The queue of records that a destination has yet to accept, and the counts of the tasks offered to it."""

import _thread
import itertools
import math
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gputrace.delivery import spool
from gputrace.delivery.packing import packed, unpack
from gputrace.delivery.sender import count_tasks
from gputrace.process import threads
from gputrace.schema.record import Record

# Records in a request. A larger one makes a longer slice of work, but needs fewer turns at the GIL.
_REQUEST, _CROWDED_REQUEST = 400, 4000
_CROWDED = 4000
_PACK_ALWAYS, _PACK_IF_STALLED = 80_000, 10_000
_STALL_S = 0.5
REQUEST_BYTES = 1_000_000  # of payload, at which a request is full

Part = Sequence[Record] | bytes  # as offered, or packed and compressed


class TaskCounts(NamedTuple):
    """A destination's counts of tasks, not spans. Their sum is all that was offered or counted as lost."""

    exported: int
    dropped: int
    waiting: int


@dataclass(slots=True, eq=False)
class PendingRequest:
    """The records that were gathered to be sent in one request."""

    number: int  # 0 for a spool file of another process, whose tasks are in no count of ours
    tasks: int = 0
    held: int = 0  # its records in memory
    held_bytes: int = 0  # their payload, or their size once packed
    payload_size: int = 0
    parts: list[Part] = field(default_factory=list)
    path: str | None = None  # its file in the spool
    since: float = 0.0  # about when its oldest record ended
    sealed: bool = False  # nothing more may join it
    gone: bool = False


class Backlog:
    """A queue of requests, oldest first; those in the spool come before those in memory. Safe from any thread."""

    def __init__(self, capacity: int, capacity_bytes: int) -> None:
        self.capacity, self.capacity_bytes = capacity, capacity_bytes
        self.largest_request = _CROWDED_REQUEST
        self.counts = TaskCounts(0, 0, 0)  # replaced whole, so that reading needs no lock
        self.held = self.held_bytes = 0
        self.last_number = 0
        self._requests: deque[PendingRequest] = deque()
        self._moved_at = 0.0
        self._lock = _thread.RLock()  # a signal handler may enter while its own thread is inside

    @property
    def crowded(self) -> bool:
        return self.held > min(_CROWDED, self.capacity // 2) or self.held_bytes > 4 * REQUEST_BYTES

    @property
    def half_full(self) -> bool:
        return self.held > self.capacity // 2 or self.held_bytes > self.capacity_bytes // 2

    @property
    def catching_up(self) -> bool:
        """Whether the sender has several requests queued, and is getting through them."""
        is_long = self.held > 3 * _REQUEST or self.held_bytes > 4 * REQUEST_BYTES
        return is_long and time.monotonic() - self._moved_at < _STALL_S / 5

    def room(self, payload_size: int) -> int:
        """How many more records it takes, of an offer with this payload."""
        return 0 if payload_size and self.held_bytes >= self.capacity_bytes else max(0, self.capacity - self.held)

    def head(self) -> PendingRequest | None:
        with self._lock:
            return self._requests[0] if self._requests else None

    def add(self, records: Sequence[Record], tasks: int, payload_size: int, since: float) -> bool:
        """Queue the records, and return whether the sender has reason to wake."""
        usual, largest = min(_REQUEST, self.largest_request), min(_CROWDED_REQUEST, self.largest_request)
        if len(records) > largest:
            for start in range(0, len(records), usual):
                some = records[start : start + usual]
                self.add(some, count_tasks(some), payload_size * len(some) // len(records), since)
            return True
        is_long = self.held > _PACK_IF_STALLED or self.held_bytes > self.capacity_bytes // 8
        part: Part = records
        if (is_long and time.monotonic() - self._moved_at > _STALL_S) or self.held > _PACK_ALWAYS:
            # Records share their long texts, such as a stack, and packing alone would copy one for each.
            part = zlib.compress(b"".join(packed(records, yield_gil=False)), 1)
        with self._lock:
            if was_empty := not self._requests:
                self._moved_at = time.monotonic()
            if was_empty or self._requests[-1].sealed:
                self.last_number += 1
                self._requests.append(PendingRequest(self.last_number, since=since))
            tail = self._requests[-1]
            size = len(part) if isinstance(part, bytes) else payload_size
            self._replace_parts(tail, [*tail.parts, part], tail.held + len(records), tail.held_bytes + size)
            tail.tasks += tasks
            tail.payload_size += payload_size
            is_full = tail.held >= min(largest if self.crowded else usual, self.capacity // 4)
            tail.sealed = is_full or tail.payload_size >= REQUEST_BYTES
            self.count(waiting=tasks)
            return was_empty or tail.sealed

    def adopt(self, files: dict[str, int]) -> None:
        with self._lock:
            for path, tasks in reversed(files.items()):
                self._requests.appendleft(PendingRequest(0, tasks, path=path, sealed=True))

    def count(self, *, exported: int = 0, dropped: int = 0, waiting: int = 0) -> None:
        with self._lock:
            before = self.counts
            self.counts = TaskCounts(before.exported + exported, before.dropped + dropped, before.waiting + waiting)

    def seal(self, request: PendingRequest) -> list[Part]:
        """Close the request to further offers, and return what it has in memory."""
        with self._lock:
            request.sealed = True
            return request.parts

    def load(self, request: PendingRequest, yield_gil: Callable[[], bool]) -> list[Record]:
        """Seal the request and return its records. Raises `OSError` or `ValueError` for a bad spool file."""
        parts = self.seal(request)
        if not parts and request.path:
            return spool.read(request.path)
        records: list[Record] = []
        for part in parts:
            if isinstance(part, bytes):
                for line in zlib.decompress(part).splitlines():
                    records += unpack(line)
                    if yield_gil():
                        threads.pause()
            else:
                records += part
        return records

    def settle(self, request: PendingRequest, accepted: int, rejected: int, left: Sequence[Record]) -> bool:
        """Count part of the request's tasks, and keep what is `left`. False if the request had been given up."""
        with self._lock:
            if request.gone:
                return False
            request.tasks -= accepted + rejected
            if request.number:
                self.count(exported=accepted, dropped=rejected, waiting=-accepted - rejected)
            self._moved_at = time.monotonic()
            if left and not request.path:
                self._replace_parts(request, [left], len(left), request.held_bytes)
            elif not left:
                self._remove(request)
        if not left and request.path:
            spool.remove(request.path)
        return True

    def give_up(self, request: PendingRequest) -> int:
        """Count the request's tasks as dropped, and return how many they were."""
        with self._lock:
            if request.gone:
                return 0
            self._remove(request)
            if request.number:
                self.count(dropped=request.tasks, waiting=-request.tasks)
        if request.path:
            spool.remove(request.path)
        return request.tasks

    def in_memory(self, before: float = math.inf) -> list[PendingRequest]:
        """Return the requests that are not in the spool and were begun before that time, oldest first."""
        with self._lock:
            newest_first = itertools.takewhile(lambda request: not request.path, reversed(self._requests))
            return [request for request in newest_first if request.since < before][::-1]

    def oldest_spooled(self, but: PendingRequest | None) -> PendingRequest | None:
        with self._lock:
            return next((p for p in itertools.islice(self._requests, 2) if p.path and p is not but), None)

    def move_to(self, request: PendingRequest, path: str) -> None:
        """Free the request's records, which the spool now holds."""
        with self._lock:
            if not request.gone:
                request.path = path
                self._replace_parts(request, [], 0, 0)
                return
        spool.remove(path)

    def _replace_parts(self, request: PendingRequest, parts: list[Part], held: int, held_bytes: int) -> None:
        self.held += held - request.held
        self.held_bytes += held_bytes - request.held_bytes
        request.parts, request.held, request.held_bytes = parts, held, held_bytes

    def _remove(self, request: PendingRequest) -> None:
        request.gone = request.sealed = True
        self._requests.remove(request)
        self._replace_parts(request, [], 0, 0)
