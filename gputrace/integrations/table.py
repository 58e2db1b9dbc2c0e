"""The integrations, and how each is attached when the program imports its library."""

import functools
import importlib
import re
import sys
from collections.abc import Container
from typing import Any, NamedTuple

from gputrace.integrations.api import Hooks
from gputrace.process.import_hooks import when_imported


class Integration(NamedTuple):
    module: str  # the program's import of this attaches it
    install: str  # as `file:function`, which is given that module and a `Hooks`
    oldest: tuple[int, ...] = ()  # version of the library; a later one is supported unless its shape has changed
    option: str = "auto"  # what turns it on


INTEGRATIONS = (
    Integration("queue", "queues:install"),
    Integration("asyncio.queues", "queues:install_asyncio"),
    Integration("concurrent.futures.thread", "futures:install_threads"),
    Integration("concurrent.futures.process", "futures:install_processes"),
    Integration("multiprocessing.pool", "multiprocessing:install_pools"),
    Integration("multiprocessing.queues", "multiprocessing:install_queues"),
    Integration("celery.app.amqp", "celery:install_publisher", oldest=(5, 3)),
    Integration("celery.app.trace", "celery:install_tracer", oldest=(5, 3)),
    Integration("celery.worker.request", "celery:install_receiver", oldest=(5, 3)),
    Integration("litserve", "litserve:install", oldest=(0, 2)),
    # Before the rest of PyTorch takes note of `Module.__call__`.
    Integration("torch.nn.modules.module", "pytorch:install", oldest=(2, 3)),
    Integration("distributed", "dask:install", oldest=(2025, 1)),
    Integration("dask.local", "dask:install_local", oldest=(2025, 1)),
    Integration("cupy", "cupy:install", oldest=(13,), option="cupy_kernels"),
)


def attach(options: Container[str]) -> None:
    for integration in INTEGRATIONS:
        if integration.option in options:
            when_imported(integration.module, functools.partial(_install, integration))


def _install(integration: Integration, module: Any) -> None:
    library = integration.module.partition(".")[0]
    version = str(vars(sys.modules.get(library, module)).get("__version__", ""))
    hooks = Hooks(f"{library} {version}" if version else integration.module)
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if (0, 0) < numbers < integration.oldest and not version.startswith("0+"):  # as a build from source may be named
        hooks.stand_down(f"gputrace supports {'.'.join(map(str, integration.oldest))} and later")
        return
    file, _, function = integration.install.partition(":")
    with hooks.expecting_shape():
        getattr(importlib.import_module(f"{__package__}.{file}"), function)(module, hooks)
