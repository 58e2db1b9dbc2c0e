"""Pass a task to another process, which then exports it."""

import contextlib
import functools
import os
from time import monotonic_ns
from typing import Any

from gputrace.core.buffer import buffer
from gputrace.core.identity import identity_of
from gputrace.core.sites import site_for
from gputrace.core.span import Span
from gputrace.schema.tracecontext import Identity


@functools.cache
def _boot_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read(8)
    return ""


def clock_name() -> str:
    """A name that two processes share only if their monotonic clocks agree."""
    import socket

    return socket.gethostname() + _boot_id()


def send(span: Span) -> tuple[Any, ...]:
    """The task as plain values. One that is past its queue travels only as something to refer to."""
    identity = identity_of(span)
    site = span.site
    if span.within is not None:
        span.within.is_elsewhere = True
    return (
        (site.model, site.action, site.model_version, site.function, site.executor, site.pool),
        (span.random_ids, tuple(identity), span.parent and tuple(span.parent)),
        (span.send(), os.getpid(), clock_name(), span.enqueued_ns, span.dequeued_ns, list(span.marks or ())),
        (dict(span.attributes or ()), span.action_id, span.size, span.links),
    )


def receive(sent: tuple[Any, ...]) -> Span | None:
    if not buffer.on:
        return None
    labels, (random_ids, identity, parent), (executable, pid, clock, enqueued_ns, dequeued_ns, marks), details = sent
    span = Span(site_for(*labels))
    span.random_ids, span.detailed = random_ids, True
    span.identity, span.parent = Identity(*identity), parent and Identity(*parent)
    span.attributes, span.action_id, span.size, span.links = details
    same_clock = clock == clock_name() and (enqueued_ns or 0) <= monotonic_ns()
    if same_clock:
        span.enqueued_ns, span.dequeued_ns, span.marks = enqueued_ns, dequeued_ns, marks
    span.receive(executable, is_copy=same_clock and pid == os.getpid())
    return span
