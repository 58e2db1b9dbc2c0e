"""Record each Dask task: with `client.register_plugin(Plugin(...))`, or by itself under `gputrace run`."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gputrace.integrations import api

__all__ = ["Plugin"]

if TYPE_CHECKING:
    from gputrace.integrations.dask.scheduler import Plugin
else:

    def __getattr__(name):
        """Import the plugin on first use, as it derives from a class of Dask's."""
        if name != "Plugin":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__package__}.scheduler").Plugin


def install(distributed: Any, hooks: api.Hooks) -> None:
    """Have each scheduler and worker equip only itself: one that was started elsewhere may not have gputrace."""

    def equip_scheduler(scheduler: Any) -> None:
        from gputrace.integrations.dask.scheduler import SchedulerRecorder

        if not hasattr(scheduler, "_task_to_msg"):
            raise AttributeError("Scheduler has no _task_to_msg")
        scheduler.add_plugin(SchedulerRecorder(), idempotent=True)

    def equip_worker(worker: Any) -> None:
        from gputrace.integrations.dask.worker import WorkerRecorder

        worker._pending_plugins = (WorkerRecorder({}), *worker._pending_plugins)

    hooks.patch(distributed.Scheduler, "__init__", lambda init: _equipping(init, equip_scheduler, hooks))
    hooks.patch(distributed.Worker, "__init__", lambda init: _equipping(init, equip_worker, hooks))


def install_local(local: Any, hooks: api.Hooks) -> None:
    """Hook `dask.local`, which runs the tasks of the threaded, multiprocessing and synchronous schedulers."""

    def trace_tasks(execute_task: Any) -> Any:
        inspect.signature(execute_task).bind_partial(key=0, task_info=0, dumps=0, loads=0)

        @functools.wraps(execute_task)
        def traced(key: Any, task_info: Any, dumps: Any, loads: Any, *args: Any, **kwargs: Any) -> Any:
            from gputrace.integrations.dask.tasks import Ticket, TracedSpec

            def loads_traced(info: Any) -> Any:
                spec, data = loads(info)
                return (TracedSpec(spec, Ticket.for_key(key)) if callable(spec) else spec), data

            return execute_task(key, task_info, dumps, loads_traced if api.is_on() else loads, *args, **kwargs)

        return traced

    hooks.patch(local, "execute_task", trace_tasks)


def _equipping(initialise: Any, equip: Callable[[Any], None], hooks: api.Hooks) -> Any:
    @functools.wraps(initialise)
    def initialise_and_equip(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if api.is_on():
            with hooks.expecting_shape():
                equip(self)

    return initialise_and_equip
