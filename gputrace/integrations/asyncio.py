"""Note the asyncio tasks that a unit starts. A task factory would do, but the program could see and replace it."""

import functools
from typing import Any

from gputrace.integrations import api


def install(base_events: Any, hooks: api.Hooks) -> None:
    hooks.patch(base_events.BaseEventLoop, "create_task", _noted_create_task)


def install_uvloop(uvloop: Any, hooks: api.Hooks) -> None:
    hooks.patch(uvloop.Loop, "create_task", _noted_create_task)


def _noted_create_task(create_task: Any) -> Any:
    @functools.wraps(create_task)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        task = create_task(self, *args, **kwargs)
        made_at = getattr(task, "_source_traceback", None)  # which asyncio's debug mode shows
        if made_at and made_at[-1].filename == __file__:
            del made_at[-1]
        if (unit := api.current_unit()) is not None:
            unit.add_asyncio_task(task)
        return task

    return noted
