"""Run a program on a real GPU. These tests need one, and CuPy or a CUDA build of PyTorch."""

import functools
import subprocess
import sys
import textwrap

import pytest

import gputrace

_DETECT = {
    "driver": "import ctypes; assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0",
    "CuPy": "import cupy; assert cupy.cuda.runtime.getDeviceCount()",
    "PyTorch": "import torch; assert torch.cuda.is_available()",
}
_START = """
import os, statistics, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import gputrace, gputrace.testing
from support import real_gpu
from support.device_checks import close, on_thread, timed_tasks
from support.waiting import wait_until
gpu = real_gpu.{framework}()
spin = gputrace.trace(model="spin")(gpu.spin)
"""


@functools.cache
def _works(what):
    return subprocess.run([sys.executable, "-c", _DETECT[what]], capture_output=True).returncode == 0


@pytest.fixture
def need():
    def need(what):
        if not _works("driver"):
            pytest.skip("there is no CUDA device")
        if not _works(what):
            pytest.skip(f"{what} is not installed with CUDA support")

    return need


@pytest.fixture(params=["CuPy", "PyTorch"])
def framework(request):
    """A test that suits only one of them parametrises this name."""
    return request.param


@pytest.fixture
def program(framework, need, script):
    """Save a program in which `gpu` is the framework, and `spin` a traced kernel of a given length."""
    need(framework)
    return lambda source: script(_START.format(framework=framework) + textwrap.dedent(source))


@pytest.fixture
def on_gpu(program, run):
    return lambda source, **options: run(sys.executable, program(source), **{"timeout": 60} | options)


@pytest.fixture
def under_run(program, cli, tmp_path):
    """Run such a program under `gputrace run`, and return its tasks in the order that they began."""

    def under_run(source, *flags):
        done = cli("run", "-o", "out", *flags, "--", sys.executable, program(source), timeout=60)
        assert "internal error" not in done.stderr, done.stderr
        under_run.said = " ".join(done.stderr.split())
        return sorted(gputrace.load(tmp_path / "out"), key=lambda task: task.start_ns)

    return under_run
