"""Every panel that reads spans gives the whole workload's figures, from a sample of it, on a real cluster."""

import time

import pytest

import gputrace
from gputrace.exporters.elasticsearch import ElasticsearchExporter
from gputrace.settings import Settings

from support import known_workload, panel_queries, servers
from support.panel_queries import INTERVAL_S

MS = 10**6
EMBED, RERANK, TOKENIZE = "infer embed", "infer rerank", "tokenize"
products = pytest.mark.parametrize("product", [panel_queries.grafana, panel_queries.kibana])


def numbered(rows, unit=1):
    return {(*keys, number): value * unit for keys, values in rows.items() for number, value in enumerate(values)}


def expected(mean_unit):
    return {
        "Throughput": numbered({(EMBED,): [400], (RERANK,): [100], (TOKENIZE,): [20]}, 1 / INTERVAL_S),
        "Failures": numbered({(TOKENIZE,): [5]}, 1 / INTERVAL_S),
        "Latency": numbered({(EMBED,): [2.4, 41.2, 41.2], (RERANK,): [40] * 3, (TOKENIZE,): [6] * 3}, MS),
        "Time by phase": numbered({(): [2432, 140, 820, 3240]}, mean_unit / 520),
        "Queue wait": numbered({(EMBED,): [1.2, 40], (RERANK,): [4, 4]}, MS),
        "Who waited behind whom": numbered(
            {(EMBED, "rerank", "infer"): [1520], (RERANK, "(none)", TOKENIZE): [300]}, MS
        ),
        "Device time by model": numbered({("embed",): [52], ("rerank",): [3200]}, MS / INTERVAL_S),
        "Time on the stream": numbered({(): [280, 3520]}, mean_unit / 500),
        "Batch size": {(EMBED, 0): 7.4},
        "Telemetry lost": {("buffer", 0): 12},
    }


@pytest.fixture(scope="module")
def recording(opensearch_url):
    service = servers.unique_service()
    records = known_workload.sampled(service, time.time_ns())
    neighbour = known_workload.sampled(servers.unique_service(), time.time_ns())
    exporter = ElasticsearchExporter(opensearch_url, Settings(phase_spans=True))
    assert not exporter.send(exporter.encode(records + neighbour)).reason
    exporter.close()
    servers.call("POST", f"{opensearch_url}/traces-gputrace-default/_refresh")
    return service, records[-1]


@products
def test_every_panel_gives_the_figures_of_the_whole_workload(opensearch_url, recording, product):
    service, slowest = recording
    panels = product(opensearch_url, service=service)
    ranking = panels.pop("Slowest requests")
    wanted = expected(mean_unit=MS if product is panel_queries.grafana else 1)
    assert panels == {title: pytest.approx(figures, rel=1e-6) for title, figures in wanted.items()}
    row = numbered({(slowest.trace_id, slowest.span_id, EMBED): [901.2, 900, 0.1, 0.5, 0.6, 0.2, 0.8]}, MS)
    assert dict(list(ranking.items())[:7]) == pytest.approx(row)
    assert sorted(total for key, total in ranking.items() if key[-1] == 0) == [41_200_000] * 19 + [901_200_000]


@products
def test_the_filters_narrow_the_panels(opensearch_url, recording, product):
    by_model = product(opensearch_url, service=recording[0], model="rerank")
    assert by_model["Throughput"] == pytest.approx({(RERANK, 0): 100 / INTERVAL_S})
    by_action = product(opensearch_url, service=recording[0], action="tokenize")
    assert {key[0] for title in ("Throughput", "Failures", "Latency") for key in by_action[title]} == {TOKENIZE}
    assert by_action["Who waited behind whom"] == {}


@products
def test_a_sampled_programs_failures_are_exact_and_its_throughput_is_estimated(opensearch_url, monkeypatch, product):
    monkeypatch.setenv("OTEL_SERVICE_NAME", service := servers.unique_service())
    monkeypatch.setattr(panel_queries, "INTERVAL_S", interval := 10**6)
    gputrace.configure(export=f"elasticsearch:{opensearch_url}", sample_rate="25%")
    for number in range(4000):
        with gputrace.trace(action="parse") as task:
            if number % 100 == 0:
                task.fail(ValueError())
    assert gputrace.flush(120)
    servers.call("POST", f"{opensearch_url}/traces-gputrace-default/_refresh")
    panels = product(opensearch_url, service=service)
    assert panels["Failures"]["parse", 0] * interval == pytest.approx(40)
    assert panels["Throughput"]["parse", 0] * interval == pytest.approx(4000, abs=700)  # six standard deviations
