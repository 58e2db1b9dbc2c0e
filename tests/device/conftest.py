"""Run a program on a simulated driver."""

import textwrap

import pytest

from support import simulated_cuda

_START = """
import os, sys, threading, time, types
import gputrace, gputrace.testing
from support import simulated_cuda
from support.device_checks import *
from support.waiting import wait_until
sim = simulated_cuda.load({kind!r}, **{options!r})
"""
_END = """
assert [sim.counter(name) for name in ("syncs", "inits", "contexts_created")] == [0, 0, 0]
"""


def _runner(python, kind):
    if reason := simulated_cuda.why_unavailable(kind):
        pytest.skip(reason)

    def run(source, *, warnings=0, status=0, **options):
        """The program must never sync or start CUDA through gputrace, and logs just `warnings` lines."""
        done = python(_START.format(kind=kind, options=options) + textwrap.dedent(source) + _END, status=status)
        assert "violation" not in done.stderr, done.stderr
        assert len(done.stderr.splitlines()) == warnings, done.stderr
        return done

    return run


@pytest.fixture(params=["small", pytest.param("strict", marks=pytest.mark.full)])
def simulated(request, python):
    return _runner(python, request.param)


@pytest.fixture
def strict(python):
    """Only the strict simulator has old versions, resets and reused handles, and runs CuPy."""
    return _runner(python, "strict")
