"""See where each request to a GPU service spent its time, and what it waited behind."""

import importlib as _importlib
import typing as _typing

from gputrace import control as _control
from gputrace.capture.batches import batch
from gputrace.capture.groups import group
from gputrace.capture.iterations import iteration
from gputrace.capture.log_filter import LogFilter
from gputrace.capture.phases import phases
from gputrace.capture.steps import step
from gputrace.capture.task import Task, current_task
from gputrace.capture.trace import enqueue, trace
from gputrace.control import configure, flush, shutdown, stats
from gputrace.errors import ConfigError, InputError
from gputrace.schema.record import Record
from gputrace.version import VERSION as _VERSION

if _typing.TYPE_CHECKING:
    from gputrace import flow as flow
    from gputrace import testing as testing
    from gputrace.analysis.loading import load
    from gputrace.cli.notebook import report  # type: ignore[import-not-found, unused-ignore]  # noqa: TID251
else:

    def __getattr__(name):
        """Import on first use what a traced program does not need."""
        if name == "load":
            return _importlib.import_module("gputrace.analysis.loading").load
        if name == "report":
            return _importlib.import_module("gputrace.cli.notebook").report
        if name in ("flow", "testing"):
            return _importlib.import_module(f"gputrace.{name}")
        raise AttributeError(f"module 'gputrace' has no attribute {name!r}")


__version__ = _VERSION
__all__ = [
    "ConfigError",
    "InputError",
    "LogFilter",
    "Record",
    "Task",
    "batch",
    "configure",
    "current_task",
    "enqueue",
    "flush",
    "group",
    "iteration",
    "load",
    "phases",
    "report",
    "shutdown",
    "stats",
    "step",
    "trace",
]

_control.start_from_environment()
