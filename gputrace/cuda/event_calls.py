"""The groups of driver calls that make, record and read events.

This is the reference for the extension's `EventCalls`, which releases the GIL once for a group and not for each call.
Neither decides anything: a method does as it is told, and returns a code, which is 0, a CUDA error or one of those
below. Each leaves its thread's context and capture mode as they were.
"""

import contextlib
from time import monotonic_ns

from gputrace import native
from gputrace.cuda.driver import NOT_READY, Driver, DriverError

CAPTURING, THREAD_MOVED, FOREIGN_STREAM = -1, -2, -3

_PROBE_ROUNDS = 2  # the first wakes an idle device, so the second runs sooner
_LONGEST_CREATION_NS = 3_000_000  # beside a busy thread, each event can cost a switch interval

# A context, its id, and for each stream a flat list of pairs: an event, and the one that it is measured from.
Request = tuple[int, int, list[list[int]]]
# The code that ended the reading of a stream, the host time then, and the device time of each pair that was read.
Reading = tuple[int, int, list[int]]
# What `record` returns.
Answer = tuple[int, int, int, tuple[int, bool] | None]


class EventCalls:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def record(
        self, context: int, context_id: int, event: int, stream: int, stream_id: int | None, required_id: int | None, /
    ) -> Answer:
        """Record `event`, unless it is 0, on a stream of `context` that is not being captured.

        With `required_id`, that must be the id of the thread's context. With `stream_id`, any other stream is checked
        to be the context's. Returns the code, the host time before the record, the id of the thread's context, and for
        another stream its id and whether it is blocking.
        """
        driver, current_id, recorded_ns, found = self._driver, 0, 0, None
        try:
            current_id = driver.context_id()
            if required_id is not None and current_id != required_id:
                return THREAD_MOVED, 0, current_id, None
            with contextlib.nullcontext() if current_id == context_id else driver.entered(context, context_id):
                if driver.is_capturing(stream):  # first: a capturing stream may refuse even to give its id
                    return CAPTURING, 0, current_id, None
                if stream_id is not None and ((actual_id := driver.stream_id(stream)) != stream_id or not actual_id):
                    if driver.stream_context(stream) != context:
                        return FOREIGN_STREAM, 0, current_id, None
                    found = actual_id, driver.is_blocking(stream)
                recorded_ns = monotonic_ns()
                if event:
                    driver.record(event, stream)
        except DriverError as error:
            return error.code, recorded_ns, current_id, found
        return 0, recorded_ns, current_id, found

    def create(self, context: int, context_id: int, count: int, /) -> tuple[int, list[int]]:
        """The code, and up to `count` new events."""
        events: list[int] = []
        try:
            with self._driver.entered(context, context_id):
                deadline_ns = monotonic_ns() + _LONGEST_CREATION_NS
                while len(events) < count and (not events or monotonic_ns() < deadline_ns):
                    events.append(self._driver.create_event())
        except DriverError as error:
            return error.code, events
        return 0, events

    def probe(
        self, context: int, context_id: int, event: int, stream: int, since: int, patience_ns: int, /
    ) -> tuple[int, int, int, int]:
        """Record `event` and query it until it has run, for `patience_ns` at most.

        Returns the code, host times before and after it ran, and the device's time from `since` to it.
        """
        driver, recorded_ns, seen_ns = self._driver, 0, 0
        try:
            with driver.querying(context, context_id):
                deadline_ns = monotonic_ns() + patience_ns
                for _ in range(_PROBE_ROUNDS):
                    recorded_ns = monotonic_ns()
                    driver.record(event, stream)
                    while not driver.has_run(event):
                        if monotonic_ns() >= deadline_ns:
                            return NOT_READY, recorded_ns, seen_ns, 0
                    if (seen_ns := monotonic_ns()) >= deadline_ns:
                        break
                return 0, recorded_ns, seen_ns, driver.elapsed_ns(since, event)
        except DriverError as error:
            return error.code, recorded_ns, seen_ns, 0

    def read(self, requests: list[Request], /) -> list[list[Reading]]:
        """Read each stream's pairs in order, until an event has not run.

        Those that were read ran before the reading's host time. With NOT_READY, the next had not run by then.
        """
        return [self._read_context(*request) for request in requests]

    def _read_context(self, context: int, context_id: int, sequences: list[list[int]]) -> list[Reading]:
        try:
            with self._driver.querying(context, context_id):
                return [self._read_sequence(sequence) for sequence in sequences]
        except DriverError as error:
            return [(error.code, monotonic_ns(), []) for _ in sequences]

    def _read_sequence(self, sequence: list[int]) -> Reading:
        at_ns = monotonic_ns()
        elapsed: list[int] = []
        try:
            for event, since in zip(sequence[::2], sequence[1::2], strict=True):
                if not self._driver.has_run(event):
                    return NOT_READY, at_ns, elapsed
                elapsed.append(self._driver.elapsed_ns(since, event))
                at_ns = monotonic_ns()
        except DriverError as error:
            return error.code, at_ns, elapsed
        return 0, at_ns, elapsed


def event_calls(driver: Driver) -> EventCalls:
    """The extension's, if it is in use."""
    extension = native.extension()
    return EventCalls(driver) if extension is None else extension.EventCalls(driver.addresses)
