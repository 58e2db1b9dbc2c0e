"""Play the scenes that are named, in one process, as importing vLLM is slow. Each leaves NAME.json and a recording."""

import asyncio
import contextlib
import functools
import gc
import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import stand_in  # first, as it sets vLLM's variables
from vllm import LLM, AsyncEngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from support import simulated_cuda

HEADER = f"00-{'ab' * 16}-{'cd' * 8}-01"


def settings(overlap=False, **more):
    return {
        "model": stand_in.write_model("model"),
        "served_model_name": "tiny",
        "worker_cls": "stand_in.Worker",
        "distributed_executor_backend": "vllm.v1.executor.uniproc_executor.UniProcExecutor",  # "uni" would become "mp"
        "additional_config": {"overlap": overlap},
        "enforce_eager": True,
        "block_size": 16,
        "max_model_len": 2048,
        "max_num_batched_tokens": 4096,
        "num_gpu_blocks_override": 1024,
    } | more


def prompt_of(size, seed):
    return {"prompt_token_ids": random.Random(seed).choices(range(10, stand_in.WORDS), k=size)}


class Client:
    """An engine, and what its caller saw of each request."""

    def __init__(self, start_method="fork", **options):
        config = AsyncEngineArgs(**settings(**options)).create_engine_config()
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method  # the CPU platform has just chosen spawn
        self.engine, self.requests = AsyncLLM.from_vllm_config(config), {}

    async def ask(self, name, prompt=8, tokens=4, headers=None, **options):
        prompt = prompt_of(prompt, name) if type(prompt) is int else prompt
        seen = self.requests[name] = {"sent_at": time.monotonic(), "tokens": 0, "seen_at": [], "preemptions": 0}
        wanted = SamplingParams(max_tokens=tokens, output_kind=RequestOutputKind.DELTA, **options)
        async for output in self.engine.generate(prompt, wanted, name, trace_headers=headers):
            seen["seen_at"] += [time.monotonic() for each in output.outputs for _ in each.token_ids]
            seen["tokens"] = len(seen["seen_at"])
            seen["prompt"], seen["finish"] = len(output.prompt_token_ids), output.outputs[0].finish_reason
            if output.metrics:
                seen["preemptions"] = output.metrics.num_preemptions
                seen["arrived_at"] = output.metrics.arrival_time - time.time() + time.monotonic()

    async def start(self, name, *args, **options):
        """Ask, and return the asyncio task once its third token is here."""
        asking = asyncio.create_task(self.ask(name, *args, **options))
        while self.requests.get(name, {}).get("tokens", 0) < 3 and not asking.done():
            await asyncio.sleep(0.002)
        return asking

    async def close(self, timeout=60, **more):
        [steps] = await self.engine.collective_rpc("steps_so_far")
        self.engine.shutdown(timeout=timeout)
        return {"requests": self.requests, "steps": steps} | more


async def long_prompt(**options):
    client = Client(**options)
    short = await asyncio.gather(*[client.start(f"short{number}", 16, 60) for number in range(4)])
    stand_in.LONG_STEP_BEGUN.unlink(missing_ok=True)
    long = asyncio.create_task(client.ask("long", 2000))
    while not stand_in.LONG_STEP_BEGUN.exists() and not long.done():
        await asyncio.sleep(0.002)
    await asyncio.sleep(0.1)  # an engine that runs a step ahead has by then scheduled that one too
    await asyncio.gather(client.ask("late"), long, *short)
    return await client.close()


async def healthy():
    client = Client(overlap=True)

    async def ask_in_turn(user):
        await asyncio.sleep(user * 0.03)
        for turn in range(4):
            await client.ask(f"user{user}.{turn}", 12, 15 + user)

    await asyncio.gather(*map(ask_in_turn, range(8)))
    return await client.close()


async def preempted(overlap):
    client = Client(overlap=overlap, max_model_len=128, num_gpu_blocks_override=10, enable_prefix_caching=False)
    await asyncio.gather(*[client.ask(name, 40, 60) for name in ("first", "second")])
    return await client.close()


async def endings(overlap):
    client = Client(overlap=overlap)
    asking = await client.start("aborted", tokens=1000)
    await client.engine.abort("aborted")
    await asking
    await client.ask("stop string", tokens=1000, stop=["w103"])
    await client.ask("stop token", tokens=1000, stop_token_ids=[103])
    await client.ask("twins", n=2)
    await client.ask("cached", prompt_of(40, "same"))
    await client.ask("cached again", prompt_of(40, "same"))
    await client.ask("chatcmpl-1", "w20 w21 w22")
    unfinished = await client.start("unfinished", tokens=1000)
    truth = await client.close(timeout=0)  # as `vllm serve` does
    unfinished.cancel()
    await asyncio.gather(unfinished, return_exceptions=True)
    return truth


async def crash():
    client = Client(overlap=True)
    bystander = await client.start("bystander", tokens=1000)
    errors = await asyncio.gather(
        bystander, client.ask("fatal", {"prompt_token_ids": [stand_in.FATAL]}), return_exceptions=True
    )
    assert [type(error) for error in errors] == [EngineDeadError] * 2
    client.engine.shutdown(timeout=60)


