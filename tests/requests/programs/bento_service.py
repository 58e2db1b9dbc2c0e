"""A BentoML service with a batched endpoint, and another service that it calls."""

import time

import bentoml

import gputrace
from gputrace.core import unit_context

QUIET = {"workers": 1, "metrics": {"enabled": False}, "logging": {"access": {"enabled": False}}}


@gputrace.trace(model=lambda name: name)
def model(name):
    time.sleep(0.01)


@bentoml.service(**QUIET)
class Inner:
    @bentoml.api
    def relay(self) -> int:
        model("inner")
        return 0


@bentoml.service(**QUIET)
class Service:
    inner = bentoml.depends(Inner)

    @bentoml.api(batchable=True, max_batch_size=8, max_latency_ms=60_000)
    def embed(self, texts: list[str]) -> list[str]:
        model("encoder")
        model("head")
        calls = {call.function for unit in unit_context.served_units.get() for call in unit.thread_calls}
        return [",".join(calls)] * len(texts)

    @bentoml.api
    async def relay(self) -> bool:
        await self.inner.to_async.relay()
        return unit_context.current_unit().is_elsewhere
