"""Push this process's metrics over OTLP. They are cumulative, so the next push makes up for one that fails.

They travel as spans do. The SDK's own senders draw from the program's `random`, and take a redirect for success.
"""

import os
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from gputrace.errors import ConfigError
from gputrace.metrics import encoding
from gputrace.metrics.series import Series
from gputrace.process import threads
from gputrace.process.networking import spawn_for_network
from gputrace.process.wakeup import Wakeup
from gputrace.schema.record import Attributes
from gputrace.settings import units
from gputrace.settings.table import Settings

_INTERVAL = "OTEL_METRIC_EXPORT_INTERVAL"
_DEFAULT_INTERVAL_S = 10.0  # a rate over a minute needs several points, which the SDK's 60 s would not give


def _interval_s() -> float:
    text = os.environ.get(_INTERVAL, "").strip()
    try:
        return units.positive_duration(f"{text}ms" if text[-1].isdigit() else text) if text else _DEFAULT_INTERVAL_S
    except ValueError:
        raise ConfigError(f"{_INTERVAL} is {text!r}, but it must be a number of milliseconds above 0.") from None


def _open_sender(settings: Settings) -> Any:
    """To the endpoint that the variables name; failing that, to the collector that gets the spans."""
    scheme, address = "otlp", ""
    for target in reversed(settings.export):
        if isinstance(target, str) and target.partition(":")[0] in ("otlp", "otlp-grpc"):
            scheme, _, address = target.partition(":")
    if any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip() for name in ("METRICS_ENDPOINT", "ENDPOINT")):
        scheme, address = "otlp" if address else scheme, ""
    for entry in entry_points(group="gputrace.exporters", name=scheme):
        return entry.load()(address.strip().replace("/v1/traces", "/v1/metrics"), settings, "metrics")
    raise ConfigError("metrics=otlp needs gputrace to be installed in the program's own environment.")


class Pusher:
    def __init__(self, settings: Settings, resource: Attributes, snapshot: Callable[[], Series]) -> None:
        self._interval_s = _interval_s()
        self._sender = _open_sender(settings)
        self._snapshot = snapshot
        # Prometheus tells processes apart by this attribute alone. Workers inherit a given one, so it is extended.
        given, own = resource.get("service.instance.id"), f"{os.getpid()}-{os.urandom(4).hex()}"
        self._resource = {**resource, "service.instance.id": f"{given}-{own}" if given else own}
        self._start_ns = time.time_ns()
        self._delivered: Series = {}
        self._asked = self._answered = 0  # flushes
        self._failing = self._closed = False
        self._wakeup = Wakeup()
        self._has_thread = spawn_for_network(self._run)

    def _run(self) -> None:
        while not self._closed:
            rang = self._wakeup.wait(self._interval_s)
            asked = self._asked
            try:
                if not self._closed:
                    self._push(only_news=rang)
            except Exception:
                threads.report_fault()
            self._answered = asked
        self._sender.close()

    def _push(self, *, only_news: bool) -> None:
        series = self._snapshot()
        if not series or (only_news and series == self._delivered):
            return
        body = encoding.request(series, self._resource, self._start_ns, time.time_ns())
        reason = self._sender.send_request(body).reason
        if not reason:
            self._delivered = series
        elif not self._failing:
            threads.warn("metrics", f"metrics were not delivered to {self._sender.name}: {reason}", every_s=60)
        self._failing = bool(reason)

    def flush(self, deadline: float) -> None:
        if self._closed:
            return
        if not self._has_thread:
            self._sender.deadline = deadline
            self._push(only_news=True)
            return
        self._asked = asked = self._asked + 1
        self._wakeup.wake()
        while self._answered < asked and (left := deadline - time.monotonic()) > 0:
            threads.pause(min(left, 0.002))

    def close(self, deadline: float) -> None:
        self.flush(deadline)
        if not self._closed and self._answered < self._asked:
            threads.warn("metrics", f"the last metrics were not delivered to {self._sender.name} in time")
        self._closed = True
        self._wakeup.wake()

    def forget(self) -> None:
        self._closed = True
