"""CuPy and PyTorch behind the same few methods, for the programs of the tests that need a real GPU."""

import ctypes
import time

_KERNELS = r"""
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
extern "C" __global__ void fault(long long address) { *(int *)address = 1; }
"""


def active_contexts():
    """The devices whose primary context exists, or None if CUDA has not been started in this process."""
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return None
    active = []
    for device in range(count.value):
        flags, is_active = ctypes.c_uint(), ctypes.c_int()
        assert driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active)) == 0
        active += [device] * is_active.value
    return active


def reset_context():
    """End this process's own context on device 0, as `cudaDeviceReset` does. Other processes are not affected."""
    assert ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxReset_v2(0) == 0


class _Framework:
    """Making one imports the framework, but does not start CUDA."""

    cycles_per_s = 1.5e9  # near enough: no test relies on a kernel's length

    def synchronised_ns(self, stream, seconds):
        stream.synchronize()
        started = time.monotonic_ns()
        self.spin(seconds)
        stream.synchronize()
        return time.monotonic_ns() - started


class CuPy(_Framework):
    def __init__(self):
        import cupy

        self.cupy = cupy
        self._spin, self._fault = cupy.RawKernel(_KERNELS, "spin"), cupy.RawKernel(_KERNELS, "fault")

    def device_count(self):
        return self.cupy.cuda.runtime.getDeviceCount()

    def device(self, ordinal):
        return self.cupy.cuda.Device(ordinal)

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def spin(self, seconds):
        self._spin((1,), (1,), (self.cupy.int64(seconds * self.cycles_per_s),))

    def fault(self):
        self._fault((1,), (1,), (self.cupy.int64(8),))

    def capture_and_replay(self, stream, work):
        with stream:
            stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
            work()
            stream.end_capture().launch()
        stream.synchronize()


class PyTorch(_Framework):
    def __init__(self):
        import torch

        self.torch = torch

    def device_count(self):
        return self.torch.cuda.device_count()

    def device(self, ordinal):
        return self.torch.cuda.device(ordinal)

    def stream(self):
        self.torch.cuda.init()  # making a stream does not mark CUDA as started
        return self.torch.cuda.Stream()

    def using(self, stream):
        return self.torch.cuda.stream(stream)

    def spin(self, seconds):
        self.torch.cuda._sleep(int(seconds * self.cycles_per_s))

    def fault(self):
        self.torch.zeros(1, device="cuda")[self.torch.full((1,), 9, device="cuda")]

    def capture_and_replay(self, stream, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.using(stream):
            graph.capture_begin()  # torch.cuda.graph() would synchronise first, and leave no task pending
            work()
            graph.capture_end()
            graph.replay()
        stream.synchronize()
