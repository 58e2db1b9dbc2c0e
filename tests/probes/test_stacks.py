"""Stack samples are safe, and are read rightly, on each Python that is here."""

import sys
from pathlib import Path

import pytest

from support import sanitizers
from support.paths import PYTHONS, ROOT

PROGRAMS = Path(__file__).with_name("programs")
SAMPLERS = [("3.11", 1), ("3.12", 1), ("3.12", 0), ("3.13", 1), ("3.13", 0)]


@pytest.fixture
def run_on(run):
    def run_on(version, native, *arguments):
        if version not in PYTHONS:
            pytest.skip(f"Python {version} is not here")
        env = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "GPUTRACE_NATIVE": native}
        return run(PYTHONS[version], *arguments, env=env)

    return run_on


def test_waits_are_recognised_through_the_hooks(cli):
    program = (sys.executable, PROGRAMS / "meanings.py")
    assert cli("run", "--", *program, env={"GPUTRACE_NATIVE": 1}).stdout == "checked\n"


@pytest.mark.full
@pytest.mark.parametrize(("version", "native"), SAMPLERS)
def test_waits_are_recognised_on_each_python(run_on, version, native):
    assert run_on(version, native, "-W", "error", PROGRAMS / "meanings.py").stdout == "checked\n"


@pytest.mark.full
@pytest.mark.parametrize("hook", ["plain", "audited"])
@pytest.mark.parametrize(("version", "native"), SAMPLERS)
def test_sampling_neither_crashes_nor_changes_the_program(run_on, version, native, hook):
    assert run_on(version, native, PROGRAMS / "stress.py", 2 if version == "3.11" else 0.5, hook).stderr == ""


@pytest.mark.full
@pytest.mark.parametrize("hook", ["plain", "audited"])
def test_the_sanitizers_find_nothing(run, hook):
    run(sys.executable, PROGRAMS / "stress.py", 1, hook, env=sanitizers.environment())


def test_a_command_is_the_programs_own_code_and_what_it_generates_is_not(run):
    source = """
import dataclasses
from gputrace.probes import frames, stacks
@dataclasses.dataclass
class Made:
    stack: object = dataclasses.field(default_factory=stacks.of_caller)
def make():
    return Made().stack
print(frames.place(make()))
"""
    assert run(sys.executable, "-c", source).stdout == "('make', '<string>:8 in make')\n"


@pytest.mark.full
def test_a_child_that_is_forked_in_mid_sample_still_collects(python):
    source = """
        import gc, os, sys, threading
        from gputrace.probes import stacks

        sampling, forked, thresholds = threading.Event(), threading.Event(), gc.get_threshold()
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and (sampling.set(), forked.wait()))
        threading.Thread(target=stacks.of_threads, args=([],)).start()
        sampling.wait()
        if os.fork() == 0:
            os._exit(gc.get_threshold() != thresholds)
        forked.set()
        assert os.wait()[1] == 0
    """
    python(source, env={"GPUTRACE_NATIVE": 1})


@pytest.mark.full
def test_doctor_says_when_there_is_no_watchdog(cli):
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert "Watchdog: none" not in cli("doctor", env=no_gpu | {"GPUTRACE_NATIVE": 1}).stdout
    said = "Watchdog: none, as Python 3.11 needs" in cli("doctor", env=no_gpu | {"GPUTRACE_NATIVE": 0}).stdout
    assert said == (sys.version_info < (3, 12))
