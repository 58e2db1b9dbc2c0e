"""The functions that turn tracing on and off. The pipeline is imported only when one of them needs it."""

import os
import sys
from typing import Any

_STARTED_BY = ("GPUTRACE_EXPORT", "GPUTRACE_RUN_DIRECTORIES", "GPUTRACE_INHERITED")


def configure(**settings: object) -> None:
    """Turn tracing on, or change the settings that are given. Child processes inherit them.

    The keywords are the rows of docs/settings.md. A wrong one raises `ConfigError`, and changes nothing.
    """
    from gputrace.runtime import runtime

    runtime.configure(settings)


def flush(timeout: float | None = 30.0) -> bool:
    """Wait for device work and deliver every finished task. Returns whether all was delivered in time."""
    from gputrace.runtime import runtime

    return runtime.flush(3600.0 if timeout is None else timeout)


def shutdown() -> None:
    """Export open tasks as abandoned, deliver as exit does, turn tracing off and undo gputrace's patches.

    A program need not call it: exit delivers by itself.
    """
    from gputrace.runtime import runtime

    runtime.shutdown()


def stats() -> dict[str, Any]:
    """Return the counts of this process's tasks, whatever the sample rate: in all, by model, and by destination."""
    from gputrace.runtime import runtime

    return runtime.stats()


def start_from_environment() -> None:
    """Turn tracing on if a variable says so, except in the `gputrace` command, which only passes variables on."""
    command = [os.path.basename(word) for word in sys.orig_argv[1:3]]
    if command[:1] == ["gputrace"] or command == ["-m", "gputrace"]:
        return
    has_metrics = os.environ.get("GPUTRACE_METRICS", "").strip().lower() not in ("", "off", "none", "false")
    if has_metrics or any(os.environ.get(name, "").strip() for name in _STARTED_BY):
        from gputrace.runtime import runtime

        runtime.start_from_environment()
