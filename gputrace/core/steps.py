"""Tell a step of `gputrace.flow` what it must wait for, whether tracing is on or off."""

import threading
from typing import Protocol


class Watcher(Protocol):
    def uses(self, stream: object) -> None:
        """An exec begins on this stream; None is the current one, and False is none."""

    def awaits(self, awaited: object) -> None:
        """This was given to `complete_when`."""


# By thread. It is empty unless a step is running, so callers test it first and pay nothing more.
running: dict[int, Watcher] = {}


def note_stream(stream: object) -> None:
    if (watcher := running.get(threading.get_ident())) is not None:
        watcher.uses(stream)


def note_awaited(awaited: object) -> None:
    if (watcher := running.get(threading.get_ident())) is not None:
        watcher.awaits(awaited)
