"""The GPU check of `gputrace doctor`: time some work on each GPU in two ways, in a process of its own.

It needs only the driver. It prints a line of JSON for the driver, and one for each device.
"""

import contextlib
import ctypes
import json
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from gputrace.capture import device_timing
from gputrace.cuda.driver import SONAME, Driver
from gputrace.cuda.timeline import Times
from gputrace.probes.nvml import GpuReader, NvmlUnavailable
from gputrace.schema.attributes import READING_FIELDS

_NO_GPU = (34, 100)  # the toolkit's stub library, and no device
_WORK_NS = 20_000_000
_BUFFER_BYTES = 64 << 20
_MOST_FILLS = 400  # two lots stay within the launch queue
_ROUNDS, _MOST_ROUNDS = 15, 45
_UNDISTURBED_NS = 200_000


class ProbeError(Exception):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class _Program:
    """A caller of the CUDA driver that acts as the user's program, so it may do all that gputrace never does."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def __call__(self, function: str, *arguments: object) -> None:
        if code := getattr(self.library, function)(*arguments):
            name = c_char_p()
            self.library.cuGetErrorName(code, byref(name))
            raise ProbeError(f"{function} gave {name.value.decode() if name.value else f'CUDA error {code}'}", code)


def _make_work(call: _Program, stream: c_void_p) -> Callable[[], None]:
    if not hasattr(call.library, "cuMemsetD32Async"):
        return lambda: time.sleep(_WORK_NS / 1e9)  # stream time includes gaps, so a pause still tests the clocks
    memory = c_uint64()
    call("cuMemAlloc_v2", byref(memory), c_size_t(_BUFFER_BYTES))

    def fill(times: int) -> None:
        for _ in range(times):
            call("cuMemsetD32Async", memory, 0, c_size_t(_BUFFER_BYTES // 4), stream)

    def time_one_fill() -> float:
        started = time.monotonic_ns()
        fill(10)
        call("cuStreamSynchronize", stream)
        return (time.monotonic_ns() - started) / 10

    times = min(_MOST_FILLS, 1 + int(_WORK_NS / min(time_one_fill() for _ in range(5))))
    return lambda: fill(times)


def _round(call: _Program, stream: c_void_p, work: Callable[[], None], behind_backlog: bool) -> dict[str, int]:
    """Time one piece of work by gputrace, and by the host's clock around a synchronise."""
    outcomes: list[Times | device_timing.DeviceError | None] = []
    if behind_backlog:
        work()
    timing = device_timing.begin(stream.value, False)
    started = time.monotonic_ns()
    if timing is None:
        raise ProbeError("gputrace could not record an event")
    work()
    device_timing.end(timing, outcomes.append)
    call("cuStreamSynchronize", stream)
    returned = time.monotonic_ns()
    if not device_timing.settle(time.monotonic() + 5):
        raise ProbeError("gputrace did not notice that the work had finished")
    if not isinstance(outcome := outcomes[0], Times):
        raise ProbeError(str(outcome or "gputrace could not read its events"))
    early_ns = returned - outcome.end_ns  # how long before the synchronise returned gputrace says that the work ended
    return {"gpu_ns": outcome.gpu_ns, "synchronised_ns": returned - started, "end_early_ns": early_ns}


def _rounds(call: _Program, stream: c_void_p, work: Callable[[], None], behind_backlog: bool) -> list[dict[str, int]]:
    """Time several rounds, and more while none agrees: a busy host can return late from many synchronises in a row."""

    def agrees(one: dict[str, int]) -> bool:
        missing_ns = 0 if behind_backlog else abs(one["synchronised_ns"] - one["gpu_ns"])
        return max(one["end_early_ns"], missing_ns) <= _UNDISTURBED_NS

    rounds = [_round(call, stream, work, behind_backlog) for _ in range(_ROUNDS // 2 if behind_backlog else _ROUNDS)]
    while len(rounds) < _MOST_ROUNDS and not any(map(agrees, rounds)):
        rounds.append(_round(call, stream, work, behind_backlog))
    return rounds


def _measure(call: _Program, ordinal: int) -> dict[str, Any]:
    context, stream = c_void_p(), c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
    with contextlib.ExitStack() as undo:
        undo.callback(call.library.cuDevicePrimaryCtxRelease_v2, ordinal)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(call.library.cuCtxPopCurrent_v2, byref(context))
        call("cuStreamCreate", byref(stream), 1)
        work = _make_work(call, stream)
        _round(call, stream, work, False)  # fills the pool of events
        return {"idle": _rounds(call, stream, work, False), "backlogged": _rounds(call, stream, work, True)}


def _health(ordinal: int) -> dict[str, Any]:
    """The fields of a reading that the device gives, or why it gives none."""
    try:
        reader = GpuReader(Driver().device_uuid(ordinal), f"cuda:{ordinal}", {})
    except NvmlUnavailable as error:
        return {"no_readings": str(error)}
    reader.read()  # a counter needs two
    reading = reader.read()
    reader.close()
    return {"readings": [field for field in READING_FIELDS if getattr(reading, field, None) is not None]}


def _say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def main() -> None:
    version, count = c_int(), c_int()
    try:
        call = _Program(ctypes.CDLL(SONAME))
        call("cuInit", 0)
        call("cuDriverGetVersion", byref(version))
        call("cuDeviceGetCount", byref(count))
    except OSError:
        return _say(absent=f"no CUDA driver ({SONAME}) was found")
    except ProbeError as error:
        if error.code in _NO_GPU:
            return _say(absent="the CUDA driver sees no device")
        return _say(name="CUDA driver", error=str(error))
    _say(version=f"{version.value // 1000}.{version.value % 1000 // 10}", count=count.value)
    for ordinal in range(count.value):
        name = ctypes.create_string_buffer(256)
        call.library.cuDeviceGetName(name, len(name), ordinal)
        label = f"cuda:{ordinal} ({name.value.decode(errors='replace')})"
        try:
            _say(name=label, **_measure(call, ordinal), **_health(ordinal))
        except ProbeError as error:
            _say(name=label, error=str(error))
    return None


if __name__ == "__main__":
    main()
