"""Make each Dask task a task: with `client.register_plugin(Plugin(...))`, or by itself under `gputrace run`."""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gputrace.process.threads import report_fault

__all__ = ["Plugin"]

if TYPE_CHECKING:
    from gputrace.integrations.dask.scheduler import Plugin
else:

    def __getattr__(name):
        """The plugin derives from a class of Dask's, which only its users should have to import."""
        if name != "Plugin":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__package__}.scheduler").Plugin


def attach(distributed: Any) -> None:
    """Each scheduler and worker equips only itself: one that was started elsewhere may not have gputrace."""

    def equip_scheduler(scheduler: Any) -> None:
        from gputrace.integrations.dask.scheduler import Bookkeeper

        scheduler.add_plugin(Bookkeeper(), idempotent=True)

    def equip_worker(worker: Any) -> None:
        from gputrace.integrations.dask.worker import Recorder

        worker._pending_plugins = (Recorder({}), *worker._pending_plugins)

    _after_init(distributed.Scheduler, equip_scheduler)
    _after_init(distributed.Worker, equip_worker)


def attach_local(local: Any) -> None:
    """For `dask.local`, which runs the tasks of the threaded, multiprocessing and synchronous schedulers."""
    execute_task = local.execute_task

    @functools.wraps(execute_task)
    def traced(key: Any, task_info: Any, dumps: Any, loads: Any, *args: Any, **kwargs: Any) -> Any:
        from gputrace.integrations.dask.tasks import Ticket, TracedSpec

        def loads_traced(info: Any) -> Any:
            spec, data = loads(info)
            return (TracedSpec(spec, Ticket.for_key(key)) if callable(spec) else spec), data

        return execute_task(key, task_info, dumps, loads_traced, *args, **kwargs)

    local.execute_task = traced


def _after_init(kind: Any, equip: Callable[[Any], None]) -> None:
    initialise = kind.__init__

    @functools.wraps(initialise)
    def initialise_and_equip(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        try:
            equip(self)
        except Exception:
            report_fault()

    kind.__init__ = initialise_and_equip
