"""The CUDA driver calls that timing needs, on a driver that the program has already loaded."""

import ctypes
import os
import uuid
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p

SONAME = "libcuda.so.1"
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # handle 0 is the legacy stream too
NOT_INITIALIZED, DEINITIALIZED, NOT_READY, CONTEXT_IS_DESTROYED = 3, 4, 600, 709

_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2
_IMPLICIT_CAPTURE = 906
# The errors after which a context is unusable: bad memory or links, and kernels that trapped or timed out.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class DriverError(Exception):
    def __init__(self, code: int, name: str) -> None:
        super().__init__(name)
        self.code = code
        self.sticky = code in _STICKY
        self.ends_context = self.sticky or code in (DEINITIALIZED, CONTEXT_IS_DESTROYED)


class Driver:
    """Each method is one or two calls, and raises `DriverError`. None of them synchronises or starts CUDA.

    Calls keep the GIL: taking it back from a busy thread costs a hundred times more than the call does.
    Raises `OSError` unless the process has loaded the driver.
    """

    def __init__(self) -> None:
        library = ctypes.PyDLL(SONAME, os.RTLD_NOLOAD)

        def bind(names: str, *argtypes: type, source: ctypes.CDLL = library) -> Callable[..., int]:
            """The first of `names` that this version of the driver has."""
            for name in names.split():
                if function := getattr(source, name, None):
                    function.argtypes = argtypes
                    return function  # type: ignore[no-any-return]
            raise OSError(f"{SONAME} has no {names}")

        handle, out_handle, out_int = c_void_p, POINTER(c_void_p), POINTER(c_int)
        self._error_name = bind("cuGetErrorName", c_int, POINTER(c_char_p))
        self._device_count = bind("cuDeviceGetCount", out_int)
        self._device_uuid = bind("cuDeviceGetUuid_v2 cuDeviceGetUuid", c_void_p, c_int)
        self._primary_state = bind("cuDevicePrimaryCtxGetState", c_int, out_int, out_int)
        self._primary_retain = bind("cuDevicePrimaryCtxRetain", out_handle, c_int)
        self._primary_release = bind("cuDevicePrimaryCtxRelease_v2", c_int)
        self._current_context = bind("cuCtxGetCurrent", out_handle)
        self._current_device = bind("cuCtxGetDevice", out_int)
        self._push = bind("cuCtxPushCurrent_v2", handle)
        self._pop = bind("cuCtxPopCurrent_v2", out_handle)
        self._create_stream = bind("cuStreamCreate", out_handle, c_uint)
        self._stream_context = bind("cuStreamGetCtx", handle, out_handle)
        self._stream_flags = bind("cuStreamGetFlags", handle, out_int)
        self._query_stream = bind("cuStreamQuery", handle)
        self._is_capturing = bind("cuStreamIsCapturing", handle, out_int)
        self._exchange_mode = bind("cuThreadExchangeStreamCaptureMode", out_int)
        self._create_event = bind("cuEventCreate", out_handle, c_uint)
        self._record = bind("cuEventRecord", handle, handle)
        self._record_without_gil = bind("cuEventRecord", handle, handle, source=ctypes.CDLL(SONAME, os.RTLD_NOLOAD))
        self._query_event = bind("cuEventQuery", handle)
        self._elapsed = bind("cuEventElapsedTime_v2 cuEventElapsedTime", POINTER(c_float), handle, handle)
        self.has_ids = hasattr(library, "cuCtxGetId") and hasattr(library, "cuStreamGetId")  # from CUDA 12.0
        if self.has_ids:
            self._context_id = bind("cuCtxGetId", handle, POINTER(c_uint64))
            self._stream_id = bind("cuStreamGetId", handle, POINTER(c_uint64))

    def error(self, code: int) -> DriverError:
        name = c_char_p()
        self._error_name(code, name)
        return DriverError(code, name.value.decode(errors="replace") if name.value else f"CUDA error {code}")

    def _check(self, code: int) -> None:
        if code:
            raise self.error(code)

    def device_count(self) -> int:
        count = c_int()
        self._check(self._device_count(count))
        return count.value

    def device_uuid(self, device: int) -> str:
        """As nvidia-smi writes it."""
        raw = ctypes.create_string_buffer(16)
        self._check(self._device_uuid(raw, device))
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def primary_context(self, device: int) -> int | None:
        """The device's primary context, if the program has started it."""
        active, context = c_int(), c_void_p()
        self._check(self._primary_state(device, c_int(), active))
        if active.value:
            self._check(self._primary_retain(context, device))
            self._check(self._primary_release(device))
        return context.value

    def current_context(self) -> int | None:
        """This thread's context; 0 if it has none, and None if CUDA has not started or is shutting down."""
        context = c_void_p()
        if code := self._current_context(context):
            if code in (NOT_INITIALIZED, DEINITIALIZED):
                return None
            raise self.error(code)
        return context.value or 0

    def current_device(self) -> int:
        device = c_int()
        self._check(self._current_device(device))
        return device.value

    def context_id(self, context: int | None) -> int | None:
        """The id of `context`, or of the current one; None if there is no such context. Before CUDA 12, its handle."""
        if not self.has_ids:
            return context or self.current_context() or None
        unique = c_uint64()
        if code := self._context_id(context, unique):
            if code in _STICKY:
                raise self.error(code)
            return None
        return unique.value

    def push(self, context: int) -> None:
        self._check(self._push(context))

    def pop(self) -> None:
        self._check(self._pop(c_void_p()))

    def create_stream(self) -> int:
        stream = c_void_p()
        self._check(self._create_stream(stream, _NON_BLOCKING))
        return stream.value or 0

    def stream_context(self, stream: int) -> int:
        context = c_void_p()
        self._check(self._stream_context(stream, context))
        return context.value or 0

    def stream_id(self, stream: int) -> int:
        unique = c_uint64()
        if code := self._stream_id(stream, unique):
            raise self.error(code)
        return unique.value

    def is_blocking(self, stream: int) -> bool:
        flags = c_int()
        self._check(self._stream_flags(stream, flags))
        return not flags.value & _NON_BLOCKING

    def is_capturing(self, stream: int) -> bool:
        """Whether using the stream would join or break a graph capture."""
        status = c_int()
        if code := self._is_capturing(stream, status):
            if code == _IMPLICIT_CAPTURE:
                return True
            raise self.error(code)
        return status.value != 0

    def is_idle(self, stream: int) -> bool:
        if (code := self._query_stream(stream)) == NOT_READY:
            return False
        self._check(code)
        return True

    def exchange_capture_mode(self, mode: int = _RELAXED_CAPTURE) -> int:
        """Set this thread's mode, and return the one before. Outside relaxed mode a query breaks a capture."""
        exchanged = c_int(mode)
        self._check(self._exchange_mode(exchanged))
        return exchanged.value

    def create_event(self) -> int:
        event = c_void_p()
        self._check(self._create_event(event, 0))
        return event.value or 0

    def record(self, event: int, stream: int, may_block: bool = False) -> None:
        if code := (self._record_without_gil if may_block else self._record)(event, stream):
            raise self.error(code)

    def has_run(self, event: int) -> bool:
        if code := self._query_event(event):
            if code == NOT_READY:
                return False
            raise self.error(code)
        return True

    def elapsed_ns(self, first: int, second: int) -> int:
        """The device's time from one event that has run to another; negative if `second` ran earlier."""
        milliseconds = c_float()
        if code := self._elapsed(milliseconds, first, second):
            raise self.error(code)
        return round(milliseconds.value * 1e6)
