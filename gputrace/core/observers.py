"""The observers, which are told when each exec begins and ends. Device timing and `gputrace.flow` are two."""

from _thread import get_ident
from typing import Any

from gputrace.native.twins import bind


class Observer:
    """Something that follows execs. It runs on the program's threads, so it must be quick and must not raise."""

    def on_start(self, span: Any, stream: object, in_coroutine: bool, /) -> None:
        """An exec has begun on `stream`: None is the current one, and False none. With tracing off, `span` is None."""

    def on_end(self, span: Any, /) -> None:
        """The exec has returned. To keep the span open for its work, call its `keep_open`, and later `release`."""

    def on_awaited(self, awaited: object) -> None:
        """The program gave this to `complete_when`. Only a thread's own observer is told."""


everywhere: list[Observer] = []
# A thread's own observer is told of execs even while tracing is off. Callers first test whether there is any.
of_thread: dict[int, Observer] = {}


def tell_thread(span: Any, stream: object) -> None:
    if (observer := of_thread.get(get_ident())) is not None:
        observer.on_start(span, stream, False)


def tell_awaited(awaited: object) -> None:
    if (observer := of_thread.get(get_ident())) is not None:
        observer.on_awaited(awaited)


bind(observers_everywhere=everywhere, observers_of_thread=of_thread, tell_thread=tell_thread)
