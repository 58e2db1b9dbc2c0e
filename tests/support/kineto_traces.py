"""A small made-up trace in the PyTorch profiler's format."""

import json

BASE_NS = 1_700_000_000 * 10**9


def event(category, name, ts, dur, *, pid=41, tid=41, **arguments):
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": arguments}


def work(correlation, ts, dur, name="void gemm<float, 4>(float*)", category="kernel", stream=7, **more):
    return event(category, name, ts, dur, pid=0, tid=stream, device=0, stream=stream, correlation=correlation, **more)


def launch(correlation, ts, **where):
    return event("cuda_runtime", "cudaLaunchKernel", ts, 8, correlation=correlation, **where)


EVENTS = [
    work(2, 230.5, 50.25),
    work(1, 130, 100),
    event("cpu_op", "aten::linear", 105, 40),
    event("cpu_op", "aten::addmm", 110, 12),
    launch(1, 112),
    launch(2, 125),
    event("user_annotation", "forward", 100, 50),
    event("user_annotation", "ProfilerStep#3", 90, 100),
    launch(3, 160),
    work(3, 200, 60, "Memcpy HtoD (Pinned -> Device)", "gpu_memcpy", stream=9, bytes=4096),
    event("cpu_op", "aten::mm", 118, 20, tid="backward"),
    launch(4, 120, tid="backward"),
    work(4, 300, 10),
    work(5, 400, 5, "Memset (Device)", "gpu_memset"),
    launch(6, 505),
    work(6, 500, 20),
    event("cuda_sync", "Stream Sync", 130, 900, pid=0, tid=7, device=0, stream=7, correlation=7),
    event("gpu_user_annotation", "forward", 130, 150, pid=0, tid=7),
    {"ph": "M", "name": "process_name", "pid": "Spans", "tid": 0, "args": {"name": "python"}},
]


def profile(events=EVENTS, **more):
    return json.dumps({"schemaVersion": 1, **more, "traceEvents": events, "baseTimeNanoseconds": BASE_NS}, indent=1)


def totals(tasks):
    """The counts and summed times of all work, of kernels and of collectives."""
    kernels = [task for task in tasks if task.attributes["kineto.category"] == "kernel"]
    collectives = [task for task in tasks if task.attributes["kernel.role"] == "collective"]
    sets = {"work": tasks, "kernels": kernels, "collectives": collectives}
    counts = {name: len(some) for name, some in sets.items()}
    return counts | {f"{name.removesuffix('s')}_ns": sum(task.gpu_ns for task in some) for name, some in sets.items()}
