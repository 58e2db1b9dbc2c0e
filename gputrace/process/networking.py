"""Threads that write to sockets."""

import signal
from collections.abc import Callable

from gputrace.process import threads


def spawn_for_network(work: Callable[[], object]) -> bool:
    """As `threads.spawn`. In a program that gave SIGPIPE its default action, a peer that hangs up would end it."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        work()

    return threads.spawn(run)
