"""List the tasks of every event loop, from a thread that runs none."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def all_asyncio_tasks() -> list[Any]:
    module = vars(sys.modules["asyncio.tasks"]) if "asyncio.tasks" in sys.modules else {}
    if sys.version_info >= (3, 14) and "all_tasks" in module:  # which lists them only loop by loop
        return [task for loop in set(_running_loops()) for task in module["all_tasks"](loop)]
    listed = module.get("_all_tasks") or module.get("_scheduled_tasks")
    return [task for reference in (list(listed.data) if listed else ()) if (task := reference()) is not None]


def _running_loops() -> Iterator[Any]:
    """Find them on the threads' stacks. uvloop's own methods have no frames, so the runner counts too."""
    frames = sys._current_frames()
    try:
        frame: FrameType | None
        for frame in frames.values():
            while frame is not None:
                if frame.f_globals.get("__name__") in ("asyncio.base_events", "asyncio.runners"):
                    name, owner = frame.f_code.co_name, frame.f_locals.get("self")
                    if name == "run_forever":
                        yield owner
                    elif name == "run" and (loop := getattr(owner, "_loop", None)) is not None:
                        yield loop
                frame = frame.f_back
    finally:
        frames.clear()  # it has this frame too, and that cycle would keep them all
