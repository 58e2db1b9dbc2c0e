"""A program that prints, as JSON, what a recording of examples/unchanged_torch_server.py holds after its warm-up."""

import json
import sys

import gputrace


def _batch_of(task: gputrace.Record) -> str:
    return next((link.span_id for link in task.links if link.relation == "batch"), task.span_id)


def figures(directory: str, warm_up_calls: int) -> dict[str, float]:
    tasks = gputrace.load(directory)[warm_up_calls:]
    return {
        "requests": len(tasks),
        "batches": len({_batch_of(task) for task in tasks}),
        "untimed_batches": len({_batch_of(task) for task in tasks if task.gpu_ns is None}),
        "gpu_share_ms": sum(task.gpu_share_ns or 0 for task in tasks) / 1e6,
    }


if __name__ == "__main__":
    print(json.dumps(figures(sys.argv[1], int(sys.argv[2]))))
