"""Run a program under `gputrace run`."""

import os
import signal
import subprocess
import sys

import pytest

import gputrace

from support.hooked_cases import GPUTRACE


@pytest.fixture
def traced(cli, script, tmp_path):
    """Run source, or a command given as a list. The result has its output, and `tasks`."""

    def traced(program, *flags, **options):
        command = program if isinstance(program, list) else [sys.executable, script(program)]
        done = cli("run", "-o", "out", *flags, "--", *command, **options)
        done.tasks = gputrace.load(tmp_path / "out") if any((tmp_path / "out").glob("*.jsonl")) else []
        done.said = " ".join(done.stderr.split())
        return done

    return traced


@pytest.fixture
def started(script, tmp_path):
    """Start a program in a process group of its own, and wait for its first line."""
    processes = []

    def start(source, *flags):
        process = subprocess.Popen(
            [GPUTRACE, "run", "-o", "out", *flags, "--", sys.executable, "-u", script(source)],
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        assert process.stdout.readline() == "ready\n"
        return process

    yield start
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
