"""Build and load simulated_cuda.c, and play the program that uses it.

The stricter simulator in the outside tools has the same methods, so one test runs on both. A process cannot unload
a driver: load one only in a subprocess.
"""

import contextlib
import ctypes
import hashlib
import importlib
import os
import shutil
import subprocess
import sys
from ctypes import c_int, c_int64, c_long, c_void_p
from pathlib import Path

from support.paths import CACHE, SHARED

STRICT = SHARED / "tools" / "simcuda"
SONAME = "libcuda.so.1"

# Every driver function that timing may call.
_CALLS = (
    "cuCtxGetCurrent cuCtxGetDevice cuCtxGetId cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuDeviceGetCount cuDeviceGetName "
    "cuDeviceGetUuid_v2 cuDevicePrimaryCtxGetState cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain cuEventCreate "
    "cuEventElapsedTime_v2 cuEventQuery cuEventRecord cuStreamCreate cuStreamGetCtx cuStreamGetFlags cuStreamGetId "
    "cuStreamIsCapturing cuStreamQuery cuThreadExchangeStreamCaptureMode"
)


def why_unavailable(kind="small"):
    if sys.platform != "linux" or not shutil.which("gcc"):
        return "a simulated CUDA driver needs Linux and gcc"
    if kind == "strict" and not STRICT.is_dir():
        return f"the strict simulator is not in {STRICT}"
    return None


def strict_module(name="fakecuda"):
    if str(STRICT) not in sys.path:
        sys.path.append(str(STRICT))
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(name)
    finally:
        sys.dont_write_bytecode = writes


def build(kind="small"):
    """Return the path of the library."""
    if kind == "strict":
        return strict_module().build(CACHE)
    return compiled(Path(__file__).with_suffix(".c"), SONAME)


def compiled(source, soname):
    """Return the path of a library that is built from one C file, alone in its directory."""
    library = CACHE / f"{source.stem}-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}" / soname
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_name(f"building-{os.getpid()}")
        flags = ["-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{soname}"]
        subprocess.run(["gcc", *flags, "-o", unfinished, source], check=True)
        unfinished.replace(library)
    return library


def load(kind="small", *, init=True, **strict_options):
    if kind == "strict":
        return strict_module().load(directory=CACHE, init=init, **strict_options)
    simulator = Simulator(ctypes.CDLL(str(build())), **strict_options)
    if init:
        simulator.use(0)
    return simulator


def total_calls(simulator):
    return sum(map(simulator.counter, _CALLS.split()))


class Simulator:
    def __init__(self, library):
        self.library = library
        library.program_stream.restype = library.program_green_stream.restype = c_void_p
        library.program_launch.restype = c_int64
        library.program_launch.argtypes = [c_void_p, c_int, c_int64]
        library.program_synchronize.argtypes = library.program_capture.argtypes = [c_void_p, c_int]
        library.program_count.restype = c_long

    def use(self, device=0):
        self.library.program_use(device)

    def stream(self, device=0, non_blocking=True):
        return Stream(self.library, self.library.program_stream(device, not non_blocking), device)

    def default_stream(self, device=0, per_thread=False):
        return Stream(self.library, 2 if per_thread else 0, device)

    def green_stream(self):
        """Only this simulator has a green context. It is a part of device 0."""
        return Stream(self.library, self.library.program_green_stream(), 0)

    def use_green(self):
        self.library.program_use_green()

    def share_one_queue(self, on=True):
        self.library.program_share_one_queue(on)

    def call_under_lock(self, callback):
        self.library.program_call_under_lock(ctypes.CFUNCTYPE(None)(callback))

    def inject_error(self, code=700, *, device=0, function=None, times=1):
        if function:
            self.library.program_fail(function.encode(), code, c_long(times))
        else:
            self.library.program_fault(device, code)

    def counter(self, name):
        return self.library.program_count(name.encode())


class Stream:
    def __init__(self, library, ptr, device):
        self._library, self.ptr, self.device = library, ptr, device

    def __cuda_stream__(self):
        return 0, self.ptr

    def launch(self, seconds):
        """Queue a kernel, and return its true start and end on the monotonic clock."""
        duration_ns = round(seconds * 1e9)
        start_ns = self._library.program_launch(self.ptr, self.device, duration_ns)
        if start_ns < 0:
            raise RuntimeError(f"CUDA error {-start_ns}")
        return start_ns, start_ns and start_ns + duration_ns

    def synchronize(self):
        if code := self._library.program_synchronize(self.ptr, self.device):
            raise RuntimeError(f"CUDA error {code}")

    @contextlib.contextmanager
    def capture(self):
        self._library.program_capture(self.ptr, 1)
        try:
            yield
        finally:
            if self._library.program_capture(self.ptr, 0):
                raise RuntimeError("the capture was invalidated")
