"""After a span has ended, the extension does what Python does, and is safe."""

import json
import sys
from pathlib import Path

import pytest

from support import sanitizers
from support.paths import PYTHONS, ROOT

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(params=["usual", pytest.param("sanitized", marks=pytest.mark.full)])
def with_extension(request):
    return sanitizers.environment() if request.param == "sanitized" else {"GPUTRACE_NATIVE": 1}


def test_both_paths_encode_the_same_bytes(run, with_extension):
    assert run(sys.executable, PROGRAMS / "encoders.py", 40, env=with_extension).stdout == "checked\n"


def test_both_paths_make_the_same_records_and_totals(run, with_extension):
    native, python = (
        run(sys.executable, PROGRAMS / "records.py", 100, env=env).stdout.splitlines()
        for env in (with_extension, {"GPUTRACE_NATIVE": 0})
    )
    assert len(native) > 2000
    for ours, reference in zip(native, python, strict=True):
        assert ours == reference


@pytest.mark.full
def test_a_million_tasks_leave_nothing_behind(run):
    """The rarest shape comes a thousand times."""
    grown = json.loads(run(sys.executable, PROGRAMS / "leaks.py", 1_000_000, env={"GPUTRACE_NATIVE": 1}).stdout)
    assert max(map(abs, grown.values())) < 500, grown


@pytest.mark.skipif(max(PYTHONS) == "3.11", reason="no later Python is here")
def test_on_a_later_python_the_counts_of_immortal_objects_do_not_drift(run):
    source = """
import sys, gputrace.testing
def counts():
    return [sys.getrefcount(each) for each in (None, True, False, (), 0)]
before = counts()
with gputrace.testing.capture() as records:
    for _ in range(100):
        gputrace.trace(int)()
print(len(records), gputrace.native.why_unused(), counts() == before)
"""
    done = run(PYTHONS[max(PYTHONS)], "-c", source, env={"PYTHONPATH": ROOT, "GPUTRACE_NATIVE": 1})
    assert done.stdout == "100 None True\n"
