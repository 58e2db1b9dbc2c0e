"""ONNX Runtime, sentence-transformers, JAX and the web frameworks' exceptions, each on the real library."""

import importlib.util
import json
import sys

import pytest

from support.hooked_cases import check_cases

pytestmark = pytest.mark.full


def needs(*libraries):
    missing = [name for name in libraries if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"{missing} is not installed")


@pytest.fixture(autouse=True)
def no_usage_reports(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "modules",
    [
        pytest.param("onnx_cases", marks=needs("onnx", "onnxruntime")),
        pytest.param("encoder_cases", marks=needs("sentence_transformers")),
        pytest.param("generate_cases continuous_batching_cases", marks=needs("torch", "transformers")),
    ],
)
def test_inference_calls(tmp_path, modules):
    check_cases(tmp_path, *modules.split())


@needs("torch", "transformers")
def test_a_target_on_generate_is_the_generation_and_an_unknown_shape_leaves_the_model_working(traced):
    done = traced(
        """
        import torch, transformers

        sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, intermediate_size=8, eos_token_id=None)
        model, draft = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
        prompt = torch.ones(1, 3, dtype=torch.long)
        model.name_or_path = "org/tiny"

        class Adapter:
            def generate(self, ids):
                return model.generate(ids, max_new_tokens=2)

        model.generate(prompt, max_new_tokens=4, assistant_model=draft)
        Adapter().generate(prompt)
        model.name_or_path = type("Unreadable", (), {"__bool__": None})()
        for _ in range(2):
            assert model.generate(prompt, max_new_tokens=2).shape == (1, 5)
        """,
        *("--trace", "transformers:GenerationMixin.generate", "--trace", "__main__:Adapter.generate"),
    )
    tasks = [(task.model, task.size, task.output_tokens) for task in sorted(done.tasks, key=lambda task: task.start_ns)]
    assert tasks == [("tiny", 3, 4), ("Adapter", 3, 2), *[("LlamaForCausalLM", 1, None)] * 2]
    assert done.said.count("is not traced: gputrace does not know this version") == 1


@needs("torch", "transformers", "fastapi", "uvicorn")
@pytest.mark.alone
def test_a_generation_on_a_requests_thread_waits_from_the_start_of_that_thread(traced, cli, shared):
    done = traced([sys.executable, shared / "workloads" / "llm" / "streamer.py"])
    report = json.loads(cli("report", "out", "--json").stdout)
    [unit], [group] = report["units"], report["groups"]
    assert (unit["count"], group["count"], group["output_tokens"]) == (30, 31, 2 + 29 * 5 + 100)
    assert sum(task.parent_span_id is not None for task in done.tasks) == 30
    assert group["first_token_ns"]["max"] / 1e6 == pytest.approx(json.loads(done.stdout)["ttft_max_ms"], rel=0.2)
    assert ("lock", "LlamaForCausalLM/generate") in [(cause["kind"], cause["name"]) for cause in unit["causes"][:3]]


@needs("onnxruntime", "huggingface_hub")
@pytest.mark.alone
def test_the_tail_of_an_onnx_worker_is_the_wait_behind_its_large_call(traced, shared):
    done = traced([sys.executable, shared / "workloads" / "serving" / "onnx_worker.py"], status=None)
    if done.returncode and "hf_hub_download" in done.stderr:
        pytest.skip("the model cannot be downloaded")
    assert len(done.tasks) == json.loads(done.stdout)["requests"]
    assert "all-MiniLM-L6-v2/run is held up by" in done.said


@needs("jax")
def test_a_target_stays_open_until_its_jax_arrays_are_ready(traced, script):
    script(
        """
        import collections, jax

        Output = collections.namedtuple("Output", "logits")
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: jax.numpy.tanh(y @ x), x))

        def nested(x): return {"out": [Output(slow(x))], 1: "keys that do not sort"}
        def same(x): return x
        """,
        "model.py",
    )
    done = traced(
        """
        import time, weakref, jax, jax.numpy as jnp, gputrace, model

        x = model.slow(jnp.ones((512, 512))).block_until_ready()
        array = weakref.ref(model.nested(x)["out"][0].logits)
        began = busy = time.monotonic_ns()
        while (now := time.monotonic_ns()) and (held := array()) is not None and not held.is_ready():
            busy = now
            time.sleep(0.001)
        print(busy - began)
        del held
        assert gputrace.flush() and array() is None

        with jax.checking_leaks():
            jax.jit(lambda x: model.same(x))(x)
        jax.jit(lambda x: x + 1, donate_argnums=0)(model.same(x @ x))
        x.delete()
        cycle = []
        cycle.append(cycle)
        for result in (x, jax.random.key(0), cycle, object()):
            assert model.same(result) is result
        """,
        *("--trace", "model:nested", "--trace", "model:same"),
    )
    assert done.tasks[0].action == "nested" and done.tasks[0].async_ns >= int(done.stdout) > 0
    assert [task.result for task in done.tasks] == ["ok"] * 7 and "internal error" not in done.said


@needs("fastapi", "werkzeug")
def test_a_targets_answer_below_500_is_no_failure(traced):
    done = traced(
        """
        import asyncio, contextlib, urllib.error, fastapi, werkzeug.exceptions as werkzeug

        def throw(error): raise error
        async def throw_later(error): raise error

        answers = [fastapi.HTTPException(404), werkzeug.BadRequest(), StopAsyncIteration()]
        failures = [fastapi.HTTPException(500), werkzeug.HTTPException(), urllib.error.HTTPError("", 404, "", {}, None)]
        for error in answers + failures:
            with contextlib.suppress(type(error)):
                throw(error)
            with contextlib.suppress(type(error)):
                asyncio.run(throw_later(error))
        """,
        *("--trace", "__main__:throw", "--trace", "__main__:throw_later"),
    )
    assert [task.result for task in done.tasks] == ["ok"] * 6 + ["failed"] * 6
