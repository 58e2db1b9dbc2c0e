"""What the programs of the device tests share."""

import contextlib
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import gputrace
import gputrace.testing
from gputrace.capture.device_timing import poller

from support.simulated_cuda import total_calls

_LONGEST_PAUSE_NS = 50_000_000


@contextlib.contextmanager
def timed_tasks():
    """A list that holds the block's records once it has ended and the device has finished."""
    records = []
    with gputrace.testing.capture() as captured:
        yield records
        assert gputrace.flush(30)
        records += captured


def run_task(stream, seconds=0.001, *, model="m"):
    """Trace one kernel on `stream`. Return the host time inside the exec, and the kernel's true start and end."""
    with gputrace.trace(model=model, stream=stream):
        return time.monotonic_ns(), *stream.launch(seconds)


def run_task_by_default(stream, seconds=0.001, *, model="m"):
    """The same, but gputrace is not told the stream."""
    with gputrace.trace(model=model):
        stream.launch(seconds)


def run_bounded_task(stream, backlog_s, seconds, *, model="m"):
    """Trace one kernel behind an untraced one. Return the least and the most that each of its times can truly be.

    The host can be descheduled between any two lines, which moves the truth itself, and so moves these apart.
    """
    _, backlog_end = stream.launch(backlog_s)
    before = time.monotonic_ns()
    entered, start, end = run_task(stream, seconds, model=model)
    earliest_start, latest_end = max(backlog_end, before), max(end, time.monotonic_ns())
    return {
        "gpu_ns": (end - start, latest_end - earliest_start),
        "gpu_wait_ns": (max(backlog_end - entered, 0), start - before),
        "total_ns": (end - entered, latest_end - before),
    }


def wrong_times(task, bounds):
    """The task's times that are more than 0.2 ms outside their bounds; 2 ms under the sanitizers, which slow calls."""
    margin_ns = 2_000_000 if "ASAN_OPTIONS" in os.environ else 200_000
    return {
        name: (least, getattr(task, name), most)
        for name, (least, most) in bounds.items()
        if not least - margin_ns <= getattr(task, name) <= most + margin_ns
    }


@contextlib.contextmanager
def paused_poller():
    """Keep the polling thread out of the driver until the block ends, or sets the event that it is given."""
    paused, resume = threading.Event(), threading.Event()
    poller.watch(lambda: paused.set() or resume.wait(), lambda _: None, prompt=False)
    paused.wait()
    try:
        yield resume
    finally:
        resume.set()


def calls_for_one_task(simulator, stream):
    """The driver calls made by the time a task's exec is over. The polling thread may add some of its own."""
    assert gputrace.flush(30)
    before = total_calls(simulator)
    with gputrace.trace(model="m", stream=stream):
        pass
    return total_calls(simulator) - before


def close(measured, truths):
    """Whether nanosecond values are within 0.2 ms or 2% of the truth.

    The host can be descheduled between any two lines, which moves the truth itself. So one value in five may miss,
    though none by more than such a pause.
    """
    pairs = list(zip(measured, truths, strict=True))
    misses = [abs(value - truth) for value, truth in pairs if abs(value - truth) > max(200_000, 0.02 * truth)]
    if not pairs or len(misses) > len(pairs) / 5 or max(misses, default=0) > _LONGEST_PAUSE_NS:
        print("measured and true:", pairs, file=sys.stderr)
        return False
    return True


def on_thread(work, *args):
    """Call a function on a new thread, which has no CUDA context, and return its result."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args).result()


def fake_torch(stream):
    """PyTorch's public way to its current stream, which is the module's `stream`."""
    torch = sys.modules["torch"] = types.ModuleType("torch")
    torch.stream = stream
    torch.compiler = types.SimpleNamespace(is_dynamo_compiling=lambda: False)
    torch.cuda = types.SimpleNamespace(
        is_initialized=lambda: torch.stream is not None,
        current_stream=lambda: types.SimpleNamespace(cuda_stream=torch.stream.ptr, device_index=torch.stream.device),
    )
    return torch


def fake_cupy(stream):
    """The same for CuPy. The module's `asked` counts the look-ups, each of which would start the driver."""
    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    cupy.stream, cupy.asked = stream, 0

    def get_current_stream():
        cupy.asked += 1
        return types.SimpleNamespace(ptr=cupy.stream.ptr)

    cupy.cuda = types.SimpleNamespace(get_current_stream=get_current_stream)
    return cupy


def torch_on_simulator(simulator):
    """The real PyTorch, built for the CPU, with its CUDA streams on the simulator and `tensor_on` for its tensors."""
    import torch

    chosen = threading.local()

    def current_stream(device=None):
        stream = getattr(chosen, "stream", None)
        if stream is None or device not in (None, stream.device):
            stream = simulator.default_stream(device or 0)
        return types.SimpleNamespace(cuda_stream=stream.ptr, device_index=stream.device)

    def launch(seconds, device=0):
        """As any launch does, it leaves the thread with a context."""
        simulator.use(0)
        return (getattr(chosen, "stream", None) or simulator.default_stream(device)).launch(seconds)

    def tensor_on(device):
        kind = type("Tensor", (torch.Tensor,), {"device": torch.device("cuda", device)})
        return torch.ones(4).as_subclass(kind)

    torch.version.cuda = "13.0"
    torch.cuda.is_initialized, torch.cuda.current_stream = lambda: True, current_stream
    torch.cuda.set_stream = lambda stream: setattr(chosen, "stream", stream)
    return torch, launch, tensor_on
