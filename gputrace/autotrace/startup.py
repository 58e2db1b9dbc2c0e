"""Attach the hooks in a process under `gputrace run`, before the program's first line."""

import importlib
import os
import sys

from gputrace.core.buffer import buffer
from gputrace.process.import_hooks import when_imported
from gputrace.settings import run_plan

# The module that the program imports, and the function of ours that then gets it.
_AUTOMATIC = {
    "queue": "queues:attach",
    "asyncio.queues": "queues:attach_asyncio",
    "concurrent.futures.thread": "futures:attach_threads",
    "concurrent.futures.process": "futures:attach_processes",
    "torch.nn.modules.module": "pytorch:attach",  # before the rest of PyTorch takes note of `Module.__call__`
    "distributed": "dask:attach",
    "dask.local": "dask:attach_local",
}

_started = False


def start(loaded_before: set[str]) -> None:
    """Importing gputrace has turned tracing on, unless this is the `gputrace` command or a setting is wrong."""
    global _started
    if _started:  # a `run` inside a `run` of another installation has two bootstraps
        return
    _started = True
    if buffer.on:
        run_plan.leave_note(run_plan.STARTED)
        _attach(run_plan.Plan.from_environment())
    else:
        run_plan.leave_note(run_plan.OFF)
    _unshadow(set(sys.modules) - loaded_before)


def _attach(wanted: run_plan.Plan) -> None:
    if wanted.auto:
        from gputrace.integrations import api

        api.join_decorators()
        for module, hook in _AUTOMATIC.items():
            _attach_later(module, hook)
    if wanted.cupy_kernels:
        _attach_later("cupy", "cupy:attach")
    if wanted.targets:
        from gputrace.autotrace import targets

        targets.attach(wanted.targets)


def _attach_later(module: str, hook: str) -> None:
    file, _, function = hook.partition(":")
    when_imported(
        module, lambda found: getattr(importlib.import_module(f"gputrace.integrations.{file}"), function)(found)
    )


def _unshadow(loaded: set[str]) -> None:
    """The program's directory joins the path after us, and its own `token.py` must still win over the one we loaded."""
    script = sys.argv[0] if sys.argv else ""
    home = "." if script in ("", "-", "-c", "-m") else os.path.realpath(script)
    home = home if os.path.isdir(home) else os.path.dirname(home)
    for name in () if sys.flags.safe_path else loaded - {"gputrace", *sys.builtin_module_names}:
        own = os.path.join(home, name)
        if "." not in name and (os.path.isfile(f"{own}.py") or os.path.isfile(os.path.join(own, "__init__.py"))):
            for part in [part for part in loaded if part.partition(".")[0] == name]:
                del sys.modules[part]
