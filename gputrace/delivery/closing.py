"""Close destinations side by side, so that one that hangs takes no time from the others.

`exit_timeout` is for the network and for a disk that hangs. A disk that is making progress gets longer.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gputrace.delivery.destination import Destination
from gputrace.process import logs
from gputrace.process.service import POLL_S, Service

_SHORTEST_S = 0.1  # enough for local files, whatever exit_timeout is
_DISK_FACTOR = 5
_LONGEST_RESERVE_S = 0.2


class Deadlines(NamedTuple):
    """When closing must be over, on the clock of `time.monotonic()`."""

    network: float
    disk: float
    stuck_s: float  # one write that takes this long has hung

    @classmethod
    def after(cls, exit_timeout: float, spent_s: float = 0) -> "Deadlines":
        """A tenth of the time is left for the interpreter's own exit."""
        now, budget_s = time.monotonic(), 0.9 * exit_timeout
        network, disk = (max(factor * budget_s - spent_s, factor * _SHORTEST_S) for factor in (1, _DISK_FACTOR))
        return cls(now + network, now + disk, 0.8 * exit_timeout)


def write_on(destinations: Sequence[Destination], drain: Callable[[float], bool], deadlines: Deadlines) -> None:
    """Go on draining the buffer and writing files while a disk keeps up, leaving time to write the `loss` spans."""
    writers = {destination: writer for destination in destinations if (writer := destination.disk_writer)}
    reserve_s = (deadlines.disk - time.monotonic()) / 10
    while writers := {each: writer for each, writer in writers.items() if writer.stuck_s() <= deadlines.stuck_s}:
        # The write in progress, the `loss` span and the file's last line are still to come.
        slowest_s = max(writer.last_step_s for writer in writers.values())
        if time.monotonic() > deadlines.disk - max(reserve_s, min(3 * slowest_s, 5 * reserve_s)):
            return
        until = time.monotonic() + POLL_S
        for writer in writers.values():
            writer.wake()
        if drain(until) and all(each.settle(until) for each, writer in writers.items() if each is writer):
            return


def wait_for_end(limits: dict[Service, float], stuck_s: float) -> None:
    """Wait for stopped services to end. One is given up after `stuck_s` at one step; past its limit, once it stalls."""
    while True:
        for service, limit in list(limits.items()):
            if service.has_ended or service.stuck_s() > (stuck_s if time.monotonic() < limit else 0):
                del limits[service]
        if not limits:
            return
        next(iter(limits)).stop(time.monotonic() + POLL_S)


def close_all(destinations: Sequence[Destination], deadlines: Deadlines, unprocessed: int = 0) -> None:
    """Deliver what can be, account for the rest, and say how much that was. `unprocessed` tasks reached none."""
    now = time.monotonic()
    # If the disk took longer, the network gets a moment for the last records.
    network = min(max(deadlines.network, now + _SHORTEST_S), max(deadlines.disk, now))
    for destination in destinations:
        destination.count_loss(unprocessed, "exit")
        destination.begin_flush()
    for destination in destinations:
        destination.settle(network - min(_LONGEST_RESERVE_S, (network - now) / 3))
    limits: dict[Service, float] = {}
    for destination in destinations:
        limits |= destination.begin_close(network, deadlines.disk)
    wait_for_end(limits, deadlines.stuck_s)
    lost = [(tasks, each.name) for each in destinations if (tasks := each.give_up() + unprocessed)]
    if lost:
        (tasks, name), *others = lost
        first = f"{tasks:,} {'task was' if tasks == 1 else 'tasks were'} not delivered within exit_timeout to {name}"
        logs.log(logging.WARNING, first + "".join(f", {tasks:,} to {name}" for tasks, name in others))
