"""Sort spans into groups that have the same labels, so that the writer does most of its work once for each group."""

from collections import defaultdict
from collections.abc import Sequence

from gputrace.core.sites import Site
from gputrace.core.span import Span
from gputrace.core.worker import Worker
from gputrace.native.twins import twin


@twin
def by_kind_and_site(spans: Sequence[Span], /) -> list[list[Span]]:
    """The groups are in the order of their first spans."""
    groups: defaultdict[tuple[str, Site], list[Span]] = defaultdict(list)
    for span in spans:
        groups[span.kind, span.site].append(span)
    return list(groups.values())


@twin
def time_held(spans: Sequence[Span], /) -> tuple[int, set[Worker]]:
    """For how long these execs held their workers, each for its share of a batch, and which workers those were."""
    total_ns, workers = 0, set()
    for span in spans:
        if span.outermost and span.worker is not None:
            workers.add(span.worker)
            if span.started_ns is not None and span.completed_ns is not None and span.completed_ns > span.started_ns:
                total_ns += (span.completed_ns - span.started_ns) // (span.batch_size or 1)
    return total_ns, workers
