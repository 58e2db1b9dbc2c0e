import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support.paths import ROOT
from support.raw_spans import each_once

# A flush_interval that never comes, so that only the way the process ends can deliver anything.
PRELUDE = """
import os, signal, sys, time
import gputrace
from support.waiting import wait_until

@gputrace.trace(model="m")
def work(*_):
    return os.getpid()

def tasks(count):
    for _ in range(count):
        work()

def on(**settings):
    gputrace.configure(**{"export": "file:out", "flush_interval": "1h", "exit_timeout": "20s"} | settings)

def ready():
    print("ready", flush=True)
"""


@pytest.fixture(params=["1", pytest.param("0", marks=pytest.mark.full)], ids=["native", "python"])
def both_paths(request, monkeypatch):
    """Run the test's programs with the extension, and without it."""
    monkeypatch.setenv("GPUTRACE_NATIVE", request.param)


@pytest.fixture
def program(python):
    """Run a program to its end. It has `on()`, `tasks(count)`, `work()`, `ready()` and `wait_until()`."""
    return lambda source, *arguments, **options: python(PRELUDE + textwrap.dedent(source), *arguments, **options)


@pytest.fixture
def start(script, tmp_path):
    """Start such a program, and return its process once it has called `ready()`."""
    processes = []

    def start(source):
        path = script(PRELUDE + textwrap.dedent(source))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT / "tests")}, "start_new_session": True}
        process = subprocess.Popen([sys.executable, path], text=True, **options, **pipes)
        processes.append(process)
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        return process

    yield start
    for process in processes:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


@pytest.fixture
def delivered(tmp_path):
    return lambda: each_once(tmp_path / "out")
