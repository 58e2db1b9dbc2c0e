"""Make each of vLLM's requests a generation, and each of its engine's steps an iteration.

The front end names a request's parent, the engine core records everything, and a worker in its process is timed.
"""

import functools
from collections.abc import Callable
from typing import Any

from gputrace.integrations import api
from gputrace.integrations.vllm import engine_core, front_end, worker

_INSTALLERS: dict[str, Callable[[Any, api.Hooks], None]] = {
    "vllm.v1.engine.async_llm": front_end.install_async_engine,
    "vllm.v1.engine.input_processor": front_end.install_inputs,
    "vllm.v1.engine.output_processor": front_end.install_outputs,
    "vllm.v1.engine.core_client": front_end.install_clients,
    "vllm.v1.engine.utils": front_end.install_process_manager,
    "vllm.v1.engine.core": engine_core.install_core,
    "vllm.v1.core.sched.scheduler": engine_core.install_scheduler,
    "vllm.v1.worker.worker_base": worker.install_wrapper,
    "vllm.v1.executor.uniproc_executor": worker.install_local_executor,
    "vllm.v1.executor.multiproc_executor": worker.install_worker_process,
}


def install(vllm: Any, hooks: api.Hooks) -> None:
    """All parts share the hooks, so that they stand down together."""

    def attach(installer: Callable[[Any, api.Hooks], None], module: Any) -> None:
        if not hooks.has_stood_down:
            with hooks.expecting_shape():
                installer(module, hooks)

    for name, installer in _INSTALLERS.items():
        api.when_imported(name, functools.partial(attach, installer))
