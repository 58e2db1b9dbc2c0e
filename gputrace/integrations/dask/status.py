"""The totals of a Dask cluster, as its scheduler sees them."""

from collections.abc import Iterable, Mapping
from time import monotonic_ns
from typing import Any

from gputrace.integrations.api import Status
from gputrace.integrations.dask.tasks import NAME


class _ClusterStatus(Status):
    def lines(self) -> tuple[str, str]:
        tasks, workers = super().lines()
        return f"[cluster] {tasks}", f"[cluster] {workers}"


class ClusterTotals:
    """The cluster's totals. A worker or a device counts only while it is there, so a restart costs no efficiency."""

    def __init__(self) -> None:
        self._processed = self._failed = self._succeeded = self._busy_ns = 0
        self._since_ns = self._counted_ns = monotonic_ns()
        self._threads = self._thread_ns = self._device_ns = 0
        self._device_busy_ns: dict[str, int] = {}  # by process
        self._joined_ns: dict[str, int] = {}  # by worker
        self._devices: dict[str, set[str]] = {}  # by worker

    def count(self, result: str, startstops: Iterable[Mapping[str, Any]]) -> None:
        self._processed += 1
        self._failed += result == "failed"
        self._succeeded += result == "ok"
        self._busy_ns += sum(int(1e9 * (s["stop"] - s["start"])) for s in startstops if s["action"] == "compute")

    def survey(self, workers: Mapping[str, Any]) -> None:
        """Count the workers. Call it whenever one comes or goes, and often between."""
        now = monotonic_ns()
        self._thread_ns += self._threads * (now - self._counted_ns)
        self._device_ns += len(self._all_devices()) * (now - self._counted_ns)
        self._counted_ns, self._threads = now, sum(worker.nthreads for worker in workers.values())
        self._joined_ns = {address: self._joined_ns.get(address, now) for address in workers}
        self._devices = {address: devices for address, devices in self._devices.items() if address in workers}
        for address, worker in workers.items():
            if use := worker.metrics.get(NAME):
                self.note_devices(address, use)

    def note_devices(self, address: str, use: Mapping[str, Any]) -> None:
        self._device_busy_ns[use["process"]] = max(use["busy_ns"], self._device_busy_ns.get(use["process"], 0))
        if address in self._joined_ns and (found := set(use["devices"]) - self._devices.get(address, set())):
            # A device is first seen when it has done work, but has been there since its worker joined.
            self._device_ns += len(found - self._all_devices()) * (self._counted_ns - self._joined_ns[address])
            self._devices.setdefault(address, set()).update(found)

    def _all_devices(self) -> set[str]:
        return {device for devices in self._devices.values() for device in devices}

    def status(self, pending: int, capacity: int | None) -> Status:
        elapsed_ns = max(1, self._counted_ns - self._since_ns)
        return _ClusterStatus(
            processed=self._processed,
            failed=self._failed,
            succeeded=self._succeeded,
            pending=pending,
            elapsed_ns=elapsed_ns,
            workers=self._thread_ns / elapsed_ns,
            executor_busy_ns=self._busy_ns,
            devices=self._device_ns / elapsed_ns,
            device_busy_ns=sum(self._device_busy_ns.values()),
            capacity=capacity,
        )
