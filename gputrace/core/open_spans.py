"""The open tasks as a whole: for statistics, for exit, and for a forked child."""

from collections import Counter

from gputrace.core.entry import Label
from gputrace.core.span import INHERITED, QUEUED, State, idle, innermost, running
from gputrace.core.worker import this_thread


def _open_states() -> list[State]:
    while True:
        try:
            # The plain dict's view, as it is copied without running any Python code.
            return [*running, *dict.keys(idle)]
        except RuntimeError:  # a finaliser ended a task meanwhile
            continue


def pending() -> int:
    """Tasks that have started and not ended."""
    return sum([state.kind == "task" for state in _open_states()])


def queue_depths() -> Counter[Label]:
    return Counter([s.site.label for s in _open_states() if s.stage == QUEUED and s.dequeued_ns is None])


def abandon_all() -> None:
    """Batches first, as they pass their timings to their members; groups last, as they end with their tasks."""
    states = _open_states()
    for kind in ("batch", "task", "group"):
        for state in states:
            if state.kind == kind:
                state.abandon()


def disown_all() -> None:
    """In a forked child: what was open is the parent's to export."""
    for state in _open_states():
        state.stage = INHERITED
    running.clear()
    idle.clear()
    innermost.set(None)
    this_thread.__init__()  # type: ignore[misc]
