"""Count the tasks that unsampled foreign parents hide, so that a report does not show the rest as the whole."""

import math
import os
import time

from gputrace.schema.record import Attributes, Record
from gputrace.schema.tracecontext import Identity, weight_of

HIDDEN_WARNING = (
    "tasks whose OpenTelemetry parent is not sampled are not exported, so counts made from spans may be too low. "
    "Set parent_sampling=ignore to export them"
)

_EVERY_S = 1.0
# Of this many traces that should have been sampled, chance gives under half, or none, once in 20,000 times.
_ENOUGH_FOR_HALF, _ENOUGH_FOR_NONE = 50, 10
_RECENT_TRACES = 1021


class HiddenTasks:
    """The balance of the tasks that parents skipped against those that the weights of sampled parents stand for."""

    def __init__(self) -> None:
        self._skipped = self._accounted = 0.0
        self._traces = 0  # that were skipped
        self._recent: dict[int, int] = {}  # their ids, by remainder, as their tasks may interleave
        self._parent_weight = 1.0  # the largest so far
        self._recorded = 0
        self._due = -math.inf

    def count(self, source: Identity) -> None:
        """Count a task that a foreign parent hid, or whose weight it raised."""
        weight = weight_of(source.threshold)
        own_weight = weight / source.parent_weight
        if source.parent_weight > self._parent_weight:
            self._parent_weight = source.parent_weight
        if source.hidden:
            self._skipped += own_weight
            slot = source.trace_id % _RECENT_TRACES
            self._traces += self._recent.get(slot) != source.trace_id
            self._recent[slot] = source.trace_id
        else:
            self._accounted += weight - own_weight

    def _total(self) -> int:
        """The tasks that no weight accounts for, or 0 if the difference may be chance."""
        enough = _ENOUGH_FOR_HALF if self._accounted else _ENOUGH_FOR_NONE
        few = self._parent_weight > 1 and self._traces < enough * self._parent_weight
        return 0 if few or self._skipped <= 2 * self._accounted else round(self._skipped - self._accounted)

    def record(self, resource: Attributes, *, at_once: bool) -> Record | None:
        """A `hidden` span with the change since the last, if one is due. It is negative if weights turned up later."""
        change, now = self._total() - self._recorded, time.monotonic()
        if not change or (now < self._due and not at_once):
            return None
        self._recorded, self._due = self._recorded + change, now + _EVERY_S
        ids, now_ns = os.urandom(24).hex(), time.time_ns()
        return Record(ids[:32], ids[32:], now_ns, now_ns, resource, "hidden", size=change)
