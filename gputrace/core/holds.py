"""Holds, which say what kept a worker or a stream from other work, and the rule by which they are blamed.

Blame divides a wait among the holds on what was waited for, by one rule for spans (`pipeline.blame`) and for reports
(`analysis.blame`). At each instant, each of the N workers that exist counts 1/N. A worker exists from the start of its
first hold to the end of the last one that began by the end of the wait, as a span cannot know of later ones. Under one
resource's name, the Nth worker is held while N holds overlap.
"""

from collections.abc import Hashable
from typing import NamedTuple

from gputrace.core.sites import Label
from gputrace.core.span import Span

Shares = tuple[tuple[Label, float], ...]  # a cause: the labels that are blamed, with parts that add up to 1
# What tasks wait for: its name, its pool's if it has one, and a thread. Each thread has one hold at a time; with no
# thread, as on a stream, so has the whole resource. It is a plain tuple for speed.
Resource = tuple[Hashable, Hashable, int | None]


class Hold(NamedTuple):
    """A period in which `cause` kept a resource from other work."""

    resource: Resource
    start_ns: int
    end_ns: int
    cause: Shares
    span: Span  # what `keep_slow` exports to show it

    def from_ns(self, start_ns: int) -> "Hold":
        """The part of it from then."""
        return tuple.__new__(Hold, (self.resource, start_ns, self.end_ns, self.cause, self.span))
