"""Keep a task open until a future is done or arrays are ready."""

import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from time import monotonic_ns
from typing import Any

from gputrace.capture import device_timing
from gputrace.core.span import Span
from gputrace.process.logs import warn

_DEEPEST = 16
_MOST_SEARCHED = 4096
_SCALARS = frozenset((bool, bytes, float, int, str, type(None)))


def complete_when(span: Span, awaited: object) -> None:
    # One reason for each thing awaited, and one held meanwhile, so that a future that is done already ends nothing.
    meanwhile = object()
    span.keep_open(meanwhile)
    try:
        futures, are_ready = parts_of(awaited)
        for future in futures:
            future.add_done_callback(_Wait(span).future_done)
        if are_ready is not None:
            _keep_open_until(span, are_ready)
    except Exception:
        warn("complete_when", f"complete_when takes futures or JAX arrays, not a {type(awaited).__name__}")
        span.release(meanwhile, None)
    else:
        _release(span, meanwhile, None)


def complete_with_arrays(span: Span, result: object) -> None:
    """Keep the task open until the JAX arrays in its result are ready. Nothing about the result can fail it."""
    try:
        pending = list(filter(_is_pending, _jax_arrays(result)))
    except Exception:  # a pytree's own code has raised
        return

    def are_ready() -> bool:
        pending[:] = filter(_is_pending, pending)
        return not pending

    if pending:
        _keep_open_until(span, are_ready)


def _keep_open_until(span: Span, are_ready: Callable[[], bool]) -> None:
    if device_timing.poller.has_room_to_watch():
        device_timing.poller.watch(are_ready, _Wait(span).done, prompt=False)
    else:
        device_timing.count_failure("too many results are pending")


def _jax_arrays(result: object) -> Iterator[Any]:
    """The arrays of a result that may be anything, and of any size. A tracer is not one."""
    unseen: list[Any] = [result]
    for _ in range(_MOST_SEARCHED):
        if not unseen:
            return
        kind = type(value := unseen.pop())
        if kind is dict:  # JAX would sort its keys, which may not compare
            unseen += islice(reversed(value.values()), _MOST_SEARCHED)
        elif kind is list or kind is tuple:
            if not _SCALARS.issuperset(map(type, (*value[:8], *value[-8:]))):
                unseen += value[-_MOST_SEARCHED:]
        elif kind not in _SCALARS:
            for leaf in sys.modules["jax.tree_util"].tree_leaves(value):
                array = leaf._base_array if type(leaf).__name__ == "PRNGKeyArray" else leaf
                if type(array).__name__ == "ArrayImpl":
                    yield array


def parts_of(awaited: object) -> tuple[list[Any], Callable[[], bool] | None]:
    """The futures in `awaited`, and a test of its arrays' readiness. Raises `TypeError` if it has only others."""
    leaves = list(_leaves(awaited, _DEEPEST))
    futures = [leaf for leaf in leaves if hasattr(leaf, "add_done_callback")]
    arrays = [leaf for leaf in leaves if hasattr(leaf, "is_ready")]
    if leaves and not futures and not arrays:
        raise TypeError
    return futures, (lambda: all(_is_ready(array) for array in arrays)) if arrays else None


def error_of(future: Any) -> BaseException | None:
    """The exception of a future that is done and was not cancelled."""
    # asyncio's `exception()` would stop it from logging an error that the program never looks at.
    error: BaseException | None = future._exception if hasattr(future, "_log_traceback") else future.exception()
    return error


def _release(span: Span, reason: object, at_ns: int | None) -> None:
    span.release(reason, at_ns)
    if not span.waits:
        span.end_unstarted()


def _leaves(value: object, depth: int) -> Iterator[Any]:
    if depth and isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item, depth - 1)
    elif value is not None and (tree_util := sys.modules.get("jax.tree_util")) is not None:
        # Only JAX knows the classes that are registered as pytrees. A random key wraps the array that can be asked.
        yield from (getattr(leaf, "_base_array", leaf) for leaf in tree_util.tree_leaves(value))
    else:
        yield value


def _is_ready(array: Any) -> bool:
    # A donated array is deleted, and asking whether it is ready raises.
    return bool((hasattr(array, "is_deleted") and array.is_deleted()) or array.is_ready())


def _is_pending(array: Any) -> bool:
    try:
        return not _is_ready(array)
    except Exception:  # another thread has donated it between the two questions
        return False


class _Wait:
    def __init__(self, span: Span) -> None:
        self._span, self._reason = span, object()
        span.keep_open(self._reason)

    def future_done(self, future: Any) -> None:
        if future.cancelled():
            self._span.note_result("cancelled", None)
            self._span.stop_holding()
            self.done(None)
        else:
            self.done(error_of(future))

    def done(self, error: BaseException | None) -> None:
        if error is not None:
            self._span.note_error(error)
        _release(self._span, self._reason, monotonic_ns())

    def __del__(self) -> None:
        """Abandon the task if the future was collected, as it will never be done."""
        if self._reason in (self._span.waits or ()):
            self._span.note_result("abandoned", None)
            self.done(None)
