"""The nodes of one executor, its threads, and how they come to an end: by shutdown, or at exit."""

import atexit
import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from gputrace.capture import device_timing
from gputrace.core import observers
from gputrace.flow.nodes import Node, scheduler_here
from gputrace.flow.steps import Call
from gputrace.flow.thread_pool import ThreadPool
from gputrace.process import threads
from gputrace.process.fork import reset_in_child

_MOST_COMPLETERS = 32  # one is the rule; more are started only while callbacks keep the others busy

_active: set[Node] = set()  # of every executor: the nodes that wait for no other future


class Scheduler:
    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.workers, self.completions = ThreadPool(name, size), ThreadPool(f"{name}-callbacks", _MOST_COMPLETERS)
        self._changed = threading.Condition()
        self._open: dict[Node, None] = {}
        self._arriving = 0
        self._is_closing = self._is_cancelling = False

    def submit(self, call: Call, parents: Sequence[Any]) -> Future[Any]:
        with self._changed:
            # A graph that adds to itself is still draining.
            if self._is_closing and scheduler_here() is not self:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._arriving += 1
        node = None
        try:
            node = Node(self, call, parents)  # outside the lock, as a label may be a function of the program's
            future = node.future
        finally:
            with self._changed:
                self._arriving -= 1
                if node is not None:
                    self._open[node] = None
                self._close_if_drained()
        if self._is_cancelling:
            node.stop()
        node.start()
        return future

    def activate(self, node: Node) -> None:
        _active.add(node)

    def forget(self, node: Node) -> None:
        _active.discard(node)
        with self._changed:
            del self._open[node]
            self._close_if_drained()

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        with self._changed:
            self._is_closing = True
            self._is_cancelling |= cancel_futures
            nodes = list(self._open) if cancel_futures else []
            self._close_if_drained()
        for node in nodes:
            node.stop()
        if wait and not (self.workers.includes_caller() or self.completions.includes_caller()):
            with self._changed:
                self._changed.wait_for(self._is_drained)
            self.workers.join()
            self.completions.join()

    def release(self) -> None:
        """Nobody can submit any more. The collector may call this inside one of our own locks, hence the thread."""
        if not self._is_closing:
            threads.spawn(lambda: self.shutdown(wait=False, cancel_futures=False))

    def _is_drained(self) -> bool:
        return self._is_closing and not self._open and not self._arriving

    def _close_if_drained(self) -> None:
        if self._is_drained():
            self.workers.close()
            self.completions.close()
            self._changed.notify_all()


def _drain() -> None:
    """As a standard pool does at exit. A node that waits for some other future may wait for ever, so it is left."""
    try:
        while _active:
            device_timing.settle(time.monotonic())  # polls, if the thread for that can no longer be started
            time.sleep(0.002)
    finally:
        _active.clear()  # after Ctrl-C, do not wait again


# The first runs in children of `multiprocessing` too. The second comes after the program's other threads and pools.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_drain)  # type: ignore[attr-defined]
atexit.register(_drain)
reset_in_child(_active.clear)
reset_in_child(observers.of_thread.clear)
