"""Requests, models and consumers for the cases of queues. A decorated model takes its wait as any hook does."""

import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

import gputrace
from gputrace.testing import capture


@dataclass(order=True)
class Request:
    number: int
    model: str = "embed"
    future: Future = field(default_factory=Future, compare=False)


@gputrace.trace(model="embed")
def embed(*inputs):
    return inputs


@gputrace.trace(model="rerank")
def rerank(*inputs):
    return inputs


def filled(items, kind=queue.Queue):
    inbox = kind()
    for item in items:
        inbox.put_nowait(item)
    return inbox


def consumed(consume, threads=1):
    """The records of what consumers did, each on a new thread."""
    with capture() as records:
        workers = [threading.Thread(target=consume) for _ in range(threads)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    return records
