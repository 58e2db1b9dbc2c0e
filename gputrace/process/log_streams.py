"""Tell whether a log line can be written without blocking."""

import contextlib
import logging
import select
import sys
from collections.abc import Iterator
from typing import Any

# gevent's would start an event loop on our thread.
_poll = sys.modules["gevent.monkey"].get_original("select", "poll") if "gevent.monkey" in sys.modules else select.poll


def have_room(logger: logging.Logger) -> bool:
    """Return false if a pipe, socket or terminal that the logger may write to is full.

    A write there would block with the locks of the handler and the stream held, and both the program's own logging
    and its exit need those.
    """
    return all(map(_has_room, _streams(logger)))


def _streams(logger: logging.Logger | None) -> Iterator[Any]:
    yield sys.stderr  # for handlers that do not name their stream, and the last resort
    while logger is not None:
        yield from [getattr(handler, "stream", None) for handler in logger.handlers]
        logger = logger.parent if logger.propagate else None


def _has_room(stream: Any) -> bool:
    with contextlib.suppress(Exception):  # it has no descriptor, or is closed
        poll = _poll()
        poll.register(stream, select.POLLOUT)
        return bool(poll.poll(0))
    return True
