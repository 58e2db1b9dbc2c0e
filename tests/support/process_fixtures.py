"""Fixtures that run programs. This plug-in needs only pytest, since the GPU kit loads it too."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.paths import ROOT

# GPUTRACE_TEST_* names the servers that tests may be pointed at, and GPUTRACE_NATIVE chooses the code under test.
for name in [name for name in os.environ if name.startswith(("GPUTRACE_", "OTEL_"))]:
    if name != "GPUTRACE_NATIVE" and not name.startswith("GPUTRACE_TEST_"):
        del os.environ[name]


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
