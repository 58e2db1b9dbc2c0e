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
    """Each scheduler and worker adds a plugin only to itself, as one that was started elsewhere may lack gputrace."""

    def add_to_scheduler(scheduler: Any) -> None:
        from gputrace.integrations.dask.scheduler import SchedulerRecorder

        if not hasattr(scheduler, "_task_to_msg"):
            raise AttributeError("Scheduler has no _task_to_msg")
        scheduler.add_plugin(SchedulerRecorder(), idempotent=True)

    def add_to_worker(worker: Any) -> None:
        from gputrace.integrations.dask.worker import WorkerRecorder

        worker._pending_plugins = (WorkerRecorder({}), *worker._pending_plugins)

    hooks.patch(distributed.Scheduler, "__init__", lambda init: _after_init(init, add_to_scheduler, hooks))
    hooks.patch(distributed.Worker, "__init__", lambda init: _after_init(init, add_to_worker, hooks))


def install_local(local: Any, hooks: api.Hooks) -> None:
    """Hook `dask.local`, which runs the tasks of the threaded, multiprocessing and synchronous schedulers."""

    def trace_tasks(execute_task: Any) -> Any:
        inspect.signature(execute_task).bind_partial(key=0, task_info=0, dumps=0, loads=0)

        @functools.wraps(execute_task)
        def traced(key: Any, task_info: Any, dumps: Any, loads: Any, *args: Any, **kwargs: Any) -> Any:
            from gputrace.integrations.dask.tasks import AttemptDetails, TracedSpec

            def loads_traced(info: Any) -> Any:
                spec, data = loads(info)
                return (TracedSpec(spec, AttemptDetails.for_key(key)) if callable(spec) else spec), data

            return execute_task(key, task_info, dumps, loads_traced if api.is_on() else loads, *args, **kwargs)

        return traced

    hooks.patch(local, "execute_task", trace_tasks)


def _after_init(initialise: Any, add_plugin: Callable[[Any], None], hooks: api.Hooks) -> Any:
    @functools.wraps(initialise)
    def initialise_and_add(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if api.is_on():
            with hooks.expecting_shape():
                add_plugin(self)

    return initialise_and_add
