"""Tell whether a log line can be written without blocking."""

import contextlib
import logging
import select
import sys
from collections.abc import Iterator
from typing import Any

from gputrace.process.thread_ids import unpatched

# gevent's would start an event loop on our thread.
_poll = unpatched("select", "poll")
_LOCK_WAIT_S = 0.1


def have_room(logger: logging.Logger) -> bool:
    """Return false if a pipe, socket or terminal that the logger may write to is full, or a handler stays locked.

    A write there would block with the locks of the handler and the stream held, and both the program's own logging
    and its exit need those.
    """
    handlers = list(_handlers(logger))
    # stderr is for handlers that do not name their stream, and the last resort.
    streams = [sys.stderr, *[getattr(handler, "stream", None) for handler in handlers]]
    return all(map(_has_room, streams)) and all(map(_is_free, handlers))


def _handlers(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger is not None:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _is_free(handler: logging.Handler) -> bool:
    """Return whether its lock can be had. The holder may hang, or be waiting for us in the SIGTERM handler."""
    lock: Any = getattr(handler, "lock", None)
    with contextlib.suppress(AttributeError, TypeError):  # it has no lock, or a kind of its own
        if not lock.acquire(timeout=_LOCK_WAIT_S):
            return False
        lock.release()
    return True


def _has_room(stream: Any) -> bool:
    with contextlib.suppress(Exception):  # it has no descriptor, or is closed
        poll = _poll()
        poll.register(stream, select.POLLOUT)
        return bool(poll.poll(0))
    return True
