"""Pauses, which are collections and compilations. Probes note them, and the writer charges what they delayed."""

from collections import deque
from itertools import takewhile

from gputrace.core.worker import Worker
from gputrace.schema.causes import Cause


class Pause:
    """A period on `time.monotonic_ns`. A collection has no `worker`, as it stops every thread."""

    __slots__ = ("cause", "end_ns", "start_ns", "worker")

    def __init__(self, start_ns: int, end_ns: int, cause: Cause, worker: Worker | None) -> None:
        self.start_ns, self.end_ns, self.cause, self.worker = start_ns, end_ns, cause, worker


recent: deque[Pause] = deque(maxlen=1024)  # in the order in which they ended


def since(start_ns: int) -> list[Pause]:
    """Return the pauses that ended after that time."""
    if not recent or recent[-1].end_ns <= start_ns:
        return []
    return list(takewhile(lambda pause: pause.end_ns > start_ns, reversed(recent.copy())))
