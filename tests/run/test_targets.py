"""`--trace TARGET`."""

import sys

import pytest

SERVER = """
    import asyncio, dataclasses, functools, pickle, sys

    @dataclasses.dataclass
    class Base:
        def predict(self, rows): return len(rows)
        @staticmethod
        def static(x): return x
        @classmethod
        def load(cls): return cls()
        async def stream(self): yield 1

    class Small(Base): pass

    @functools.lru_cache
    def cached(x): return x

    async def drain(): return [item async for item in Small().stream()]

    if __name__ == "__main__":
        assert sys.gettrace() is None  # each target has been found, so nothing is following any more
        print(Small().predict([1, 2]), Base().static(3), Small.load(), cached(4), cached.cache_info().misses)
        print(asyncio.run(drain()), pickle.loads(pickle.dumps(cached)) is cached)
"""
NAMES = ("Base.predict", "Base.static", "Base.load", "Base.stream", "cached")


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("__main__", ["server.py"]),
        pytest.param("server", ["-m", "server"], marks=pytest.mark.full),
        pytest.param("server.py", ["server.py"], marks=pytest.mark.full),
        pytest.param("__main__", ["-m", "server"], marks=pytest.mark.full),
    ],
)
def test_functions_and_methods_of_the_main_module(traced, script, module, command):
    script(SERVER, "server.py")
    done = traced([sys.executable, *command], *(f"--trace={module}:{name}" for name in NAMES))
    assert done.stdout == "2 3 Small() 4 1\n[1] True\n" and "never found" not in done.said
    assert [(task.model, task.action, task.size) for task in done.tasks] == [
        ("Small", "predict", 2),
        ("Base", "static", None),
        ("Small", "load", None),
        (None, "cached", None),
        ("Small", "stream", None),
    ]


@pytest.mark.full
def test_jobs_that_were_taken_together_and_run_themselves_are_a_task_each(traced):
    source = """
        import queue
        class Job:
            def run(self): pass
        inbox = queue.Queue()
        for _ in range(3): inbox.put(Job())
        for job in [inbox.get() for _ in range(3)]: job.run()
    """
    done = traced(source, "--trace", "__main__:Job.run")
    assert [(task.batch_size, bool(task.queue_ns)) for task in done.tasks] == [(None, True)] * 3


def test_targets_in_packages_are_found_and_the_rest_are_reported(traced, script):
    script("from .inner import infer, Model", "package/__init__.py")
    script("def infer(): pass\nclass Model: pass", "package/inner.py")
    missing = {
        "package:Model.nope": "Model has no nope",
        "package:Model": "Model is a class; name one of its methods",
        "absent:f": "absent was never imported",
        "__main__:typo": "__main__ has no typo at its top level",
        "builtins:str.upper": "upper cannot be replaced",
    }
    source = """
        import pickle, sys
        assert sys.gettrace() is None
        from package import infer
        pickle.loads(pickle.dumps(infer))()
        print(type(sys.modules["package"].__loader__).__name__)
    """
    done = traced(source, *(f"--trace={target}" for target in ["package:infer", *missing]))
    assert done.stdout == "SourceFileLoader\n" and [task.function for task in done.tasks] == ["package.inner.infer"]
    assert done.said.count("never found") == len(missing)
    for target, why in missing.items():
        assert f"--trace {target} was never found: {why}" in done.said


@pytest.mark.full
def test_a_target_can_be_sent_by_value(traced):
    pytest.importorskip("cloudpickle")
    source = """
        import cloudpickle
        def infer(x): return x
        print(cloudpickle.loads(cloudpickle.dumps(infer))(1))
    """
    done = traced(source, "--trace", "__main__:infer")
    assert done.stdout == "1\n" and len(done.tasks) == 1


@pytest.mark.full
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_target_is_found_again_in_each_worker(traced, method):
    source = f"""
        import multiprocessing
        def infer(x): return x
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(pool.map(infer, range(4)))
    """
    done = traced(source, "--trace", "__main__:infer")
    assert done.stdout == "[0, 1, 2, 3]\n" and len(done.tasks) == 4


LAUNCHED = "def main(): pass\nif __name__ == '__main__': main()"
EXEC = "import sys; exec(compile(open(sys.argv[1]).read(), sys.argv[1], 'exec'), {'__name__': '__main__'})"


@pytest.mark.parametrize(
    ("module", "launcher"),
    [
        ("__main__", ["-m", "cProfile", "-o", "profile", "job.py"]),  # which has a `main` of its own
        pytest.param("job", ["-m", "cProfile", "-o", "profile", "job.py"], marks=pytest.mark.full),
        pytest.param("__main__", ["-m", "cProfile", "-o", "profile", "-m", "job"], marks=pytest.mark.full),
        pytest.param("__main__", ["-m", "profile", "-o", "profile", "job.py"], marks=pytest.mark.full),
        pytest.param("__main__", ["-m", "runpy", "job"], marks=pytest.mark.full),
        pytest.param(
            "__main__", ["-c", "import runpy; runpy.run_path('job.py', None, '__main__')"], marks=pytest.mark.full
        ),
        pytest.param("__main__", ["-c", EXEC, "job.py"], marks=pytest.mark.full),
    ],
)
def test_a_target_is_found_in_the_script_that_a_launcher_runs(traced, script, module, launcher):
    script(LAUNCHED, "job.py")
    done = traced([sys.executable, *launcher], f"--trace={module}:main")
    assert [(task.model, task.function) for task in done.tasks] == [(None, "__main__.main")]
    assert "never found" not in done.said


@pytest.mark.full
@pytest.mark.parametrize("launcher", [["pdb", "-c", "continue", "-c", "quit"], ["trace", "--count", "-C", "counts"]])
def test_a_launcher_that_follows_the_script_itself_is_given_as_the_reason(traced, script, launcher):
    script(LAUNCHED, "job.py")
    done = traced([sys.executable, "-m", *launcher, "job.py"], "--trace=__main__:main")
    assert f"never found: {launcher[0]} ran as __main__, and no script could be followed" in done.said


@pytest.mark.full
def test_targets_can_be_given_to_torchscript(traced):
    pytest.importorskip("torch")
    source = """
        import torch
        def gate(x): return torch.relu(x)
        class Net(torch.nn.Module):
            def forward(self, x): return gate(x) + torch.ones(1)
        print(torch.jit.script(gate)(torch.ones(1)).item(), torch.jit.script(Net())(torch.ones(1)).item())
    """
    done = traced(source, "--trace=__main__:gate", "--trace=__main__:Net.forward")
    assert done.stdout == "1.0 2.0\n" and [task.model for task in done.tasks] == ["Net"]
