"""Find the stream that an object stands for, or that a framework is using. No framework is ever imported."""

import contextlib
import numbers
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # handle 0 is the legacy stream too

# The handle; the device, where it is known and a default stream needs it; and an object that keeps the handle alive.
Located = tuple[int, int | None, object]

_LOWEST_ADDRESS = 4096


class CurrentOn(NamedTuple):
    """Stands for the current stream, taking PyTorch's on this device and not on its current one."""

    device: int


def locate(stream: Any) -> Located | None:
    """A stream's handle and device, or None if it is no stream: the driver crashes on a wrong handle."""
    try:
        if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
            handle = (protocol() if callable(protocol) else protocol)[1]
        elif isinstance(stream, numbers.Integral):
            handle = None if isinstance(stream, bool) else int(stream)
        elif type(stream).__module__.startswith("cupy") and "Stream" not in type(stream).__name__:
            return None  # CuPy's events and memory have a `ptr` too
        elif hasattr(stream, "stream_id") and not hasattr(stream, "cuda_stream"):
            handle = _as_cuda_stream(stream).cuda_stream
        else:
            handle = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
        if type(handle) is not int:
            return None
        if _LOWEST_ADDRESS <= handle < 1 << 64:
            return handle, None, stream
        return (handle, _device_of(stream), stream) if 0 <= handle <= PER_THREAD_STREAM else None
    except Exception:
        return None


def _as_cuda_stream(stream: Any) -> Any:
    """PyTorch's class for CUDA, from the `torch.Stream` that serves every kind of device."""
    if stream.device.type != "cuda":
        raise TypeError
    return sys.modules["torch"].cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def _device_of(stream: object) -> int | None:
    if type(stream).__module__.startswith("cuda.core"):  # asking is a driver call, which holds the GIL
        return None
    for name in ("device_index", "device_id", "device"):
        with contextlib.suppress(Exception):  # a default stream may have no device on a thread with no context
            if type(device := getattr(stream, name, None)) is int:
                return device if device >= 0 else None
    return None


def current(cuda_has_context: bool, on: CurrentOn | None = None) -> Located | None:
    """The current stream of the framework in use; None if there is none, or if two disagree."""
    of_torch = _current_of_torch(None if on is None else on.device)
    # Until there is a context, asking CuPy would start the driver.
    of_cupy = _current_of_cupy() if cuda_has_context else None
    if of_torch is None or of_cupy is None:
        return of_torch or of_cupy
    if of_cupy[0] == of_torch[0]:
        return of_cupy if on is None else of_torch
    return of_torch if of_cupy[0] == 0 else None  # CuPy's 0 may only mean that it is imported and unused


def _current_of_torch(device: int | None) -> Located | None:
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return None
    try:
        if not torch.cuda.is_initialized():
            return None
        try:  # private, but it builds no object
            index = torch._C._cuda_getDevice() if device is None else device
            return torch._C._cuda_getCurrentRawStream(index), index, None
        except (AttributeError, TypeError):
            return locate(torch.cuda.current_stream() if device is None else torch.cuda.current_stream(device))
    except Exception:  # half imported, or its CUDA is broken
        return None


def _current_of_cupy() -> Located | None:
    cupy: Any = sys.modules.get("cupy")
    if cupy is None:
        return None
    try:
        ask = cupy.cuda.get_current_stream
        stream = getattr(ask, "__wrapped__", ask)()  # a hook takes the program's own asking as use of the device
        return stream.ptr, None, stream
    except Exception:
        return None


def current_object(cuda_has_context: bool) -> object | None:
    """As `current`, but the framework's own object."""
    if (located := current(cuda_has_context)) is None:
        return None
    return sys.modules["torch"].cuda.current_stream() if located[2] is None else located[2]


def using(stream: object) -> contextlib.AbstractContextManager[None]:
    """Make a CuPy or PyTorch stream current for a block, with its device. Any other object changes nothing."""
    if stream is None or ("torch" not in sys.modules and "cupy" not in sys.modules):
        return contextlib.nullcontext()
    return _using(stream)


@contextlib.contextmanager
def _using(stream: Any) -> Iterator[None]:
    frameworks = {cls.__module__.partition(".")[0] for cls in type(stream).__mro__}
    with contextlib.ExitStack() as entered:
        if "cupy" in frameworks and locate(stream):
            if (device := _device_of(stream)) is not None:
                entered.enter_context(sys.modules["cupy"].cuda.Device(device))
            entered.enter_context(stream)
        elif "torch" in frameworks and locate(stream):
            entered.enter_context(sys.modules["torch"].cuda.stream(stream))
        yield
