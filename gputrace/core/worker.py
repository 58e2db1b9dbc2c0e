"""Which worker the current thread is."""

import threading

from gputrace.core import values
from gputrace.core.entry import Worker


class ThreadWorker(threading.local):
    """`current` is the thread and its seat. Tasks keep only the seat: a thread object may hold the program's data."""

    def __init__(self) -> None:
        thread = threading.current_thread()
        in_pool = getattr(getattr(thread, "_target", None), "__module__", None) == "concurrent.futures.thread"
        pool = values.label(thread.name.rpartition("_")[0]) if in_pool else None
        self.current = (thread, Worker(threading.get_native_id(), pool))


this_thread = ThreadWorker()
