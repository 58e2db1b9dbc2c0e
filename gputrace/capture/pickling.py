"""Pass a task to another process, which then exports it."""

import contextlib
import functools
import os
from time import monotonic_ns
from typing import Any

from gputrace.core.buffer import buffer
from gputrace.core.identity import identity_of
from gputrace.core.sites import site_for
from gputrace.core.span import ENDED, QUEUED, SENT, State, idle
from gputrace.schema.tracecontext import Identity


@functools.cache
def _boot_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read(8)
    return ""


def clock_name() -> str:
    """Equal in two processes only if their monotonic clocks agree."""
    import socket

    return socket.gethostname() + _boot_id()


def send(state: State) -> tuple[Any, ...]:
    """The task as plain values. One that is past its queue travels only as something to refer to."""
    identity = identity_of(state)
    if state.stage == QUEUED:
        state.stage = SENT
        idle.pop(state, None)
        state.leave_group()
    site = state.site
    return (
        (site.model, site.action, site.model_version, site.function, site.executor, site.pool),
        (state.random_ids, tuple(identity), state.parent and tuple(state.parent)),
        (
            state.stage == SENT,
            os.getpid(),
            clock_name(),
            state.enqueued_ns,
            state.dequeued_ns,
            list(state.marks or ()),
        ),
        (dict(state.attributes or ()), state.action_id, state.size, state.links),
    )


def receive(sent: tuple[Any, ...]) -> State | None:
    if not buffer.on:
        return None
    labels, (random_ids, identity, parent), (executable, pid, clock, enqueued_ns, dequeued_ns, marks), details = sent
    state = State(site_for(*labels))
    state.random_ids, state.detailed = random_ids, True
    state.identity, state.parent = Identity(*identity), parent and Identity(*parent)
    state.attributes, state.action_id, state.size, state.links = details
    same_clock = clock == clock_name() and (enqueued_ns or 0) <= monotonic_ns()
    if same_clock:
        state.enqueued_ns, state.dequeued_ns, state.marks = enqueued_ns, dequeued_ns, marks
    if not executable:
        state.stage = ENDED
    elif same_clock and pid == os.getpid():  # a copy beside the original: only the one that is used counts
        state.stage, state.is_copy = SENT, True
    else:
        state.wait_in_queue()
    return state
