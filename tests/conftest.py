"""Fixtures for every test. Those of one area live in that area's own conftest.py."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gputrace

from support.paths import ROOT, SHARED

pytest_plugins = ["support.server_fixtures"]

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# The servers that tests may be pointed at are named by GPUTRACE_TEST_* variables.
for name in [name for name in os.environ if name.startswith(("GPUTRACE_", "OTEL_"))]:
    if not name.startswith("GPUTRACE_TEST_"):
        del os.environ[name]


@pytest.fixture(autouse=True)
def nothing_is_left_for_the_next_test():
    before = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
    yield
    gputrace.shutdown()
    assert {name: value for name, value in os.environ.items() if name.startswith("PYTHON")} == before


@pytest.fixture
def shared():
    """The folder of outside data and tools beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip(f"the outside data is not in {SHARED}")
    return SHARED


@pytest.fixture
def run(tmp_path):
    """Run a command in the test's own directory. It must exit with `status`, unless that is None."""

    def run(*command, env=None, status=0, timeout=120, **options):
        done = subprocess.run(
            [str(part) for part in command],
            env=os.environ | {"PYTHONPATH": str(ROOT / "tests")} | {k: str(v) for k, v in (env or {}).items()},
            capture_output=True,
            timeout=timeout,
            **{"cwd": tmp_path, "text": True} | options,
        )
        assert status in (None, done.returncode), f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    return run


@pytest.fixture
def cli(run):
    """Run `gputrace ARGUMENTS`."""
    return lambda *arguments, **options: run(Path(sys.executable).with_name("gputrace"), *arguments, **options)


@pytest.fixture
def script(tmp_path):
    """Save a program in the test's directory, and return its path."""

    def save(source, name="program.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return save


@pytest.fixture
def python(run, script):
    """Run a program, given as source, in a new interpreter. It can import `support`."""
    return lambda source, *arguments, **options: run(sys.executable, script(source), *arguments, **options)
