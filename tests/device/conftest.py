"""Run a program on a simulated driver: with the extension, without it, and with it under the sanitizers."""

import textwrap

import pytest

from support import sanitizers, simulated_cuda

_START = """
import os, sys, threading, time, types
from support import sanitizers
sanitizers.load_if_asked()
import gputrace, gputrace.testing
from support import simulated_cuda
from support.device_checks import *
from support.waiting import wait_until
sim = simulated_cuda.load({kind!r}, **{options!r})
"""
_END = """
assert [sim.counter(name) for name in ("syncs", "inits", "contexts_created")] == [0, 0, 0]
"""


def _runner(python, kind, path):
    if reason := simulated_cuda.why_unavailable(kind):
        pytest.skip(reason)

    def run(source, *, warnings=0, status=0, **options):
        """The program must never sync or start CUDA through gputrace, and logs just `warnings` lines."""
        env = {"GPUTRACE_NATIVE": int(path == "native")}
        if path == "sanitized":
            env = sanitizers.FOR_FORKS if "os.fork()" in source else sanitizers.environment()
        program = _START.format(kind=kind, options=options) + textwrap.dedent(source) + _END
        done = python(program, status=None, env=env)
        assert status in (None, done.returncode), f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "violation" not in done.stderr, done.stderr
        assert len(done.stderr.splitlines()) == warnings, done.stderr
        return done

    return run


@pytest.fixture(params=["native", *(pytest.param(path, marks=pytest.mark.full) for path in ("python", "sanitized"))])
def path(request):
    """Which code makes the driver calls."""
    return request.param


@pytest.fixture(params=["small", pytest.param("strict", marks=pytest.mark.full)])
def simulated(request, python, path):
    return _runner(python, request.param, path)


@pytest.fixture
def small(python, path):
    """Only the small simulator has MIG and a green context."""
    return _runner(python, "small", path)


@pytest.fixture
def strict(python, path):
    """Only the strict simulator has old versions, resets and reused handles, and runs CuPy."""
    return _runner(python, "strict", path)
