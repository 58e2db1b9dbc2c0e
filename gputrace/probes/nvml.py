"""Read one GPU through NVIDIA's bindings for NVML. Every call releases the GIL, and may hang with a sick driver."""

import os
import time
from typing import Any

import pynvml

from gputrace.schema.record import Attributes, Record

# A list of processes takes milliseconds under a lock of the driver's, so it is renewed seldom. A process that comes or
# goes moves the memory in use by more than this, which brings the next list forward.
_LIST_EVERY_S, _LIST_AT_MOST_EVERY_S, _CONTEXT_BYTES = 10.0, 1.5, 64 << 20
# For each reason to throttle, the fields that count its nanoseconds and the bits that say it holds now. They are
# numbers because the older bindings have no names for them.
_THROTTLES = {"power": ((74,), 0x4), "heat": ((269, 270), 0x60), "hardware": ((271,), 0x88)}
_HARDWARE_SLOWDOWN, _HARDWARE_HEAT = 0x8, 0x40


class NvmlUnavailable(Exception):
    """NVML cannot start, or does not know the device."""


class GpuReader:
    """Makes the `device` records of one GPU or MIG instance. A figure that the device does not give is left out."""

    def __init__(self, uuid: str, name: str, resource: Attributes) -> None:
        self._uuid, self._name, self._resource = uuid, name, resource
        try:
            pynvml.nvmlInit()  # which counts its callers, so the program may start and end NVML as it likes
        except pynvml.NVMLError as error:
            raise NvmlUnavailable(str(error)) from None
        # CUDA does not say for certain which prefix a UUID has.
        bare = uuid.partition("-")[2]
        self._handle = _ask("HandleByUUID", f"GPU-{bare}") or _ask("HandleByUUID", f"MIG-{bare}")
        if not self._handle:
            self.close()
            raise NvmlUnavailable(f"it knows no device {uuid}")
        product = _ask("Name", self._handle)
        self._attributes = {"hw.model": product} if isinstance(product, str) else {}
        self._clock_max_mhz = _ask("MaxClockInfo", self._handle, pynvml.NVML_CLOCK_SM)
        self._read_ns: int | None = None
        self._counters_ns: dict[int, int] = {}
        self._processes: int | None = None
        self._listed_at, self._listed_bytes = -_LIST_EVERY_S, 0

    def read(self) -> Record | None:
        """A record that runs from the last one until now; or None if the device gave nothing, as when it is lost."""
        handle, now_ns = self._handle, time.time_ns()
        since_ns, self._read_ns = min(self._read_ns or now_ns, now_ns), now_ns
        rates, memory = _ask("UtilizationRates", handle), _ask("MemoryInfo", handle, pynvml.nvmlMemory_v2)
        figures: dict[str, Any] = {
            "utilization_percent": rates and min(rates.gpu, 100),
            "memory_used_bytes": memory and memory.used,
            "memory_total_bytes": memory and memory.total,
            "power_mw": _ask("PowerUsage", handle),
            "power_limit_mw": _ask("EnforcedPowerLimit", handle),
            "energy_mj": _ask("TotalEnergyConsumption", handle),
            "clock_mhz": _ask("ClockInfo", handle, pynvml.NVML_CLOCK_SM),
            **self._throttled_ns(now_ns - since_ns),
        }
        # All ones is NVML's other way to say that it has no figure.
        figures = {field: value for field, value in figures.items() if value is not None and value < 2**63}
        if not figures:
            return None
        ids = os.urandom(24).hex()
        return Record(
            trace_id=ids[:32],
            span_id=ids[32:],
            start_ns=since_ns,
            end_ns=now_ns,
            resource=self._resource,
            kind="device",
            device=self._name,
            device_uuid=self._uuid,
            attributes=self._attributes,
            clock_max_mhz=self._clock_max_mhz,
            device_processes=self._count_processes(figures.get("memory_used_bytes", 0)),
            **figures,
        )

    def _throttled_ns(self, length_ns: int) -> dict[str, int]:
        """The counters miss nothing between two readings. Where they are lacking, the bits stand for the whole time."""
        wanted = [field for fields, _ in _THROTTLES.values() for field in fields]
        values = _ask("FieldValues", self._handle, wanted) or ()
        before, self._counters_ns = self._counters_ns, {v.fieldId: v.value.ullVal for v in values if not v.nvmlReturn}
        gained = {field: max(0, total - before[field]) for field, total in self._counters_ns.items() if field in before}
        if (bits := _ask("CurrentClocksEventReasons", self._handle)) is None:
            bits = _ask("CurrentClocksThrottleReasons", self._handle)  # its name before driver 535
        if bits and bits & _HARDWARE_HEAT:  # which sets the general bit too
            bits &= ~_HARDWARE_SLOWDOWN
        found = {}
        for reason, (fields, mask) in _THROTTLES.items():
            counted = [gained[field] for field in fields if field in gained]
            if counted or bits is not None:
                time_ns = max(counted, default=0) or length_ns * bool((bits or 0) & mask)
                found[f"throttled_{reason}_ns"] = min(time_ns, length_ns)
        return found

    def _count_processes(self, used_bytes: int) -> int | None:
        has_moved = abs(used_bytes - self._listed_bytes) >= _CONTEXT_BYTES
        if (now := time.monotonic()) - self._listed_at >= (_LIST_AT_MOST_EVERY_S if has_moved else _LIST_EVERY_S):
            self._listed_at, self._listed_bytes = now, used_bytes
            # The reader's own process has a context, so an empty list means that a container hides them.
            self._processes = len(_ask("ComputeRunningProcesses_v3", self._handle) or ()) or None
        return self._processes

    def close(self) -> None:
        _call("nvmlShutdown")


def _ask(what: str, *arguments: object) -> Any:
    return _call(f"nvmlDeviceGet{what}", *arguments)


def _call(name: str, *arguments: object) -> Any:
    """The answer, or None if the device, the driver or the program's own release of the bindings has none."""
    try:
        return getattr(pynvml, name)(*arguments) if hasattr(pynvml, name) else None
    except pynvml.NVMLError:
        return None
