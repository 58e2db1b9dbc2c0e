"""Execs note the retries and peaks of PyTorch's CUDA allocator, whose counts a stand-in gives."""

import textwrap

import pytest

# What gputrace uses of `torch.cuda`. Anything else, such as starting CUDA or resetting the peak, is an error.
STAND_IN = """
import sys, types
cuda = sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
waiting, started = [], []
cuda._lazy_call, cuda.is_initialized = waiting.append, lambda: bool(started)
cuda.current_device, cuda.get_allocator_backend = lambda: 0, lambda: backend
cuda.memory_stats_as_nested_dict = stats

def start_cuda():
    for call in waiting:
        call()
    started.append(True)
"""
# The real `torch.cuda`, over stand-ins for the calls that a build for the CPU lacks.
REAL = """
import torch
cuda = torch.cuda
cuda._queued_calls.clear()
cuda._cudart = object()
torch._C._cuda_getDeviceCount, torch._C._cuda_init, torch._C._cuda_getDevice = lambda: 1, lambda: None, lambda: 0
torch._C._cuda_memoryStats, torch._C._cuda_getAllocatorBackend = stats, lambda: backend
start_cuda = cuda.init
"""
START = """
import threading, time
import gputrace, gputrace.testing
from gputrace.core import observers

backend, counts, reads = "native", {"retries": 0, "peak": 0}, []

def stats(device):
    reads.append(device)
    return {"num_alloc_retries": counts["retries"], "allocated_bytes": {"all": {"peak": counts["peak"]}}}

def work(action, retries=0, peak=0, inside=int, model="net"):
    with gputrace.trace(model=model, action=action, stream=False):
        counts["retries"] += retries
        counts["peak"] = max(counts["peak"], peak)
        inside()

def on_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
"""
NOTES = """
with gputrace.testing.capture() as records:
    gputrace.configure(sample_rate={"unsampled": 0, "*": 1})
    before = list(observers.everywhere)
    work("before CUDA", 1)
    assert observers.everywhere == before and not reads
    start_cuda()
    work("both", 2, 100)
    counts["retries"] += 5
    work("neither", 0, 50)
    work("outer", inside=lambda: work("nested", 1))
    work("overlapped", 1, inside=lambda: on_thread(lambda: work("overlapping", 1, 200)))
    with gputrace.group(model="flow"), gputrace.batch([gputrace.enqueue(model="net", action="member")], stream=False):
        counts["peak"] = 300
    read = len(reads)
    work("unsampled", 1, model="unsampled")
    gputrace.configure(gpu_timing="off")
    work("off", 1)
    assert len(reads) == read
    noted = {each.action: each.attributes for each in records if each.kind == "task" and each.attributes}
    assert noted == {
        "both": {"allocator.retries": 2, "allocator.peak_bytes": 100},
        "outer": {"allocator.retries": 1},
        "member": {"allocator.peak_bytes": 300},
    }, noted

    gputrace.configure(gpu_timing="all")
    began = time.monotonic()
    for _ in range(3000):
        work("frequent")
    assert 200 < (len(reads) - read) / 2 <= 252 + 250 * (time.monotonic() - began)
"""


@pytest.mark.parametrize("torch", [STAND_IN, pytest.param(REAL, marks=pytest.mark.full)], ids=["stand-in", "real"])
def test_a_sampled_outermost_exec_that_ran_alone_notes_retries_and_a_new_peak(python, torch):
    assert python(START + torch + NOTES).stderr == ""


@pytest.mark.parametrize("fault", ["backend = 'cudaMallocAsync'", "counts.pop('peak')"])
def test_an_allocator_without_these_counts_is_left_alone(python, fault):
    source = f"""
        with gputrace.testing.capture() as records:
            start_cuda()
            {fault}
            for _ in range(3):
                with gputrace.trace(model="net"):
                    counts["retries"] += 1
            assert [each.attributes for each in records] == [{{}}] * 3 and len(reads) <= 1
    """
    assert python(START + STAND_IN + textwrap.dedent(source)).stderr == ""
