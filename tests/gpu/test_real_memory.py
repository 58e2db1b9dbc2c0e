"""Running out of memory, and the allocator's retries, on a real GPU. Limits keep these small beside other users."""

import json

import pytest

pytestmark = pytest.mark.gpu

MIB = 1 << 20


def test_running_out_carries_the_allocators_own_figures(under_run, cli, framework):
    tasks = under_run("""
    if hasattr(gpu, "torch"):
        gpu.torch.cuda.set_per_process_memory_fraction(2**28 / gpu.torch.cuda.mem_get_info()[1])
        allocate = lambda size: gpu.torch.empty(size, dtype=gpu.torch.uint8, device="cuda")
    else:
        gpu.cupy.get_default_memory_pool().set_limit(2**28)
        allocate = lambda size: gpu.cupy.empty(size, "uint8")
    held = allocate(2**27)
    try:
        with gputrace.trace(model="greedy", size=3):
            try:
                allocate(3 * 2**26)
            except Exception as error:
                raise ValueError("the request is too large") from error
    except ValueError:
        pass
    """)
    [failure] = json.loads(cli("report", "out", "--json").stdout)["failures"]
    noted = failure["out_of_memory"]
    assert (failure["error_type"], noted["allocator"], noted["size"]) == ("ValueError", framework, 3), tasks
    figures = [noted[f"{name}_bytes"] for name in ("requested", "reserved", "limit")]
    assert figures == pytest.approx([192 * MIB, 128 * MIB, 256 * MIB], rel=0.01)
    assert "greedy" in under_run.said and "ran out of device memory" in under_run.said


@pytest.mark.parametrize("framework", ["PyTorch"])
def test_retries_and_peaks_are_pytorchs_own(on_gpu):
    on_gpu("""
    cuda = gpu.torch.cuda
    allocate = gputrace.trace(model="allocate")(lambda mib: gpu.torch.empty(mib << 18, device="cuda").numel())
    with gputrace.testing.capture() as records:
        with gputrace.trace(model="early"):
            pass
        assert not cuda.is_initialized()
        cuda.set_per_process_memory_fraction(2**28 / cuda.mem_get_info()[1])
        for mib in (128, 64, 192):  # the last fits only once the first's cached block has been freed
            allocate(mib)
        noted = [each.attributes for each in sorted(records, key=lambda each: each.start_ns)]
    retries = cuda.memory_stats()["num_alloc_retries"]
    assert retries > 0 and cuda.max_memory_allocated() == 192 << 20
    expected = [{}, {"allocator.peak_bytes": 128 << 20}, {}]
    assert noted == [*expected, {"allocator.retries": retries, "allocator.peak_bytes": 192 << 20}], noted
    """)
