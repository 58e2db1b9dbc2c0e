"""What an engine's thread does between two iterations, while tasks wait for the next."""

import sys

from gputrace.core.generations import latest_iterations, pending_iterations
from gputrace.core.units import event_loops
from gputrace.core.worker import Worker
from gputrace.probes import frames
from gputrace.probes.snapshot import Snapshot
from gputrace.schema.causes import Cause


def active_engines() -> dict[Worker, int]:
    """The threads whose latest iteration has tasks that are still open, and when that ended."""
    active = {}
    for worker, latest in latest_iterations.copy().items():
        if any(member.iterating for member in latest[1]):
            active[worker] = latest[0]
        elif latest_iterations.get(worker) is latest:
            latest_iterations.pop(worker, None)
    return active


def between_iterations(worker: Worker, snapshot: Snapshot) -> Cause | None:
    """What keeps an engine's thread from its next iteration, unless it is in an exec or idle."""
    if worker.holder is not None and worker.holder.kind == "iteration":
        return None
    stack = snapshot.stack(worker.ident)
    if not stack or frames.place(stack) is None or frames.is_idle_loop(stack):
        return None
    if (task := snapshot.task_on(worker.ident)) is not None and task.kind == "iteration":
        return None
    kind = _kind_of_code(worker)
    return None if kind is None else snapshot.doing(kind, worker.ident)


def _kind_of_code(worker: Worker) -> str | None:
    """Whether the thread runs the engine's own code or another coroutine's. An open iteration's is neither."""
    iterating = [
        each.runner()
        for each in list(pending_iterations)
        if each.worker is worker and each.runner and not each.completed_ns
    ]
    latest = latest_iterations.get(worker)
    own = latest[2]() if latest and latest[2] else None
    if (known := own or next(filter(None, iterating), None)) is None:
        return "event_loop" if worker in event_loops else "code"
    current = sys.modules["asyncio"].current_task(known.get_loop())
    if current is not None and current in iterating:
        return None
    return "code" if current is own or not known.get_loop().is_running() else "event_loop"