async def parents(**options):
    from opentelemetry.sdk.trace import TracerProvider

    import gputrace

    client = Client(**options)
    await client.ask("header", headers={"traceparent": HEADER, "tracestate": "a=b"})
    await client.ask("bad header", headers={"traceparent": "nonsense"})
    await client.ask("text", "w20 w21 w22")
    with gputrace.trace(model="app", action="answer") as task:
        await client.ask("in task")
        await client.ask("header in task", headers={"traceparent": HEADER})
    with TracerProvider().get_tracer("app").start_as_current_span("call") as span:
        await client.ask("in span")
    ids = span.get_span_context()
    return await client.close(task=task.traceparent, span=f"00-{ids.trace_id:032x}-{ids.span_id:016x}-01")


async def with_spawned_worker():
    os.register_at_fork(after_in_child=lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn"))
    return await parents(distributed_executor_backend="mp")


async def header_only(**options):
    client = Client(**options)
    await client.ask("header", headers={"traceparent": HEADER})
    return await client.close()


@contextlib.contextmanager
def in_this_process(**options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = LLM(**settings(**options))
    yield llm
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]


def generate(llm, *sizes, tokens=6, **options):
    prompts = [prompt_of(size, size) for size in sizes]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=tokens, **options), use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def hooked():
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    functions = [Scheduler.schedule, EngineCore.shutdown, InputProcessor.assign_request_id, AsyncLLM.add_request]
    return ["gputrace" in each.__code__.co_filename for each in [*functions, WorkerWrapperBase.execute_model]]


async def untraced():
    """It must come first, before gputrace is imported."""
    before = set(os.listdir("/proc/self/task"))
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    threads = set(os.listdir("/proc/self/task")) - before
    truth = await header_only()
    loaded = [name for name in sys.modules if "gputrace" in name and "editable" not in name]
    return truth | {"hooked": hooked(), "loaded": loaded, "new threads": len(threads)}


async def by_variable():
    """The engine core is a new interpreter, in which only the plug-in imports gputrace."""
    import gputrace

    os.environ["GPUTRACE_EXPORT"] = "file:by_variable"
    gputrace.configure()
    del os.environ["GPUTRACE_INHERITED"], multiprocessing.current_process()._config["gputrace"]
    try:
        return await header_only(start_method="spawn")
    finally:
        del os.environ["GPUTRACE_EXPORT"]


async def undone():
    import gputrace

    with in_this_process() as llm:
        results = [generate(llm, 10), hooked()]
        gputrace.shutdown()
        results += [generate(llm, 11), hooked()]
        gputrace.configure(export="file:undone", instrument="vllm")
        results += [generate(llm, 12), hooked()]
        gputrace.configure(instrument="futures")
        return [*results, generate(llm, 13), hooked()]


@functools.cache
def simulator():
    return simulated_cuda.load()


async def on_device(overlap):
    import torch

    import gputrace

    gputrace.configure(instrument="auto")
    stand_in.device = simulator().stream()
    with in_this_process(overlap=overlap) as llm:
        plain = torch.cuda.is_initialized, torch.cuda.current_stream
        torch.cuda.is_initialized, torch.cuda.current_stream = lambda: True, lambda: stand_in.device
        generate(llm, 600, 200, tokens=100, stop_token_ids=[104])
        gputrace.flush()
        pending = gputrace.stats()["pending"]
        torch.cuda.is_initialized, torch.cuda.current_stream = plain
        torch.nn.Tanh()(torch.zeros(1))
        [steps] = llm.collective_rpc("steps_so_far")
    return {"steps": steps, "pending": pending, "syncs": simulator().counter("syncs")}


async def unknown_shape():
    from vllm.v1.request import Request

    def known_only_to_vllm(request):
        if not sys._getframe(1).f_globals["__name__"].startswith("vllm."):
            raise AttributeError("get_finished_reason")
        return plain(request)

    with in_this_process() as llm:
        generate(llm, 10)
        plain, Request.get_finished_reason = Request.get_finished_reason, known_only_to_vllm
        return [generate(llm, 11), generate(llm, 12), hooked()]


SCENES = {
    "untraced": untraced,
    "stall": long_prompt,
    "stall-overlap": lambda: long_prompt(overlap=True),
    "stall-blocking": lambda: long_prompt(overlap="blocking"),
    "chunks": lambda: long_prompt(max_num_batched_tokens=800),
    "chunks-overlap": lambda: long_prompt(overlap=True, max_num_batched_tokens=800),
    "preempted": lambda: preempted(False),
    "preempted-overlap": lambda: preempted(True),
    "endings": lambda: endings(False),
    "endings-overlap": lambda: endings(True),
    "healthy": healthy,
    "crash": crash,
    "parents": parents,
    "by_variable": by_variable,
    "undone": undone,
    "device": lambda: on_device(False),
    "device-overlap": lambda: on_device(True),
    "unknown_shape": unknown_shape,
    "lent": with_spawned_worker,
}

if __name__ == "__main__":
    gc.freeze()  # a full collection of what vLLM imports takes longer than a scene's stall
    for name in sys.argv[1:] or [name for name in SCENES if name != "lent"]:
        if name not in ("untraced", "by_variable", "lent"):
            import gputrace

            gputrace.configure(export=f"file:{name}", exit_timeout=30)  # a busy machine may take longer than usual
        Path(f"{name}.json").write_text(json.dumps(asyncio.run(SCENES[name]())))
        if name != "untraced":
            sys.modules["gputrace"].shutdown()
