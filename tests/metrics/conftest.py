import os
import signal
import subprocess
import sys
import tempfile

import pytest

from support.paths import ROOT
from support.servers import free_ports


@pytest.fixture
def port(tmp_path, monkeypatch):
    """A free port. What its processes share goes in the test's own directory."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return free_ports(1)[0]


@pytest.fixture
def start(tmp_path):
    """Start Python with pipes. It is killed, with its children, when the test ends."""
    started = []

    def start(*arguments, env=None):
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(ROOT / "tests")} | (env or {}),
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
