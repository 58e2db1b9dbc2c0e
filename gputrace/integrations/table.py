"""The integrations, and how each is attached when the program imports its library."""

import functools
import importlib
import re
import sys
from collections.abc import Container
from typing import Any, NamedTuple

from gputrace.integrations.api import Hooks, suspend
from gputrace.process.import_hooks import when_imported

# The public names that are not those of their files.
_FILES = {
    "asgi": ("anyio", "asyncio", "opentelemetry", "routes", "threads", "uvicorn"),
    "compile": ("dynamo", "jax"),
    "pytorch": ("pytorch", "pytorch_training"),
    "transformers": ("transformers", "transformers_batching"),
    "wsgi": ("gunicorn", "opentelemetry", "routes", "threads"),
}


class Integration(NamedTuple):
    module: str  # the program's import of this attaches it
    install: str  # as `file:function`, which is given that module and a `Hooks`
    oldest: tuple[int, ...] = ()  # version of the library; a later one is supported unless its shape has changed
    option: str = "auto"  # what turns it on, beside its names

    @property
    def names(self) -> list[str]:
        """What the setting `instrument` calls it. Each is listed in `settings.table.INTEGRATION_NAMES`."""
        file = self.install.partition(":")[0]
        return [name for name, files in _FILES.items() if file in files] or [file]


INTEGRATIONS = (
    Integration("queue", "queues:install"),
    Integration("asyncio.queues", "queues:install_asyncio"),
    Integration("concurrent.futures.thread", "futures:install_threads"),
    Integration("concurrent.futures.process", "futures:install_processes"),
    Integration("threading", "threads:install"),
    Integration("asyncio.base_events", "asyncio:install"),
    Integration("uvloop", "asyncio:install_uvloop", oldest=(0, 17)),
    Integration("anyio._backends._asyncio", "anyio:install", oldest=(4,)),
    Integration("uvicorn.protocols.http.h11_impl", "uvicorn:install", oldest=(0, 23)),
    Integration("uvicorn.protocols.http.httptools_impl", "uvicorn:install", oldest=(0, 23)),
    Integration("uvicorn.protocols.http.zttp_impl", "uvicorn:install"),
    Integration("gunicorn.workers.sync", "gunicorn:install_sync", oldest=(21,)),
    Integration("gunicorn.workers.gthread", "gunicorn:install_threads", oldest=(21,)),
    Integration("gunicorn.http.wsgi", "gunicorn:install_responses", oldest=(21,)),
    Integration("starlette.routing", "routes:install_starlette", oldest=(0, 27)),
    Integration("fastapi.routing", "routes:install_fastapi", oldest=(0, 100)),
    Integration("werkzeug.routing.map", "routes:install_werkzeug", oldest=(2, 2)),
    Integration("django.core.handlers.base", "routes:install_django", oldest=(4, 2)),
    Integration("opentelemetry.sdk.trace", "opentelemetry:install"),
    Integration("bentoml._internal.marshal.dispatcher", "bentoml:install_batcher", oldest=(1, 4)),
    Integration("_bentoml_impl.server.app", "bentoml:install_server"),
    Integration("_bentoml_impl.client.proxy2", "bentoml:install_clients"),
    Integration("multiprocessing.pool", "multiprocessing:install_pools"),
    Integration("multiprocessing.queues", "multiprocessing:install_queues"),
    Integration("celery.app.amqp", "celery:install_publisher", oldest=(5, 3)),
    Integration("celery.app.trace", "celery:install_tracer", oldest=(5, 3)),
    Integration("celery.worker.request", "celery:install_receiver", oldest=(5, 3)),
    Integration("litserve", "litserve:install", oldest=(0, 2)),
    Integration("vllm", "vllm:install", oldest=(0, 17)),
    # Before the rest of PyTorch takes note of `Module.__call__`.
    Integration("torch.nn.modules.module", "pytorch:install", oldest=(2, 3)),
    Integration("torch._dynamo.convert_frame", "dynamo:install", oldest=(2, 3)),
    Integration("torch.autograd", "pytorch_training:install_backward", oldest=(2, 3)),
    Integration("torch.optim.optimizer", "pytorch_training:install_optimisers", oldest=(2, 3)),
    Integration("torch.amp.grad_scaler", "pytorch_training:install_scalers", oldest=(2, 3)),
    Integration("torch.utils.data.dataloader", "pytorch_training:install_loaders", oldest=(2, 3)),
    Integration("torch.nn.parallel.distributed", "pytorch_training:install_ddp", oldest=(2, 3)),
    Integration("torch.distributed.distributed_c10d", "pytorch_training:install_ranks", oldest=(2, 3)),
    Integration("torch", "pytorch_training:install_saving", oldest=(2, 3)),
    Integration("safetensors.torch", "pytorch_training:install_safetensors"),
    Integration("transformers.trainer", "pytorch_training:install_hugging_face", oldest=(4, 40)),
    Integration("lightning.pytorch.trainer.trainer", "pytorch_training:install_lightning", oldest=(2,)),
    Integration("pytorch_lightning.trainer.trainer", "pytorch_training:install_lightning", oldest=(2,)),
    Integration("jax.monitoring", "jax:install", oldest=(0, 6)),
    Integration("gc", "gc:install"),
    Integration("onnxruntime", "onnxruntime:install", oldest=(1, 16)),
    Integration("transformers.generation.utils", "transformers:install", oldest=(4, 57)),
    Integration("transformers.generation.streamers", "transformers:install_streamers", oldest=(4, 57)),
    Integration("transformers.generation.continuous_batching.continuous_api", "transformers_batching:install"),
    Integration("transformers.cli.serving.utils", "transformers:install_server"),
    Integration("sentence_transformers", "sentence_transformers:install", oldest=(4,)),
    Integration("distributed", "dask:install", oldest=(2025, 1)),
    Integration("dask.local", "dask:install_local", oldest=(2025, 1)),
    Integration("cupy", "cupy:install", oldest=(13,), option="cupy"),
)

_wanted: set[Integration] = set()
_attached: dict[Integration, Hooks | None] = {}  # None until the program imports the library


def attach(names: Container[str]) -> None:
    """Put on the hooks of these integrations, now or when their libraries are imported, and take off all others."""
    global _wanted
    _wanted = {each for each in INTEGRATIONS if any(name in names for name in (*each.names, each.option))}
    suspend({hooks for each, hooks in list(_attached.items()) if hooks is not None and each not in _wanted})
    for integration in INTEGRATIONS:
        if integration in _wanted and integration not in _attached:
            _attached[integration] = None
            when_imported(integration.module, functools.partial(_install, integration))


def _install(integration: Integration, module: Any) -> None:
    if integration not in _wanted:
        del _attached[integration]
        return
    library = integration.module.partition(".")[0]
    names = vars(sys.modules.get(library, module))  # that of transformers is lazy, and keeps its version aside
    version = str((names.get("_objects", names) if library == "transformers" else names).get("__version__", ""))
    hooks = _attached[integration] = Hooks(f"{library} {version}" if version else integration.module)
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if (0, 0) < numbers < integration.oldest and not version.startswith("0+"):  # as a build from source may be named
        hooks.stand_down(f"gputrace supports {'.'.join(map(str, integration.oldest))} and later")
        return
    file, _, function = integration.install.partition(":")
    with hooks.expecting_shape():
        getattr(importlib.import_module(f"{__package__}.{file}"), function)(module, hooks)
