"""What a training loop's thread does between the parts of its steps."""

from gputrace.core.loops import Loop, loops
from gputrace.probes import frames
from gputrace.probes.snapshot import Snapshot

_GIVEN_UP_NS = 3_600_000_000_000  # after which a loop that has done nothing is taken to be over
_COLLECTIVES = ("torch/distributed/distributed_c10d.py", "horovod/torch/mpi_ops.py")


def watched_loops(now_ns: int) -> list[Loop]:
    return [
        loop
        for loop in list(loops.values())
        if loop.is_watched and loop.step is not None and now_ns - loop.since_ns < _GIVEN_UP_NS
    ]


def look_at_loop(loop: Loop, snapshot: Snapshot, now_ns: int) -> None:
    if loop.open or not (stack := snapshot.stack(loop.worker.ident)):
        return
    cause = snapshot.doing_alone(loop.worker.ident)
    if any(code.co_filename.endswith(_COLLECTIVES) for code, _ in stack[:8]):
        cause = cause._replace(kind="collective", name=None)
    elif frames.waits_for_device(stack):
        cause = cause._replace(kind="device", name=None)
    elif frames.waits_for_item(stack):
        cause = cause._replace(kind="data", name=None)
    if not loop.open:
        loop.sightings.append((now_ns, cause))
