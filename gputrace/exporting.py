"""What an exporter is: the contract between delivery and the `gputrace.exporters` entry points."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from gputrace.record import Record

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one `send`. Positions index its items; an item that is not named was accepted."""

    retry: Sequence[int] = ()
    rejected: Sequence[int] = ()
    too_large: bool = False  # nothing was accepted, and fewer items might be
    retry_after_s: float | None = None
    reason: str = ""  # one line, with no credentials


class Exporter(ABC, Generic[Item]):
    """One destination. An entry point builds it from `(address, settings)`, and raises `ConfigError` if it cannot.

    `address` is the text after the colon. One thread uses an exporter at a time, and a forked child builds its own.
    """

    name: str  # the destination as shown to the user, with no credentials

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> list[Item]:
        """One item for each record. It does no I/O, so that delivery can call it in short slices."""

    @abstractmethod
    def send(self, items: Sequence[Item]) -> Outcome:
        """Make one attempt to deliver the items."""

    def close(self) -> None:
        """Finish what was written, and let go of files and connections."""
