"""Collections and compilations under `gputrace run` are noted as pauses, and are otherwise as they were."""

import importlib.util
import sys

import pytest


@pytest.fixture
def traced(cli, script):
    def traced(source, needs="gc", **options):
        if importlib.util.find_spec(needs) is None:
            pytest.skip(f"{needs} is not installed")
        done = cli("run", "--", sys.executable, script(source), **options)
        assert "internal error" not in done.stderr and "Exception ignored" not in done.stderr, done.stderr
        return done.stdout

    return traced


@pytest.mark.parametrize("native", [1, pytest.param(0, marks=pytest.mark.full)])
def test_a_long_collection_is_a_pause_and_loses_no_signal(traced, native):
    source = """\
        import _thread, functools, gc, time, gputrace
        from gputrace.core.pauses import recent

        class Slow:
            __del__ = staticmethod(functools.partial(time.sleep, 0.002))

        class Interrupting:
            __del__ = staticmethod(functools.partial(_thread.interrupt_main))

        def collect(kind):
            garbage = kind()
            garbage.me = garbage
            del garbage
            gc.collect()

        gc.disable()
        before = time.monotonic_ns()
        collect(Slow)
        pause = recent[-1]
        assert before < pause.start_ns <= pause.end_ns - 2_000_000 and pause.worker is None
        print(*pause.cause[:3])
        for _ in range(100):
            gc.collect(0)
        assert all(each.end_ns - each.start_ns >= 1_000_000 for each in recent)
        try:
            collect(Interrupting)
        except KeyboardInterrupt:
            print("interrupted")
        gputrace.shutdown()
        assert gc.callbacks == []
    """
    where = "program.py:14 in collect" if native else None
    assert traced(source, env={"GPUTRACE_NATIVE": native}) == f"gc generation 2 {where}\ninterrupted\n"


@pytest.mark.full
def test_torch_compilations_are_pauses_with_their_reasons(traced):
    source = """\
        import gc, threading, time, torch, gputrace
        from concurrent.futures import ThreadPoolExecutor
        from gputrace.core.pauses import recent

        class Compiled(torch.nn.Module):
            def forward(self, x, prompt="secret", scale=1.5):
                return x.sin().sum() * len(prompt) * scale

        def backend(graph, inputs):
            graphs.append(threading.get_ident())
            time.sleep(0.1)
            return lambda *inputs: (gc.collect(0), graph(*inputs))[1]

        graphs = []
        model = torch.compile(Compiled(), backend=backend, dynamic=False, fullgraph=True)
        model(torch.ones(1, 256)), model(torch.ones(1, 256)), model(torch.ones(1, 300))
        model(torch.ones(1, 300), "private")
        torch._dynamo.reset()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(model, [torch.ones(1), torch.ones(1)[None]]))
        pauses = [pause for pause in tuple(recent) if pause.cause.kind == "compile"]
        assert [pause.worker.ident for pause in pauses] == graphs and len(graphs) == 5
        assert all(pause.end_ns - pause.start_ns >= 100_000_000 for pause in pauses)
        for pause in pauses[:4]:
            print(pause.cause.name, "at", pause.cause.where)
        gputrace.shutdown()
        assert torch._dynamo.convert_frame._compile.__code__.co_name == "_compile"
    """
    assert traced(source, "torch").splitlines() == [
        "Compiled.forward: first compilation at program.py:16 in <module>",
        "Compiled.forward: recompiled, as tensor 'x' size mismatch at index 1. expected 256, actual 300"
        " at program.py:16 in <module>",
        "Compiled.forward: recompiled, as prompt changed at program.py:17 in <module>",
        "Compiled.forward: first compilation at program.py:6 in forward",
    ]


@pytest.mark.full
def test_jax_compilations_are_pauses(traced):
    source = """\
        import jax, numpy, gputrace
        from gputrace.core.pauses import recent

        @jax.jit
        def score(x):
            return jax.numpy.tanh(x).sum()

        def names(width):
            recent.clear()
            score(numpy.ones(width))
            return sorted({pause.cause[1:3] for pause in tuple(recent) if pause.cause.name.startswith("score")})

        print(names(3), names(3), names(4), sep="\\n")
        gputrace.shutdown()
        assert not jax._src.monitoring.get_event_duration_listeners()
    """
    assert traced(source, "jax", env={"JAX_PLATFORMS": "cpu"}).splitlines() == [
        "[('score: first compilation', 'program.py:10 in names')]",
        "[]",
        "[('score: compiled again', 'program.py:10 in names')]",
    ]
