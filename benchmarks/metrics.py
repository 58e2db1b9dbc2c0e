"""CPU time that metrics cost, beside the SDK's instruments and its Prometheus exporter. Target: 5 µs a task."""

import random
import sys
import time

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from gputrace.metrics import otlp, scrape_page
from gputrace.metrics.exemplars import ExemplarPicker
from gputrace.metrics.totals import Totals
from gputrace.schema.metrics import DURATION_BOUNDS_NS
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES, Record

TARGET_US = 5
MODELS = 50
PHASES = (*HOST_PHASES, *STREAM_PHASES)


def cpu_s(work):
    """The least of five runs."""
    times = []
    for _ in range(5):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def task(number):
    times = {f"{phase}_ns": random.randrange(10**4, 10**8) for phase in PHASES}
    labels = {"model": f"model-{number % MODELS}", "action": "infer", "device": "cuda:0", "blocker_model": "big"}
    return Record("", "", 0, 10**8, batch_size=4, gpu_share_ns=10**6, blocker_ns=10**6, **labels, **times)


def with_the_sdk(tasks):
    """The count and the seven durations alone, which is less than gputrace keeps."""
    meter = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False).get_meter("benchmark")
    count = meter.create_counter("tasks")
    durations = meter.create_histogram("duration", explicit_bucket_boundaries_advisory=DURATION_BOUNDS_NS)

    def record():
        for task, _ in tasks:
            labels = {"model": task.model, "action": task.action}
            count.add(1, labels)
            for phase in ("total", *PHASES):
                durations.record(getattr(task, f"{phase}_ns"), labels | {"phase": phase})

    return record


def sdk_scrape_ms(series):
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from prometheus_client import CollectorRegistry, generate_latest
    except ImportError:
        return "not installed"
    registry = CollectorRegistry()
    reader = PrometheusMetricReader(registry=registry, scope_info_enabled=False)
    reader._collector._callback = lambda: reader._receive_metrics(otlp.metrics_data(series, {}, 0, 1))
    return f"{cpu_s(lambda: generate_latest(registry)) * 1e3:.0f} ms"


def main():
    random.seed(0)
    tasks = [(task(number), 1000) for number in range(20_000)]
    totals = Totals("benchmark")
    ours_us = cpu_s(lambda: totals.observe(tasks)) / len(tasks) * 1e6
    picker, records = ExemplarPicker(totals), [record for record, _ in tasks]
    exemplar_us = cpu_s(lambda: picker.note(records)) / len(tasks) * 1e6
    sdk_us = cpu_s(with_the_sdk(tasks[:2000])) / 2000 * 1e6
    series = totals.snapshot({}, {}, {})
    scrape_ms = cpu_s(lambda: scrape_page.render(series, {})) * 1e3
    push_ms = cpu_s(lambda: otlp.request(series, {}, 0, 1)) * 1e3
    print(f"counting a task with every phase: {ours_us:.1f} µs (target {TARGET_US}); the SDK: {sdk_us:.0f} µs")
    print(f"keeping an exported task as an exemplar: {exemplar_us:.2f} µs")
    print(f"the page for {MODELS} models: {scrape_ms:.0f} ms; the SDK's exporter: {sdk_scrape_ms(series)}")
    print(f"an OTLP request for {MODELS} models: {push_ms:.0f} ms")
    return int(ours_us > TARGET_US)


if __name__ == "__main__":
    sys.exit(main())
