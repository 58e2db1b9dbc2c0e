"""A real Prometheus scrapes a known workload, and every panel's query gives its figures."""

import os
import re
import time

import pytest

from gputrace.metrics.prometheus import PrometheusMetrics
from gputrace.settings import Settings

from support import known_workload, panel_queries, servers
from support.waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("prometheus"), pytest.mark.timeout(400)]

EMBED, RERANK, TOKENIZE = "embed infer", "rerank infer", "(none) tokenize"
_LABELS = ("model", "action", "blocker_model", "blocker_action", "destination")


@pytest.fixture(scope="module")
def scraped():
    """A function that runs the panels over a window in which the workload ran once, and that window in seconds."""
    service, lost = servers.unique_service(), {"otlp": 0}
    address = os.environ.get("GPUTRACE_TEST_SCRAPE_ADDRESS") or f"127.0.0.1:{servers.free_ports(1)[0]}"
    if servers.given("PROMETHEUS") and "GPUTRACE_TEST_SCRAPE_ADDRESS" not in os.environ:
        pytest.skip("GPUTRACE_TEST_SCRAPE_ADDRESS must name the HOST:PORT that this Prometheus scrapes")
    settings, depths = Settings(metrics=f"prometheus:{address}"), {("embed", "infer"): 3}
    metrics = PrometheusMetrics(settings, {"service.name": service}, lambda: (depths, lost))
    tasks = [(task, task.exec_ns) for task in known_workload.every_task(service, 0)]
    try:
        with servers.prometheus([address]) as url:

            def ask(query, **more):
                return servers.call("GET", f"{url}/api/v1/query", fields={"query": query} | more)["data"]["result"]

            def scrape_of(failures):
                found = ask(f'gputrace_tasks_total{{service_name="{service}", gputrace_result="failed"}}[10m]')
                time.sleep(0.1)
                return next((at for series in found for at, count in series["values"] if count == str(failures)), None)

            metrics.observe(tasks)  # a rate starts from a series' first sample
            start = wait_until(lambda: scrape_of(5), 150)
            lost["otlp"] = 12
            metrics.observe(tasks)
            end = wait_until(lambda: scrape_of(10), 150)
            window_ms = round((end - start) * 1000) + 1

            def panels(**chosen):
                found = {}
                for panel in panel_queries.grafana_dashboard("prometheus", str, {"service": service} | chosen):
                    figures = found[panel["title"]] = {}
                    for target in panel["targets"]:
                        query = re.sub(r"\$__(rate_interval|range)", f"{window_ms}ms", target["expr"])
                        for series in ask(query, time=end):
                            figures[_name(target, series["metric"])] = float(series["value"][1])
                return found

            yield panels, end - start
    finally:
        metrics.close(time.monotonic() + 10)


def _name(target, labels):
    if "legendFormat" in target:
        return re.sub(r"{{(\w+)}}", lambda match: labels[match[1]], target["legendFormat"])
    return " ".join(labels[f"gputrace_{name}"] for name in _LABELS if f"gputrace_{name}" in labels)


def scaled(figures, unit):
    return {name: value * unit for name, value in figures.items()}


def within(low_ms, high_ms, share):
    """Prometheus puts a percentile this far into the bucket that holds it."""
    return (low_ms + (high_ms - low_ms) * share) / 1000


def test_every_panel_gives_the_figures_of_the_workload(scraped):
    panels, seconds = scraped
    slow = {50: within(2, 3, 200 / 360), 95: within(30, 50, 0.5), 99: within(30, 50, 0.9)}
    latency = {f"{EMBED} p{rank}": value for rank, value in slow.items()}
    for name, bucket in ((RERANK, (30, 50)), (TOKENIZE, (5, 7.5))):
        latency |= {f"{name} p{rank}": within(*bucket, rank / 100) for rank in slow}
    expected = {
        "Throughput": scaled({EMBED: 400, RERANK: 100, TOKENIZE: 20}, 1 / seconds),
        "Failures": {EMBED: 0, RERANK: 0, TOKENIZE: 5 / seconds},
        "Latency": latency,
        "Time by phase": scaled({"queue": 2.432, "prepare": 0.14, "exec": 0.82, "async": 3.24}, 1 / 520),
        "Queue wait": {
            f"{EMBED} p50": within(1, 1.5, 200 / 360),
            f"{EMBED} p99": within(30, 50, 0.9),
            f"{RERANK} p50": within(3, 5, 0.5),
            f"{RERANK} p99": within(3, 5, 0.99),
        },
        "Who waited behind whom": {f"{EMBED} {RERANK}": 1.52, f"{RERANK} {TOKENIZE}": 0.3},
        "Device time by model": scaled({"embed": 0.052, "rerank": 3.2}, 1 / seconds),
        "Time on the stream": scaled({"gpu_wait": 0.28, "gpu": 3.52}, 1 / 500),
        "Queue depth": {EMBED: 3, RERANK: 0, TOKENIZE: 0},
        "Busy executors": scaled({EMBED: 0.2, RERANK: 0.5, TOKENIZE: 0.12}, 1 / seconds),
        "Batch size": {EMBED: 7.4},
        "Telemetry lost": {"otlp": 12 / seconds},
        "Slowest requests": {name: latency[f"{name} p99"] for name in (EMBED, RERANK, TOKENIZE)},
        **{title: {} for title in ("HTTP requests", "HTTP latency", "Time by cause")},
    }
    assert panels() == {title: pytest.approx(figures, rel=0.01) for title, figures in expected.items()}


def test_the_filters_narrow_the_panels_but_hide_no_loss(scraped):
    panels, _ = scraped
    assert set(panels(model="rerank")["Throughput"]) == {RERANK}
    by_action = panels(action="tokenize")
    assert (set(by_action["Throughput"]), set(by_action["Telemetry lost"])) == ({TOKENIZE}, {"otlp"})
