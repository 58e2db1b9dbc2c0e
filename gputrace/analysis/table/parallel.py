"""Read a large recording on several cores: decoding it is nine tenths of a report's time."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from itertools import repeat

from gputrace.analysis.table.builder import TableBuilder, build_table
from gputrace.analysis.table.table import Table
from gputrace.errors import InputError
from gputrace.readers.recording import Recording

_PART_BYTES = 48_000_000
_FEWEST_PARTS = 3  # to repay the start of the workers
_REUSED_BYTES = 24 << 20
_MOST_WORKERS = 3  # each costs about 70 MB


def _reuse_freed_memory() -> None:
    """Keep glibc from giving each large array back to the kernel, which must then fault in the pages of the next.

    Its threshold for that rises to the largest block that has been freed. This block's pages are never touched.
    """
    bytes(_REUSED_BYTES)


def _start_worker() -> None:
    _reuse_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    gc.set_threshold(50_000)  # records form no cycles

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()  # or a killed report would leave its workers behind


def _read_part(part: Recording, by: str | None) -> tuple[TableBuilder, Recording]:
    return TableBuilder(by).read(part), part


@contextlib.contextmanager
def _safe_path() -> Iterator[None]:
    """Keep a Python that starts meanwhile from importing a `signal.py` that lies in the current directory."""
    if os.environ.get("PYTHONSAFEPATH"):
        yield
        return
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        del os.environ["PYTHONSAFEPATH"]


def _read_parts(recording: Recording, parts: Sequence[Recording], by: str | None, workers: int) -> Table | None:
    """Read the parts in worker processes. Returns `None` if they turn out not to be independent."""
    whole, done = TableBuilder(by), list[Recording]()
    with _safe_path():
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
        results = pool.map(_read_part, parts, repeat(by))  # which starts the workers
    try:
        for builder, part in results:
            if part.needs_whole:
                return None
            whole.merge(builder)
            done.append(part)
            if recording.progress:
                recording.progress(sum(each.size for each in done), recording.size)
    finally:
        pool.shutdown(cancel_futures=True)
    if whole.has_duplicates():
        return None
    recording.gather(done)
    whole.written_at_ns = recording.written_at_ns
    return whole.finish()


def read_table(recording: Recording, by: str | None = None, part_bytes: int = _PART_BYTES) -> Table:
    """Read a recording into a table, on several cores if it is large. Sets `recording.skipped` and `.notes`."""
    _reuse_freed_memory()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores > 1 and len(parts := recording.parts(part_bytes)) >= _FEWEST_PARTS:
        # Whatever went wrong, the single pass either does without it or names the cause.
        with contextlib.suppress(InputError, OSError, BrokenExecutor, NotImplementedError):
            if (table := _read_parts(recording, parts, by, min(cores, _MOST_WORKERS))) is not None:
                return table
    return build_table(recording, by)
