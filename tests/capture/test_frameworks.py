"""The decorator beside the compilers and servers that read a function."""

import pytest

pytestmark = pytest.mark.full


def test_torchscript_compiles_traced_functions_methods_and_modules(python):
    pytest.importorskip("torch")
    python("""
        import contextlib, torch, gputrace

        @gputrace.trace
        def gate(x: torch.Tensor, by: float = 2.0) -> torch.Tensor:
            return function(x) * by

        def function(x):  # defined later, and named as a variable of the wrapper is
            return x + 1

        def build():
            from torch import relu as begin

            class Net(torch.nn.Module):
                @gputrace.trace
                def forward(self, x):
                    return self.step(begin(x)) + self.eager(x)

                @gputrace.trace
                @torch.jit.export
                def step(self, x: "torch.Tensor"):
                    return gate(x)

                @torch.jit.ignore
                @gputrace.trace
                def eager(self, x: torch.Tensor) -> torch.Tensor:
                    return x

            return torch.nn.Sequential(Net())

        x = torch.ones(1)
        for tracing in (contextlib.nullcontext([]), gputrace.testing.capture()):
            with tracing as records:
                assert torch.jit.script(gate)(x).item() == 4 and torch.jit.script(build())(x).item() == 5
        assert [task.action for task in records] == ["eager"]
        assert gputrace.trace(torch.jit.script(function)).graph
    """)


def test_traced_callables_of_every_kind_compile_without_a_break(python):
    pytest.importorskip("torch")
    python("""
        import asyncio, functools, torch, gputrace

        @gputrace.trace
        def scale(x, by=2, *, plus=0): return x * by + plus
        @gputrace.trace
        def pieces(x): yield x
        @gputrace.trace
        def broken(x):
            torch._dynamo.graph_break()
            return x + 1
        @gputrace.trace
        @torch.no_grad()
        async def later(): raise ValueError

        x, callables = torch.ones(1), [scale, *map(gputrace.trace, [torch.nn.ReLU(), functools.partial(scale, by=3)])]
        with gputrace.testing.capture() as records:
            for each in [*callables, lambda x: next(pieces(x))]:
                expected = each(x)
                before = len(records)
                assert torch.compile(lambda x: each(x), backend="eager", fullgraph=True)(x) == expected
                assert torch.compile(each, backend="eager", fullgraph=True)(x) == expected
                assert len(records) == before
            assert torch.compile(broken, backend="eager")(x) == 2
            above = gputrace.trace(action="above")(torch.compile(lambda x: -x, backend="eager"))
            assert above(x) == -1 and above.get_compiler_config and records[-1].action == "above"
            try:
                asyncio.run(later())
            except ValueError:
                assert records[-1].result == "failed"
    """)


def test_a_jitted_function_keeps_its_methods_and_can_be_transformed(python):
    pytest.importorskip("jax")
    python("""
        import cloudpickle, jax, gputrace

        @gputrace.trace
        @jax.jit
        def square(x): return x * x

        with gputrace.testing.capture() as records:
            assert square(2.0) == square.lower(2.0).compile()(2.0) == cloudpickle.loads(cloudpickle.dumps(square))(2.0)
        assert len(records) == 2 and jax.jit(jax.grad(square))(3.0) == 6
        square.clear_cache()
    """)


def test_fastapi_reads_the_parameters_of_traced_routes_and_dependencies(python):
    pytest.importorskip("fastapi")
    python("""
        from __future__ import annotations
        import fastapi, fastapi.testclient, pydantic, gputrace

        app = fastapi.FastAPI()
        class Query(pydantic.BaseModel):
            text: str

        @gputrace.trace
        def times(n: int = 2): yield n

        @app.post("/")
        @gputrace.trace
        async def route(query: Query, n: int = fastapi.Depends(times)): return query.text * n

        with gputrace.testing.capture() as records:
            assert fastapi.testclient.TestClient(app).post("/?n=3", json={"text": "a"}).json() == "aaa"
        assert sorted(task.action for task in records) == ["route", "times"]
    """)
