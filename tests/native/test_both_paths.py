"""Until a span has ended, the extension does what Python does, and is safe."""

import json
import sys
from pathlib import Path

import pytest

from support import sanitizers, simulated_cuda

PROGRAMS = Path(__file__).with_name("programs")

pytestmark = pytest.mark.skipif(bool(simulated_cuda.why_unavailable()), reason=simulated_cuda.why_unavailable() or "")


@pytest.fixture(params=["usual", pytest.param("sanitized", marks=pytest.mark.full)])
def with_extension(request):
    return sanitizers.environment() if request.param == "sanitized" else {"GPUTRACE_NATIVE": 1}


@pytest.mark.parametrize(("program", "steps", "least_lines"), [("tasks.py", 200, 600), ("timelines.py", 3000, 500)])
def test_both_paths_give_the_same(run, with_extension, program, steps, least_lines):
    native, python = (
        run(sys.executable, PROGRAMS / program, steps, env=env).stdout.splitlines()
        for env in (with_extension, {"GPUTRACE_NATIVE": 0})
    )
    assert len(native) > least_lines
    for ours, reference in zip(native, python, strict=True):
        assert ours == reference


@pytest.mark.full
@pytest.mark.parametrize("how", ["finalisers", "signals", "threads", "interrupts", "forks"])
def test_code_that_cuts_into_a_call_harms_nothing(run, how):
    env = sanitizers.FOR_FORKS if how == "forks" else sanitizers.environment()
    done = run(sys.executable, PROGRAMS / "disturbed.py", how, 60, env=env)
    assert (done.stdout, done.stderr) == ("pending 0 untimed 0\n", "")


def test_a_second_copy_of_gputrace_leaves_the_extension_to_the_first(python):
    source = """
        import sys, gputrace as first, gputrace.testing

        with first.testing.capture() as firsts:
            for name in [name for name in sys.modules if name.startswith("gputrace")]:
                del sys.modules[name]
            import gputrace as second, gputrace.testing

            with second.testing.capture() as seconds:
                first.trace(model="first")(int)(), second.trace(model="second")(int)()
        print(firsts[0].model, seconds[0].model, first.native.why_unused(), second.native.why_unused())
    """
    said = python(source, env={"GPUTRACE_NATIVE": 1}).stdout
    assert said == "first second None another copy of gputrace in this process has it\n"


@pytest.mark.full
def test_a_million_tasks_leak_nothing(run):
    grown = json.loads(run(sys.executable, PROGRAMS / "task_leaks.py", 1_000_000, env={"GPUTRACE_NATIVE": 1}).stdout)
    assert all(abs(count) < 300 for count in grown.values()), grown
