"""Expand the codes for a span's state and its place into the columns of a `Table`.

Spans have few distinct states and places, so the builder keeps one code for each in place of a dozen columns.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gputrace.analysis.table.columns import Codes
from gputrace.analysis.table.table import ABSENT, KEPT, KINDS, RESULTS, Device, ExecutorId, Ints, Stream

state_of = attrgetter("kind", "result", "kept", "holds_executor", "queue_inferred", "error_type", "gpu_overlapped")
place_of = attrgetter("executor", "pool", "thread_id", "device", "device_uuid", "stream")
_PLACE_COLUMNS = ("process", "executor", "pool", "thread", "stream", "device")


def _gather(values: Sequence[int], codes: Ints, dtype: DTypeLike) -> NDArray[Any]:
    small = np.array(values, dtype)
    if len(small) and (small == small[0]).all():
        return np.broadcast_to(small[0], len(codes))
    return small[codes]


def state_columns(states: Codes, codes: Ints) -> dict[str, Any]:
    """The fields of a table that come from `state_of`."""
    errors = Codes()
    return {
        "kind": _gather([KINDS.index(s[0]) for s in states], codes, np.int8),
        "result": _gather([RESULTS.index(s[1] if s[1] in RESULTS else "unknown") for s in states], codes, np.int8),
        "kept": _gather([KEPT.index(s[2]) if s[2] in KEPT else ABSENT for s in states], codes, np.int8),
        "holds_executor": _gather([s[3] is not False for s in states], codes, bool),
        "queue_inferred": _gather([bool(s[4]) for s in states], codes, bool),
        "gpu_overlapped": _gather([bool(s[6]) for s in states], codes, bool),
        "error_type": _gather([errors.optional(s[5], s[5]) for s in states], codes, np.int32),
        "error_types": list(errors),
    }


def place_columns(places: Codes, codes: Ints) -> dict[str, Any]:
    """The fields of a table that come from a process and `place_of`."""
    processes, executors, pools, threads, streams, devices = (Codes() for _ in range(6))
    named_devices: dict[int, Device] = {}
    found: dict[str, list[int]] = {name: [] for name in _PLACE_COLUMNS}
    for process, (executor, pool, thread, device, uuid, stream) in places:
        host, pid, instance = process
        found["process"].append(processes[process])
        found["executor"].append(executors.optional(ExecutorId(executor, host, pid, instance), executor))
        found["pool"].append(pools.optional((pool,) if "@" in (pool or "") else (pool, process), pool))
        found["thread"].append(threads.optional(thread, thread))
        found["stream"].append(streams.optional(Stream(device, stream, *process), device or uuid or stream or None))
        # A profiler's trace has no UUIDs, and every rank of a host may call its own GPU `cuda:0`.
        owner = instance if not uuid and str(instance).startswith("rank ") else host or instance
        found["device"].append(code := devices.optional((owner, uuid or device), uuid or device or None))
        if code != ABSENT:
            # Processes may number one device differently; the choice must not depend on the order of the files.
            named = Device(device or uuid, uuid, host, None if host else instance)
            named_devices[code] = min(named_devices.get(code, named), named, key=attrgetter("name"))
    return {name: _gather(values, codes, np.int32) for name, values in found.items()} | {
        "executors": list(executors),
        "pools": [key[0] for key in pools],
        "streams": list(streams),
        "devices": list(named_devices.values()),
    }
