"""The part of the Dask plugin that runs in each worker."""

import os
import threading
from collections.abc import Mapping
from time import monotonic_ns
from typing import Any

from distributed import WorkerPlugin

from gputrace.integrations.api import clock_name, runtime
from gputrace.integrations.dask.tasks import NAME, AttemptDetails, TracedSpec

NOTE_VERSION = 1  # of what the scheduler sends with a task


def configure_process(settings: Mapping[str, Any]) -> None:
    if not settings:
        return
    # A local cluster's scheduler has a thread of its own, where SIGTERM cannot be watched.
    quiet = runtime.pipeline is None and threading.current_thread() is not threading.main_thread()
    runtime.configure({"flush_on_sigterm": False, **settings} if quiet else dict(settings))


class WorkerRecorder(WorkerPlugin):  # type: ignore[misc]
    """The plugin that wraps each task that its worker is about to run."""

    name = NAME

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings

    def setup(self, worker: Any) -> None:
        configure_process(self._settings)
        self._worker, self._clock = worker, clock_name()
        worker.metrics[NAME] = self._device_use

    def teardown(self, worker: Any) -> None:
        worker.metrics.pop(NAME, None)
        if (pipeline := runtime.pipeline) is not None:  # its nanny may not wait for the process to exit
            runtime.flush(pipeline.settings.exit_timeout)
            worker.log_event(NAME, self._device_use(worker))

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish not in ("waiting", "executing") or (task := self._worker.state.tasks.get(key)) is None:
            return
        now = monotonic_ns()
        note = (task.annotations or {}).get(NAME)
        if not isinstance(note, dict) or note.get("version") != NOTE_VERSION:
            note = {}
        note.setdefault("received_ns", now)
        if finish == "waiting" or not callable(task.run_spec):
            return
        details = AttemptDetails.for_key(key, task.annotations)
        if "bits" in note:
            # Another host's clock says nothing here, but the length of the wait there does.
            enqueued_ns = note["ready_ns"] if note["clock"] == self._clock else note["received_ns"] - note["waited_ns"]
            after = tuple([int(random_ids, 16) for random_ids in note["after"]])
            details = details._replace(random_ids=int(note["bits"], 16), after=after, enqueued_ns=min(enqueued_ns, now))
        spec = task.run_spec.spec if isinstance(task.run_spec, TracedSpec) else task.run_spec
        worker = (str(self._worker.name), self._worker.address)
        task.run_spec = TracedSpec(spec, details._replace(dequeued_ns=now, worker=worker))

    def _device_use(self, worker: Any) -> dict[str, Any]:
        """The device time of the process, which several workers may share. It goes with each heartbeat."""
        pipeline = runtime.pipeline
        busy_ns, devices = (0, []) if pipeline is None else pipeline.processor.statistics.device_use()
        return {"process": f"{self._clock}/{os.getpid()}", "busy_ns": busy_ns, "devices": devices}
