"""Guard against a crash of Python 3.11, where a finaliser sets a context variable.

There the garbage collector can run in the middle of `ContextVar.set`, which only borrows the context's mapping. If it
closes a traced generator, our own `set` frees that mapping. A copy of the context keeps it alive.
"""

import gc
import sys
import threading
from contextvars import Context, copy_context

from gputrace.native.twins import bind, twin


class _Pins(threading.local):
    def __init__(self) -> None:
        self.collections = 0
        self.latest: list[Context] = []
        self.earlier: list[Context] = []


_pins = _Pins()


def pin_context() -> None:
    """Keep a copy of the context for two collections. A generator that is being closed calls this first."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return
    collections = sum([generation["collections"] for generation in gc.get_stats()])
    if collections != _pins.collections:
        _pins.collections, _pins.earlier, _pins.latest = collections, _pins.latest, []
    _pins.latest.append(_copy_context())


@twin
def _copy_context() -> Context:
    """Copy the context. That borrows the mapping too, and only the twin can prevent a collection meanwhile."""
    return copy_context()


bind(copy_context=copy_context)
