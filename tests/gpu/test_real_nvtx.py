"""NVTX ranges beside a real driver, and under Nsight Systems where that is installed."""

import shutil
import sys

import pytest

import gputrace

from support import nvtx_tool
from support.recorded import spans_of_kind

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("framework", ["CuPy"])]

PROGRAM = """
gpu.spin(0.001)
gputrace.configure(export="file:out")
for _ in range(5):
    spin(0.002)
gpu.cupy.cuda.Device().synchronize()
"""


def test_each_timed_task_is_a_range(on_gpu, tmp_path):
    pytest.importorskip("nvtx")
    on_gpu(PROGRAM, env=nvtx_tool.attached(tmp_path))
    tasks = gputrace.load(tmp_path / "out")
    assert [(each.name, each.span_id) for each in nvtx_tool.ranges(tmp_path)] == [
        ("spin/spin", task.span_id) for task in tasks
    ]
    assert len(tasks) == 5 and all(task.gpu_ns for task in tasks)


def test_nsight_systems_gives_each_task_its_kernel(program, run, tmp_path):
    pytest.importorskip("nvtx")
    if not shutil.which("nsys"):
        pytest.skip("Nsight Systems is not installed")
    flags = "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--export=sqlite", "--output=run"
    run("nsys", "profile", *flags, sys.executable, program(PROGRAM), timeout=60)
    span_ids = {group.span_id: group.action_id for group in spans_of_kind(tmp_path / "run.sqlite", "group")}
    kernels = [each for each in gputrace.load(tmp_path / "run.sqlite") if each.model == "spin/spin"]
    assert [span_ids[each.parent_span_id] for each in kernels] == [t.span_id for t in gputrace.load(tmp_path / "out")]
    assert len(kernels) == 5
