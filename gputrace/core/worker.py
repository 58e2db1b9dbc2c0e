"""Each thread's state as a worker: its id, its pool and the exec that holds it."""

import threading
from typing import Any

from gputrace.core import values
from gputrace.native.twins import bind


class Worker:
    """One thread that runs tasks. Spans keep this and not the thread object, which may hold the program's data."""

    __slots__ = ("counted_in", "holder", "ident", "pool", "thread_id")

    def __init__(self, thread_id: int, pool: str | None) -> None:
        self.thread_id, self.pool = thread_id, pool
        self.ident = threading.get_ident()  # Python's, where `thread_id` is the kernel's
        self.holder: Any = None  # the span of the outermost exec that is open on it
        self.counted_in: object = None  # the statistics that have seen this worker


class _ThisThread(threading.local):
    def __init__(self) -> None:
        thread = threading.current_thread()
        in_pool = getattr(getattr(thread, "_target", None), "__module__", None) == "concurrent.futures.thread"
        pool = values.label(thread.name.rpartition("_")[0]) if in_pool else None
        self.current = (thread, Worker(threading.get_native_id(), pool))


this_thread = _ThisThread()
bind(Worker=Worker, this_thread=this_thread)
