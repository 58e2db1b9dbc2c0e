"""The open tasks as a whole: for statistics, for exit, and for a forked child."""

from collections import Counter

from gputrace.core import generations, loops, units
from gputrace.core.sites import Label
from gputrace.core.span import QUEUED, STEP_KINDS, Span, idle, running, set_innermost
from gputrace.core.worker import this_thread


def listed() -> list[Span]:
    while True:
        try:
            return [*running, *idle]
        except RuntimeError:  # a finaliser ended a task meanwhile
            continue


def pending() -> int:
    """Tasks that have started and not ended."""
    return sum([span.kind == "task" for span in listed()])


def queue_depths() -> Counter[Label]:
    return Counter([s.site.label for s in listed() if s.stage == QUEUED and s.dequeued_ns is None])


def abandon_all() -> None:
    """End every open span: iterations and batches first, as their members take their timings, and groups last."""
    for end_loops in loops.on_abandon:
        end_loops()
    loops.loops.clear()
    spans = listed()
    for kind in ("iteration", "batch", "task", "part", "group", "request", *STEP_KINDS):
        for span in spans:
            if span.kind == kind:
                span.abandon()


def disown_all() -> None:
    """Leave the open spans to the parent, in a forked child."""
    for span in listed():
        span.disown()
    running.clear()
    idle.clear()
    units.forget_all()
    generations.forget_all()
    loops.loops.clear()
    set_innermost(None)
    this_thread.__init__()  # type: ignore[misc]
