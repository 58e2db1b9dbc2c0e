"""What no simulator can show. These need a GPU, and CuPy or a CUDA build of PyTorch: `make test-gpu`."""

import functools
import json
import subprocess
import sys
import textwrap

import pytest

from support.paths import ROOT

pytestmark = pytest.mark.gpu

_DETECT = {
    "driver": "import ctypes; assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0",
    "CuPy": "import cupy; assert cupy.cuda.runtime.getDeviceCount()",
    "PyTorch": "import torch; assert torch.cuda.is_available()",
}
_START = """
import os, statistics, sys, threading, time
import gputrace
from support import real_gpu
from support.device_checks import close, timed_tasks
gpu = real_gpu.{framework}()
spin = gputrace.trace(model="spin")(gpu.spin)

def check_against_a_sync(backlog_s=0):
    stream = gpu.stream()
    with gpu.using(stream):
        gpu.spin(0.2)  # compiles the kernel, and brings the clock up to speed
        truths, returns = [], []
        with timed_tasks() as records:
            for _ in range(21):
                truths.append(gpu.synchronised_ns(stream, 0.02))
                if backlog_s:
                    gpu.spin(backlog_s)
                with gputrace.trace(model="spin"):
                    entered = time.monotonic_ns()
                    gpu.spin(0.02)
                stream.synchronize()
                returns.append(time.monotonic_ns() - entered)
    assert close([task.gpu_ns for task in records], truths)
    early = [returned - task.total_ns for task, returned in zip(records, returns)]
    assert -50_000 <= statistics.median(early) <= 300_000, early
    assert (statistics.median(task.gpu_wait_ns for task in records) > 1e6) == bool(backlog_s)
    return records[0]
"""


@functools.cache
def _works(what):
    return subprocess.run([sys.executable, "-c", _DETECT[what]], capture_output=True).returncode == 0


def need(what):
    if not _works("driver"):
        pytest.skip("there is no CUDA device")
    if not _works(what):
        pytest.skip(f"{what} is not installed with CUDA support")


@pytest.fixture(params=["CuPy", "PyTorch"])
def on_gpu(request, python):
    need(request.param)
    return lambda source, *arguments, **options: python(
        _START.format(framework=request.param) + textwrap.dedent(source), *arguments, **options
    )


def test_times_match_a_synchronised_measurement_on_each_device(on_gpu):
    on_gpu("""
        tasks = []
        for ordinal in range(gpu.device_count()):
            with gpu.device(ordinal):
                tasks.append(check_against_a_sync())
                check_against_a_sync(backlog_s=0.3)
        assert [task.device for task in tasks] == [f"cuda:{ordinal}" for ordinal in range(len(tasks))]
        assert len({task.device_uuid for task in tasks}) == len(tasks)
    """)


@pytest.mark.timeout(900)
def test_times_still_match_after_ten_minutes(python):
    need("CuPy")
    body = """
        until = time.monotonic() + 600
        while time.monotonic() < until:
            check_against_a_sync()
            time.sleep(20)
    """
    python(_START.format(framework="CuPy") + textwrap.dedent(body), timeout=850)


def test_an_exec_does_not_wait_for_the_device(on_gpu):
    on_gpu("""
        with gpu.using(gpu.stream()), timed_tasks() as records:
            gpu.spin(0)
            spin(1)
        assert records[0].exec_ns < records[0].gpu_ns / 2
    """)


def test_a_full_launch_queue_loses_no_task(on_gpu):
    on_gpu("""
        with gpu.using(gpu.stream()), timed_tasks() as records:
            gpu.spin(1)
            for _ in range(5000):
                spin(1e-5)
        assert sum(task.gpu_ns is not None for task in records) == 5000
    """)


def test_a_capture_survives_pending_tasks(on_gpu):
    on_gpu("""
        busy, captured = gpu.stream(), gpu.stream()
        gpu.spin(0)

        def work():
            spin(0.001)
            time.sleep(0.6)  # through many polls, and a new anchor

        with timed_tasks() as records:
            with gpu.using(busy):
                spin(0.3), spin(1)
            gpu.capture_and_replay(captured, work)
        assert sorted(task.gpu_ns is None for task in records) == [False, False, True]
    """)


def test_tracing_starts_no_cuda_so_a_forked_child_can(on_gpu):
    on_gpu("""
        before = real_gpu.active_contexts()
        with timed_tasks(), gputrace.trace(model="host"):
            pass
        assert real_gpu.active_contexts() == before and not before
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            check_against_a_sync()
            assert real_gpu.active_contexts() == [0]
    """)


def test_a_new_threads_first_task_is_timed(on_gpu):
    on_gpu("""
        gpu.stream(), gpu.spin(0)
        with timed_tasks() as records:
            thread = threading.Thread(target=spin, args=[0.02])
            thread.start()
            thread.join()
        assert records[0].gpu_ns > 5e6
    """)


@pytest.mark.parametrize(
    "mishap",
    [
        "gputrace.trace(model='fault')(gpu.fault)(); stream.synchronize()",
        "spin(0.2); import ctypes; ctypes.CDLL('libcuda.so.1').cuDevicePrimaryCtxReset_v2(0); time.sleep(0.1)",
        "spin(10)",
    ],
    ids=["fault", "reset", "kernel that outlasts exit_timeout"],
)
def test_a_mishap_leaves_the_programs_error_and_status_intact(on_gpu, mishap):
    source = f"""
        stream = gpu.stream()
        using = gpu.using(stream)
        using.__enter__()
        gpu.spin(0)
        try:
            {mishap}
        except Exception as error:
            print(type(error).__name__, str(error).splitlines()[0], flush=True)
        sys.exit(3)
    """
    untraced = on_gpu(source, status=None)
    traced = on_gpu(source, status=None, env={"GPUTRACE_EXPORT": "file:traces"})
    assert (traced.returncode, traced.stdout) == (untraced.returncode, untraced.stdout)


def test_a_traced_function_still_compiles_whole(python):
    need("PyTorch")
    python("""
        import torch
        import gputrace
        from support.device_checks import timed_tasks

        @gputrace.trace(model="inner")
        def inner(x):
            return x.sin() + 1

        x = torch.ones(8, device="cuda")
        outer = gputrace.trace(model="outer")(torch.compile(lambda x: inner(x) * 2, fullgraph=True, backend="eager"))
        with timed_tasks() as records:
            assert torch.equal(outer(x), (x.sin() + 1) * 2)
        assert [(task.model, task.gpu_ns is not None) for task in records] == [("outer", True)]
    """)


def test_doctor_passes(cli):
    need("driver")
    assert "by synchronising" in cli("doctor").stdout


def test_the_cupy_example_is_timed(cli):
    need("CuPy")
    cli("run", "-o", "traces", "--", sys.executable, ROOT / "examples" / "cupy_pipeline.py")
    groups = {group["action"]: group for group in json.loads(cli("report", "traces", "--json").stdout)["groups"]}
    assert all(groups[action]["count"] == 24 and groups[action]["gpu_ns"] for action in ("copy_in", "run"))
