"""Holds, which say what kept a worker or a stream from other work, and the rule by which they are blamed.

Blame divides a wait among the holds on what was waited for, by one rule for spans (`pipeline.blame`) and for reports
(`analysis.blame`). At each instant, each of the N workers that exist counts 1/N. A worker exists from the start of its
first hold to the end of the last one that began by the end of the wait, as a span cannot know of later ones. Under one
resource's name, the Nth worker is held while N holds overlap.
"""

from collections.abc import Hashable
from typing import Final

from gputrace.core.sites import Label
from gputrace.core.span import Span

Shares = tuple[tuple[Label, float], ...]  # a cause: the labels that are blamed, with parts that add up to 1
# What tasks wait for: its name, its pool's if it has one, and a thread. Each thread has one hold at a time; with no
# thread, as on a stream, so has the whole resource.
Resource = tuple[Hashable, Hashable, int | None]
# A period in which a cause kept a resource from other work, and the span that `keep_slow` exports to show it. As a
# named tuple it would cost a quarter more to index.
Hold = tuple[Resource, int, int, Shares, Span]
RESOURCE: Final = 0
START: Final = 1
END: Final = 2
CAUSE: Final = 3
SPAN: Final = 4


def part_from(hold: Hold, start_ns: int) -> Hold:
    return hold[RESOURCE], start_ns, hold[END], hold[CAUSE], hold[SPAN]
