"""The identities of real threads, even under gevent, and which of them gputrace started."""

import sys
from collections.abc import Callable
from typing import Any


def unpatched(module: str, name: str) -> Any:
    """Return a function of the standard library as it was before gevent replaced it. Call this at import.

    Our threads are real ones: as greenlets they would run only when the program yields, and would stop it to wait.
    """
    if "gevent.monkey" in sys.modules:
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(sys.modules[module], name)


get_ident: Callable[[], int] = unpatched("_thread", "get_ident")
own_threads: set[int] = set()


def on_own_thread() -> bool:
    return get_ident() in own_threads
