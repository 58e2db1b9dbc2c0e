"""The part of the Dask plugin that runs in the scheduler, which alone knows when a task is ready or is lost."""

import logging
import pickle
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from time import monotonic, monotonic_ns
from typing import Any

from distributed import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from gputrace.integrations import api
from gputrace.integrations.dask.tasks import NAME, AttemptDetails
from gputrace.integrations.dask.worker import NOTE_VERSION, WorkerRecorder, configure_process

_MOST_LINKS = 128
_TICK_MS = 250
_OWN_SETTINGS = ("stats_interval", "capacity")
_KILLED = api.Failure("distributed.scheduler.KilledWorker", "too many workers died while they had this task", "")


@dataclass(slots=True)
class _Attempt:
    random_ids: int
    ready_ns: int
    after: tuple[int, ...] = ()
    worker: tuple[str, str] | None = None
    is_open: bool = True


class _ClusterTotals:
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

    def status(self, pending: int, capacity: int | None) -> api.Status:
        elapsed_ns = max(1, self._counted_ns - self._since_ns)
        return api.Status(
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


class SchedulerRecorder(SchedulerPlugin):  # type: ignore[misc]
    """The plugin that gives each attempt its ids and its time of readiness, and records those whose worker died."""

    name = NAME

    def __init__(self) -> None:
        self._own_settings: dict[str, Any] = {}

    async def start(self, scheduler: Any) -> None:
        if isinstance(older := scheduler.plugins.get(NAME), SchedulerRecorder) and older is not self:
            older._stop()
            scheduler.remove_plugin(NAME)
        self._scheduler, self._clock, self._totals = scheduler, api.clock_name(), _ClusterTotals()
        self._attempts: dict[Any, _Attempt] = {}  # the latest at each key
        self._pending = 0
        self._lately_finished: dict[str, deque[float]] = {}
        self._logged_at = monotonic()
        self._totals.survey(scheduler.workers)
        # No public hook comes before a task is sent to its worker.
        scheduler._task_to_msg = self._message_for
        self._ticker = PeriodicCallback(self._tick, _TICK_MS)
        self._ticker.start()

    async def before_close(self) -> None:
        if hasattr(self, "_ticker"):
            self._totals.survey(self._scheduler.workers)
            if self._setting("stats_interval"):
                self._log_status()
            self._ticker.stop()

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._totals.survey(scheduler.workers)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self._totals.survey(scheduler.workers)
        self._lately_finished.pop(worker, None)

    def log_event(self, topic: str, msg: Any) -> None:
        if not isinstance(msg, dict):
            return
        if topic == NAME:  # a worker is closing, and has flushed
            self._lately_finished.pop(msg["worker"], None)
            self._totals.note_devices(msg["worker"], msg)
        elif topic == "all" and msg.get("action") == "remove-worker" and not msg.get("expected"):
            self._warn_of_loss(msg["worker"])

    def _warn_of_loss(self, address: str) -> None:
        since = monotonic() - self._setting("flush_interval")
        if api.is_on() and (at_risk := sum(at >= since for at in self._lately_finished.get(address, ()))):
            message = f"the Dask worker {address} died, and may not have written the last {at_risk:,} of its tasks"
            api.log(logging.WARNING, message)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        attempt = self._attempts.get(key)
        if finish in ("queued", "no-worker"):
            self._open_attempt(key)
        elif finish != "processing" and attempt is not None and attempt.is_open:
            attempt.is_open = False
            self._pending -= 1
            if attempt.worker is not None:
                self._end(key, attempt, finish, kwargs.get("startstops") or ())
        if finish == "forgotten":
            self._attempts.pop(key, None)

    def _open_attempt(self, key: Any) -> _Attempt:
        attempt = self._attempts.get(key)
        if attempt is None or not attempt.is_open:
            attempt = self._attempts[key] = _Attempt(api.draw_random_ids(192), monotonic_ns())
            self._pending += 1
        return attempt

    def _message_for(self, task: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        message: dict[str, Any] = type(self._scheduler)._task_to_msg(self._scheduler, task, *args, **kwargs)
        try:
            attempt = self._open_attempt(task.key)  # it is open already if it was queued, or has been stolen
            attempt.worker = (str(task.processing_on.name), task.processing_on.address)
            earlier = (self._attempts.get(other.key) for other in task.dependencies)
            attempt.after = tuple(islice((other.random_ids for other in earlier if other is not None), _MOST_LINKS))
            note = {
                "version": NOTE_VERSION,
                "bits": f"{attempt.random_ids:x}",
                "after": [f"{random_ids:x}" for random_ids in attempt.after],
                "clock": self._clock,
                "ready_ns": attempt.ready_ns,
                "waited_ns": monotonic_ns() - attempt.ready_ns,
            }
            message["annotations"] = {**message["annotations"], NAME: note}
        except Exception:
            api.report_fault()
        return message

    def _end(self, key: Any, attempt: _Attempt, finish: str, startstops: Any) -> None:
        assert attempt.worker is not None
        address = attempt.worker[1]
        if finish != "memory" and address not in self._scheduler.workers:
            self._totals.count("failed" if finish == "erred" else "abandoned", ())
            self._record_lost(key, attempt, is_final=finish == "erred")
        elif finish in ("memory", "erred"):
            self._totals.count("ok" if finish == "memory" else "failed", startstops)
            self._lately_finished.setdefault(address, deque()).append(monotonic())
        attempt.after = ()

    def _record_lost(self, key: Any, attempt: _Attempt, is_final: bool) -> None:
        """Record an attempt whose worker died. If the worker did write it, the two spans have the same ids."""
        if not api.is_on():
            return
        details = AttemptDetails.for_key(key, self._scheduler.tasks[key].annotations)
        span = details._replace(
            random_ids=attempt.random_ids, after=attempt.after, enqueued_ns=attempt.ready_ns, worker=attempt.worker
        ).start()
        if is_final:
            span.note_result("failed", _KILLED)
        span.abandon()

    def _tick(self) -> None:
        if self._scheduler.plugins.get(NAME) is not self:  # Dask does not tell a plugin that it was unregistered
            self._stop()
            return
        self._totals.survey(self._scheduler.workers)
        now = monotonic()
        for times in self._lately_finished.values():
            while times and times[0] < now - self._setting("flush_interval"):
                times.popleft()
        if (interval := self._setting("stats_interval")) and now - self._logged_at >= interval:
            self._logged_at = now
            self._log_status()

    def _log_status(self) -> None:
        self._totals.status(self._pending, self._setting("capacity")).log("[cluster] ")

    def _setting(self, name: str) -> Any:
        return self._own_settings.get(name, getattr(api.settings_in_force(), name))

    def _stop(self) -> None:
        self._ticker.stop()
        if vars(self._scheduler).get("_task_to_msg") == self._message_for:
            del self._scheduler._task_to_msg


class Plugin(SchedulerRecorder):
    """Trace every task of a cluster, on its present and future workers: `client.register_plugin(Plugin(...))`.

    The keywords are settings, and are added to those that this process gave to `gputrace.configure`. The scheduler and
    the workers are configured with them, except `stats_interval` and `capacity`, which are for the cluster as a whole.
    """

    def __init__(self, **settings: object) -> None:
        self._settings = api.portable_settings(settings)
        self._own_settings = {name: self._settings.pop(name) for name in _OWN_SETTINGS if name in self._settings}

    async def start(self, scheduler: Any) -> None:
        configure_process(self._settings)
        recorder = pickle.dumps(WorkerRecorder(self._settings))
        replies = await scheduler.register_worker_plugin(None, recorder, NAME, idempotent=False)
        for address, reply in replies.items():
            if reply["status"] != "OK":
                raise RuntimeError(f"gputrace could not start on the worker {address}: {reply['exception_text']}")
        await super().start(scheduler)
