"""The hooks on a device: the strict simulated driver, which runs no kernel, and a real GPU."""

import subprocess
import sys

import pytest

from support import simulated_cuda

KERNELS = """
    import cupy, pickle
    raw = cupy.RawKernel('extern "C" __global__ void noop() {}', "noop")
    add = cupy.ElementwiseKernel("T x", "T y", "y = x + 1", "add_one")
    total = cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")
"""


@pytest.mark.full
def test_cupys_kernels_keep_their_types_their_pickles_and_their_errors(traced, python):
    pytest.importorskip("cupy")
    source = f"""{KERNELS}
    for kernel, kind in ((raw, cupy.RawKernel), (add, cupy.ElementwiseKernel), (total, cupy.ReductionKernel)):
        print(kind.__name__, isinstance(kernel, kind), isinstance(kernel, getattr(cupy._core, kind.__name__)))
        try:
            kernel()
        except TypeError as error:
            print(error)
    print(isinstance(cupy._core.RawKernel("", "internal"), cupy.RawKernel), isinstance(add, cupy.RawKernel))
    print(pickle.loads(pickle.dumps(raw)).name, b"gputrace" in pickle.dumps(raw))
    """
    assert not traced(source).tasks
    done = traced(source, "--cupy-kernels")
    assert done.stdout == python(source).stdout
    assert [(task.action, task.result) for task in done.tasks] == [(n, "failed") for n in ("noop", "add_one", "total")]


@pytest.mark.full
def test_a_module_gets_device_time_and_stays_out_of_a_graph_capture(traced):
    pytest.importorskip("cupy")
    if reason := simulated_cuda.why_unavailable("strict"):
        pytest.skip(reason)
    done = traced("""
        from support import simulated_cuda
        sim = simulated_cuda.load("strict")
        on_sim = simulated_cuda.strict_module("cupy_on_sim")
        cupy = on_sim.install(sim)
        import torch

        class Net(torch.nn.Module):
            def forward(self):
                on_sim.launch(sim, 0.02)

        with cupy.cuda.Stream(non_blocking=True) as stream:
            Net()()
            stream.begin_capture()
            Net()()
            stream.end_capture()
        assert sim.counter("syncs") == 0
    """)
    timed, captured = done.tasks
    assert timed.gpu_ns >= 20e6 and captured.gpu_ns is None and "violation" not in done.said


def need(check):
    if subprocess.run([sys.executable, "-c", check], capture_output=True).returncode:
        pytest.skip("there is no CUDA device for this framework")


@pytest.mark.gpu
def test_cupys_kernels_are_timed_on_a_real_device(traced):
    need("import cupy; assert cupy.cuda.runtime.getDeviceCount()")
    source = f"""{KERNELS}
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.ones(1024)
        raw((1,), (1,), ())
        print(total(add(x)).get())
    """
    done = traced(source, "--cupy-kernels")
    assert done.stdout == "2048.0\n"
    assert [task.action for task in done.tasks if task.gpu_ns is not None] == ["noop", "add_one", "total"]


@pytest.mark.gpu
def test_a_module_is_timed_and_can_be_captured_on_a_real_device(traced):
    need("import torch; assert torch.cuda.is_available()")
    done = traced("""
        import torch
        net, x, graph = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda"), torch.cuda.CUDAGraph()
        with torch.no_grad():
            expected = net(x)
            with torch.cuda.graph(graph):
                y = net(x)
        graph.replay()
        assert torch.allclose(y, expected)
    """)
    assert [(task.size, task.gpu_ns is not None) for task in done.tasks] == [(8, True), (8, False)]
