"""The CUDA driver calls that timing needs, on a driver that the program has already loaded."""

import contextlib
import ctypes
import os
import uuid
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p

SONAME = "libcuda.so.1"
NOT_INITIALIZED, DEINITIALIZED, NOT_READY, CONTEXT_IS_DESTROYED = 3, 4, 600, 709

_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2
_INVALID_CONTEXT, _NOT_SUPPORTED, _IMPLICIT_CAPTURE = 201, 801, 906
# The errors after which a context is unusable: bad memory or links, and kernels that trapped or timed out.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class DriverError(Exception):
    def __init__(self, code: int, name: str) -> None:
        super().__init__(name)
        self.code = code
        self.sticky = code in _STICKY
        self.ends_context = self.sticky or code in (DEINITIALIZED, CONTEXT_IS_DESTROYED)


class Driver:
    """The driver's functions. Each method raises `DriverError`, and none synchronises or starts CUDA.

    Every call releases the GIL, as any may wait for the driver's locks. Raises `OSError` unless the process has loaded
    the driver.
    """

    def __init__(self) -> None:
        library = ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
        self.addresses: dict[str, int] = {}  # of the functions that the extension calls
        self._error_names: dict[int, str] = {}

        def bind(names: str, *argtypes: type, shared_as: str = "") -> Callable[..., int]:
            """The first of `names` that this version of the driver has."""
            for name in names.split():
                if function := getattr(library, name, None):
                    function.argtypes = argtypes
                    if shared_as:
                        self.addresses[shared_as] = ctypes.cast(function, c_void_p).value or 0
                    return function  # type: ignore[no-any-return]
            raise OSError(f"{SONAME} has no {names}")

        def bind_if_present(name: str, *argtypes: type, shared_as: str = "") -> Callable[..., int] | None:
            return bind(name, *argtypes, shared_as=shared_as) if hasattr(library, name) else None

        handle, out_handle, out_int, out_id = c_void_p, POINTER(c_void_p), POINTER(c_int), POINTER(c_uint64)
        self._error_name = bind("cuGetErrorName", c_int, POINTER(c_char_p))
        self._device_count = bind("cuDeviceGetCount", out_int)
        self._device_name = bind("cuDeviceGetName", c_void_p, c_int, c_int)
        self._instance_uuid = bind("cuDeviceGetUuid_v2 cuDeviceGetUuid", c_void_p, c_int)
        self._board_uuid = bind("cuDeviceGetUuid cuDeviceGetUuid_v2", c_void_p, c_int)
        self._primary_state = bind("cuDevicePrimaryCtxGetState", c_int, out_int, out_int)
        self._primary_retain = bind("cuDevicePrimaryCtxRetain", out_handle, c_int)
        self._primary_release = bind("cuDevicePrimaryCtxRelease_v2", c_int)
        self._current_context = bind("cuCtxGetCurrent", out_handle, shared_as="current_context")
        self._current_device = bind("cuCtxGetDevice", out_int)
        self._push = bind("cuCtxPushCurrent_v2", handle, shared_as="push")
        self._pop = bind("cuCtxPopCurrent_v2", out_handle, shared_as="pop")
        self._create_stream = bind("cuStreamCreate", out_handle, c_uint)
        self._stream_context = bind("cuStreamGetCtx", handle, out_handle, shared_as="stream_context")
        self._stream_flags = bind("cuStreamGetFlags", handle, out_int, shared_as="stream_flags")
        self._query_stream = bind("cuStreamQuery", handle)
        self._is_capturing = bind("cuStreamIsCapturing", handle, out_int, shared_as="is_capturing")
        self._exchange_mode = bind("cuThreadExchangeStreamCaptureMode", out_int, shared_as="exchange_mode")
        self._create_event = bind("cuEventCreate", out_handle, c_uint, shared_as="create_event")
        self._record = bind("cuEventRecord", handle, handle, shared_as="record")
        self._query_event = bind("cuEventQuery", handle, shared_as="query_event")
        self._elapsed = bind(
            "cuEventElapsedTime_v2 cuEventElapsedTime", POINTER(c_float), handle, handle, shared_as="elapsed"
        )
        self._context_id = bind_if_present("cuCtxGetId", handle, out_id, shared_as="context_id")  # from CUDA 12.0
        self._stream_id = bind_if_present("cuStreamGetId", handle, out_id, shared_as="stream_id")
        self._stream_green = bind_if_present("cuStreamGetGreenCtx", handle, out_handle)  # from CUDA 12.4
        self._stream_contexts = bind_if_present("cuStreamGetCtx_v2", handle, out_handle, out_handle)  # from CUDA 12.5

    def error(self, code: int) -> DriverError:
        if code not in self._error_names:
            name = c_char_p()
            self._error_name(code, name)
            self._error_names[code] = name.value.decode(errors="replace") if name.value else f"CUDA error {code}"
        return DriverError(code, self._error_names[code])

    def check(self, code: int) -> None:
        if code:
            raise self.error(code)

    def device_count(self) -> int:
        count = c_int()
        self.check(self._device_count(count))
        return count.value

    def device_uuid(self, device: int) -> str:
        """The UUID as nvidia-smi writes it. Under MIG it is the instance's, which only the newer call gives."""
        instance, board, name = (ctypes.create_string_buffer(size) for size in (16, 16, 256))
        self.check(self._instance_uuid(instance, device))
        self.check(self._board_uuid(board, device))
        self.check(self._device_name(name, len(name), device))
        is_mig = instance.raw != board.raw or b" MIG " in name.value
        return f"{'MIG' if is_mig else 'GPU'}-{uuid.UUID(bytes=instance.raw)}"

    def primary_context(self, device: int) -> int | None:
        """The device's primary context, if the program has started it."""
        active, context = c_int(), c_void_p()
        self.check(self._primary_state(device, c_int(), active))
        if active.value:
            self.check(self._primary_retain(context, device))
            self.check(self._primary_release(device))
        return context.value

    def current_context(self) -> int | None:
        """This thread's context; 0 if it has none, and None if CUDA has not started or is shutting down."""
        context = c_void_p()
        if (code := self._current_context(context)) in (NOT_INITIALIZED, DEINITIALIZED):
            return None
        self.check(code)
        return context.value or 0

    def current_device(self) -> int:
        device = c_int()
        self.check(self._current_device(device))
        return device.value

    def context_id(self, context: int = 0) -> int:
        """The id of `context`, or of the current one; 0 if there is no such context. Before CUDA 12, its handle."""
        if self._context_id is None:
            current = c_void_p(context)
            self.check(0 if context else self._current_context(current))
            return current.value or 0
        unique = c_uint64()
        if (code := self._context_id(context, unique)) in (_INVALID_CONTEXT, CONTEXT_IS_DESTROYED):
            return 0
        self.check(code)
        return unique.value

    @contextlib.contextmanager
    def entered(self, context: int, context_id: int) -> Iterator[None]:
        """Make a context current for a block. After a reset the handle is the same, but the id is not."""
        if self.context_id(context) != context_id:
            raise self.error(CONTEXT_IS_DESTROYED)
        self.check(self._push(context))
        try:
            yield
        finally:
            self._pop(c_void_p())

    @contextlib.contextmanager
    def querying(self, context: int, context_id: int) -> Iterator[None]:
        """As `entered`, and in relaxed capture mode. In any other, a query breaks a graph capture on any thread."""
        with self.entered(context, context_id):
            mode = c_int(_RELAXED_CAPTURE)
            self.check(self._exchange_mode(mode))
            try:
                yield
            finally:
                self._exchange_mode(mode)

    def create_stream(self) -> int:
        stream = c_void_p()
        self.check(self._create_stream(stream, _NON_BLOCKING))
        return stream.value or 0

    def stream_context(self, stream: int) -> int:
        context = c_void_p()
        self.check(self._stream_context(stream, context))
        return context.value or 0

    def green_parent(self, stream: int) -> int | None:
        """If the stream is a green context's, the primary context of its device."""
        primary, green = c_void_p(), c_void_p()
        if self._stream_contexts is not None:
            self.check(self._stream_contexts(stream, primary, green))
        elif self._stream_green is not None and not self._stream_green(stream, green) and green:
            raise DriverError(_NOT_SUPPORTED, "a green context's streams need a driver for CUDA 12.5 or later")
        return primary.value if green else None

    def stream_id(self, stream: int) -> int:
        """The stream's id, which is 0 before CUDA 12."""
        unique = c_uint64()
        if self._stream_id is not None:
            self.check(self._stream_id(stream, unique))
        return unique.value

    def is_blocking(self, stream: int) -> bool:
        flags = c_int()
        self.check(self._stream_flags(stream, flags))
        return not flags.value & _NON_BLOCKING

    def is_capturing(self, stream: int) -> bool:
        """Whether using the stream would join or break a graph capture."""
        status = c_int()
        if (code := self._is_capturing(stream, status)) == _IMPLICIT_CAPTURE:
            return True
        self.check(code)
        return status.value != 0

    def is_idle(self, stream: int) -> bool:
        return self._is_done(self._query_stream(stream))

    def create_event(self) -> int:
        event = c_void_p()
        self.check(self._create_event(event, 0))
        return event.value or 0

    def record(self, event: int, stream: int) -> None:
        self.check(self._record(event, stream))

    def has_run(self, event: int) -> bool:
        return self._is_done(self._query_event(event))

    def elapsed_ns(self, first: int, second: int) -> int:
        """The device's time from one event that has run to another; negative if `second` ran earlier."""
        milliseconds = c_float()
        self.check(self._elapsed(milliseconds, first, second))
        return round(milliseconds.value * 1e6)

    def _is_done(self, code: int) -> bool:
        if code == NOT_READY:
            return False
        self.check(code)
        return True
