"""CPython's own tests of what the hooks replace pass under `gputrace run`, if they pass without it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.hooked_cases import GPUTRACE

pytestmark = pytest.mark.full

# Some builds leave out a part of the `test` package, so another Python may stand in for this one.
PYTHONS = [sys.executable, *sorted(Path.home().glob(".pyenv/versions/3.1[1-9].*/bin/python"))]
# Their process pools are tested by `fork` alone, since these tests sleep for minutes in all.
FUTURES = ("*.ThreadPool*", "*.ProcessPoolFork[A-Z]*", "*.FutureTests.*")
SUITES = {
    "test_queue": (),
    "test_asyncio.test_queues": (),
    "test_signal": (),
    "test_concurrent_futures": FUTURES,
}
# The two that are left out can deadlock untraced before Python 3.13.1: a pool holds its shutdown lock while it joins
# a thread, which needs that lock to report a call that cannot be pickled.
UNITTEST = """
    import unittest

    class Loader(unittest.TestLoader):
        def getTestCaseNames(self, case):
            left_out = ("test_shutdown_deadlock_pickle", "test_processes_terminate")
            return [name for name in super().getTestCaseNames(case) if name not in left_out]

    unittest.main(module=None, testLoader=Loader())
"""


def python_with(module):
    for python in PYTHONS:
        if subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"no Python here has CPython's {module}")


def failures(done):
    assert re.search(r"^Ran [1-9]\d* tests? in", done.stderr, re.MULTILINE), done.stderr
    return set(re.findall(r"^(?:FAIL|ERROR): \w+ \(([\w.]+)\)", done.stderr, re.MULTILINE))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("suite", SUITES)
def test_cpythons_tests_fail_only_where_they_fail_untraced(run, script, suite):
    unittest = [python_with(f"test.{suite}"), script(UNITTEST)]
    chosen = [f"test.{suite}", *(f"-k{pattern}" for pattern in SUITES[suite])]
    traced = run(GPUTRACE, "run", "--", *unittest, *chosen, status=None, timeout=400)
    assert "internal error" not in traced.stderr and "was not traced" not in traced.stderr
    # Only what failed is run untraced, and then traced again, as some of these tests fail on a busy machine.
    if failed := failures(traced):
        failed -= failures(run(*unittest, *failed, status=None))
    if failed:
        again = run(GPUTRACE, "run", "--", *unittest, *failed, status=None)
        assert not failures(again), again.stderr
