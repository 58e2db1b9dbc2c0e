"""The hooks on the strict simulated driver, which runs no kernel."""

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
