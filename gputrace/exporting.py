"""The contract between delivery and the `gputrace.exporters` entry points."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from gputrace.schema.record import Record

if TYPE_CHECKING:
    from gputrace.settings.table import Settings

__all__ = ["Exporter", "Outcome"]

Item = TypeVar("Item")


class Deleted(NamedTuple):
    """A file that was deleted to make room."""

    tasks: int
    recorded_losses: int  # the sum of its `loss` spans, which must be recorded again
    own: bool  # whether this exporter wrote it


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of one `send`. Positions index its items; an item that is not named was accepted."""

    retry: Sequence[int] = ()
    rejected: Sequence[int] = ()
    too_large: bool = False  # nothing was accepted, and fewer items might be
    retry_after_s: float | None = None
    reason: str = ""  # one line, with no credentials
    rejected_count: int = 0  # for a receiver that says how many it rejected, but not which
    deleted: Sequence[Deleted] = ()
    misconfigured: bool = False  # the rejection is of the credentials or the address, so a spool keeps the items


class Exporter(ABC, Generic[Item]):
    """The writer of one destination. An entry point builds it from `(address, settings)`, or raises `ConfigError`.

    `address` is the text after the colon. One thread uses an exporter at a time, and a forked child builds its own.
    """

    name: str  # the destination as shown to the user, with no credentials; by default, its scheme
    remote = False  # whether it can have an outage, and so may use a spool
    on_disk = False  # whether it writes files, for which exit waits longer while they make progress
    live = False  # whether it serves a running program and not `gputrace export`; delivery sets it
    rejection = "rejected"  # the reason on the `loss` span for what it rejects
    deadline = math.inf  # the `time.monotonic()` by which `send` should have returned; delivery sets it

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> list[Item]:
        """Return one item for each record. It does no I/O, so that delivery can call it in short slices."""

    @abstractmethod
    def send(self, items: Sequence[Item]) -> Outcome:
        """Make one attempt to deliver the items."""

    def tend(self) -> float:
        """Do what falls due with time, and return the seconds until more does."""
        return math.inf

    def retune(self, settings: "Settings") -> None:
        """Follow settings that changed while the program runs."""

    def check(self) -> Outcome:
        """Find out whether a `send` would succeed, without adding to what the destination holds."""
        return Outcome()

    def flush(self) -> None:
        """Make what was accepted visible to those who read it."""

    def close(self) -> None:
        """Finish what was written, and release files and connections."""
