"""Every panel that reads spans gives the whole workload's figures, from a sample of it, on a real cluster."""

import dataclasses
import json
import time
from types import SimpleNamespace
from unittest.mock import ANY
from urllib.parse import parse_qs, urlsplit

import pytest

import gputrace
from gputrace.exporters.elasticsearch import ElasticsearchExporter, index_template
from gputrace.settings import Settings

from support import every_field, known_workload, panel_queries, servers
from support.known_workload import BURSTS, INTERVAL_S, INTERVALS, MS, OUTAGE, STALL, WHERE
from support.panel_queries import GENERATED, Period
from support.paths import ROOT

EMBED, RERANK, TOKENIZE, GENERATE = "infer embed", "infer rerank", "tokenize", "generate llm"
GET, STALLED, GPU = "GET /embed", "GET /tokenize", "GPU-llm"
products = pytest.mark.parametrize("product", [panel_queries.grafana, panel_queries.kibana])


def line(usual, *, burst=None, stall=None, outage=None, unit=1):
    """A value of the host `web` for each interval."""
    special = dict.fromkeys(BURSTS, burst) | {STALL: stall}
    values = [usual if special.get(at) is None else special[at] for at in range(INTERVALS)]
    values = [outage if at in OUTAGE else value for at, value in enumerate(values)]
    return [value and pytest.approx(value * unit) for value in values]


def rate(usual, unit=1, **special):
    return line(usual, outage=0, unit=unit / INTERVAL_S, **special)


def steady(usual, stall=None):
    """A value of another host for each interval."""
    return pytest.approx([usual if at != STALL or stall is None else stall for at in range(INTERVALS)], rel=1e-6)


def only_in_the_stall(value):
    return [value if at == STALL else None for at in range(INTERVALS)]


def mean_phase(total_ms, in_tokenize_ms=0, in_stall_ms=0):
    """Over the 100 tasks of an interval, and the 20 more of a burst or the one of the stall."""
    burst, stall = (total_ms + 20 * in_tokenize_ms) / 120, (total_ms + in_tokenize_ms + in_stall_ms) / 101
    return line(total_ms / 100, burst=burst, stall=stall, unit=MS)


def ranks(name, **values_ms):
    return {f"{name} {rank}": line(ms, unit=MS) for rank, ms in values_ms.items()}


def table(columns, *rows):
    return [dict(zip(columns.split(", "), row, strict=True)) for row in rows]


def export(url, records, **settings):
    exporter = ElasticsearchExporter(url, Settings(**settings))
    assert not exporter.send(exporter.encode(records)).reason
    exporter.close()
    servers.call("POST", f"{url}/traces-gputrace-*/_refresh")


@pytest.fixture(scope="module")
def stored(opensearch_url):
    service, start_s = servers.unique_service(), int(time.time()) // INTERVAL_S * INTERVAL_S - 600
    records = known_workload.sampled(known_workload.whole(service, start_s * 10**9))
    neighbour = [
        dataclasses.replace(r, span_id=r.span_id[::-1], resource={"service.name": "other"}) for r in records[:99]
    ]
    export(opensearch_url, records[300:] + neighbour)
    export(opensearch_url, records[:300], phase_spans=True)
    period = Period(start_s, INTERVALS, INTERVAL_S)

    def panels(product, *titles, **chosen):
        return product(opensearch_url, period, titles, service=service, **chosen)

    slow = {record.kind: record for record in records if record.total_ns >= 4000 * MS}
    return SimpleNamespace(panels=panels, period=period, service=service, **slow)


def of_requests(stored):
    queued = (GET, "queue", "rerank/infer", WHERE)
    compiled = (STALLED, "compile", "forward", "(none)")
    return {
        "Requests": {GET: rate(40, burst=60), STALLED: rate(0, stall=1)},
        "Failed requests": {GET: rate(0, burst=20)},
        "Request latency": ranks(GET, p50=4, p99=45)
        | {f"{STALLED} p{rank}": only_in_the_stall(39_506 * MS) for rank in (50, 99)},
        "Time by cause": {"queue": rate(8 * 38, MS), "compile": rate(0, MS, stall=39_500)},
        "Why requests were slow": table(
            "Request, Cause, Of, Where, Time, Longest",
            (*compiled, 39_500 * MS, 39_500 * MS),
            (*queued, 20 * 8 * 38 * MS, 38 * MS),
        ),
        "Slowest requests": table(
            "Trace, Request, Cause, Of, Where, Total, Cause's time",
            (stored.request.trace_id, *compiled, 39_506 * MS, 39_500 * MS),
            *[(ANY, *queued, 45 * MS, 38 * MS)] * 19,
        ),
    }


def of_tasks(stored):
    return {
        "Throughput": {EMBED: rate(80), RERANK: rate(10), TOKENIZE: rate(10, burst=30, stall=11)},
        "Failures": {TOKENIZE: rate(0, burst=20)},
        "Latency": ranks(EMBED, p50=2.4, p95=41.2, p99=41.2)
        | ranks(RERANK, p50=40, p95=40, p99=40)
        | ranks(TOKENIZE, p50=6)
        | {f"{TOKENIZE} p{rank}": line(6, stall=39_506, unit=MS) for rank in (95, 99)},
        "Time by phase": {
            "queue": mean_phase(64 * 1.2 + 16 * 40 + 10 * 4, in_stall_ms=39_500),
            "prepare": mean_phase(80 * 0.1 + 10 * 1),
            "exec": mean_phase(80 * 0.5 + 10 * 5 + 10 * 6, in_tokenize_ms=6),
            "async": mean_phase(80 * 0.6 + 10 * 30),
        },
        "Queue wait": ranks(EMBED, p50=1.2, p99=40)
        | ranks(RERANK, p50=4, p99=4)
        | {f"{TOKENIZE} p{rank}": only_in_the_stall(39_500 * MS) for rank in (50, 99)},
        "Who waited behind whom": table(
            "Task, Behind model, Behind action, Waited",
            (TOKENIZE, "loader", "(none)", 39_500 * MS),
            (EMBED, "rerank", "infer", 20 * 16 * 38 * MS),
            (RERANK, "(none)", TOKENIZE, 20 * 10 * 3 * MS),
        ),
        "Device time by model": {"embed": rate(64 * 0.1 + 16 * 0.4, MS), "rerank": rate(320, MS)},
        "Time on the stream": {"gpu_wait": line(36 / 90, unit=MS), "gpu": line(384 / 90, unit=MS)},
        "Batch size": {EMBED: line(6.8)},
        "Telemetry lost": {"overflow": line(0, burst=12, outage=0)},
        "Slowest tasks": table(
            "Trace, Task, total, queue, prepare, exec, async, gpu_wait, gpu",
            (stored.task.trace_id, TOKENIZE, 39_506 * MS, 39_500 * MS, None, 6 * MS, None, None, None),
            *[(ANY, EMBED, *(round(ms * MS) for ms in (41.2, 40, 0.1, 0.5, 0.6, 0.2, 0.8)))] * 19,
        ),
    }


def of_the_rest(stored):
    seen_ms = stored.open.end_ns // MS
    return {
        "Stuck work": table(
            "Trace, Host, Work, Stuck on, Phase, Where, Last seen, Age then, Most alike",
            ("1" * 32, "web", "loader", "host", "exec", "app.py:7 in load", seen_ms, 35_000 * MS, 1),
        ),
        "Waiting behind it": table(
            "Trace, Host, Work, Phase, Last seen, Age then, Most waiting",
            ("2" * 32, "web", TOKENIZE, "queue", seen_ms, 35_000 * MS, 19),
        ),
        "Time to first token": {f"{GENERATE} p{rank}": steady(300 * MS) for rank in (50, 99)},
        "Longest gap between tokens": {GENERATE: steady(900 * MS)},
        "Output tokens": {GENERATE: steady(80.8)},
        "Iteration size": {"step llm": steady(5)},
        "Longest stalls": table(
            "Trace, Task, Longest gap, First token, Total, Tokens",
            *[(ANY, GENERATE, 900 * MS, 300 * MS, 3180 * MS, 101)] * 20,
        ),
        "Step time": {"train p50": steady(400 * MS), "train p99": steady(400 * MS, 4000 * MS)},
        "Step time by cause": {"data": steady(1200 * MS), "checkpoint": steady(0, 400 * MS)},
        "Slowest steps": table(
            "Trace, Loop, Cause, Of, Where, Total, Cause's time, Step, Rank",
            (stored.step.trace_id, "train", "checkpoint", "(none)", "train.py:9 in save", 4000 * MS, 4000 * MS, 77, 1),
            *[(ANY, "train", "data", "(none)", "(none)", 400 * MS, 300 * MS, 1, ANY)] * 19,
        ),
        "GPU utilisation": {GPU: steady(80)},
        "GPU memory": {f"{GPU} used": steady(30e9), f"{GPU} size": steady(80e9)},
        "Throttling": {f"{GPU} power": steady(0), f"{GPU} heat": steady(0, 0.25), f"{GPU} hardware": steady(0)},
        "Clock": {GPU: steady(1400)},
        "Power": {GPU: steady(350_000)},
        "Processes on the GPU": {GPU: steady(2)},
    }


@products
def test_every_panel_gives_the_figures_of_the_whole_workload(stored, product):
    of_web, others = of_requests(stored) | of_tasks(stored), of_the_rest(stored)
    found = stored.panels(product, *of_web, host="web") | stored.panels(product, *others)
    for title, figures in (of_web | others).items():
        assert found[title] == figures, title
        if isinstance(figures, list):
            assert list(found[title][0]) == list(figures[0]), f"the order of the columns of {title}"
    drawn = {panel["title"] for panel in panel_queries.grafana_panels("elasticsearch", str, {})}
    assert drawn == {*found, "Spans of the trace"}


@products
def test_the_filters_narrow_the_panels(stored, product):
    def throughput(**chosen):
        return {
            name: sum(rates) * INTERVAL_S
            for name, rates in stored.panels(product, "Throughput", **chosen)["Throughput"].items()
        }

    assert throughput(model="rerank") == {RERANK: 200}
    assert throughput(action="generate") == throughput(host="llm") == pytest.approx({GENERATE: 240})
    assert throughput(gpu="GPU-web") == {EMBED: 1600, RERANK: 200}
    assert throughput(pod="api-0") == pytest.approx({EMBED: 800, RERANK: 100, TOKENIZE: 121})
    assert throughput(version="2.0") == pytest.approx({EMBED: 800, RERANK: 100, TOKENIZE: 120})
    assert stored.panels(product, "Power", gpu="GPU-web") == {"Power": {}}


def test_in_grafana_a_filter_of_tasks_hides_no_request_or_loss(stored):
    found = stored.panels(panel_queries.grafana, "Requests", "Telemetry lost", model="rerank", gpu="GPU-web")
    assert (set(found["Requests"]), set(found["Telemetry lost"])) == ({GET, STALLED}, {"overflow"})


def test_grafanas_menus_list_what_the_workload_has(opensearch_url, stored):
    dashboard, choices = json.loads((GENERATED / "grafana-elasticsearch.json").read_text()), {}
    for variable in [each for each in dashboard["templating"]["list"] if each["type"] == "query"]:
        menu = json.loads(variable["query"])
        text = panel_queries.with_variables(
            dashboard, menu["query"], panel_queries.in_lucene, {"service": stored.service}
        )
        terms = {"values": {"terms": {"field": menu["field"], "size": 500}}}
        answer = panel_queries.search(opensearch_url, stored.period, text, aggs=terms)
        choices[variable["name"]] = {bucket["key"] for bucket in answer["aggregations"]["values"]["buckets"]}
    assert stored.service in choices.pop("service")
    assert choices == known_workload.CHOICES | {"gpu": {"GPU-web", "GPU-llm"}}


def test_a_trace_id_leads_to_the_traces_spans(stored):
    [slowest] = [p for p in panel_queries.grafana_panels("elasticsearch", str, {}) if p["title"] == "Slowest requests"]
    [links] = [p["value"] for o in slowest["fieldConfig"]["overrides"] for p in o["properties"] if p["id"] == "links"]
    here, store = (
        parse_qs(urlsplit(link["url"].replace("${__value.raw}", stored.request.trace_id)).query) for link in links
    )
    assert json.loads(*store["panes"])["trace"]["queries"][0]["query"] == stored.request.trace_id
    [title] = [
        p["title"]
        for p in panel_queries.grafana_panels("elasticsearch", str, {})
        if [str(p["id"])] == here["viewPanel"]
    ]
    [row] = stored.panels(panel_queries.grafana, title, trace=here["var-trace"][0])[title]
    assert (row["Span"], row["Host"], row["Cause"], row["total"]) == (STALLED, "web", "compile", 39_506 * MS)
    assert stored.panels(panel_queries.grafana, title) == {title: []}


@products
def test_a_chart_keeps_the_busiest_series_and_not_those_with_most_documents(opensearch_url, stored, product):
    service = servers.unique_service()
    alike = dataclasses.replace(stored.task, resource={"service.name": service}, action=None, batch_size=1)
    models = [(f"quiet-{number}", 1.0) for number in range(25)] * 2 + [("busy", 100.0)]
    ids = [f"{service[-12:]}{at:04}" for at in range(len(models))]
    export(
        opensearch_url,
        [dataclasses.replace(alike, span_id=i, model=m, weight=w) for i, (m, w) in zip(ids, models, strict=True)],
    )
    for series in product(opensearch_url, stored.period, ("Throughput", "Batch size"), service=service).values():
        assert "busy" in series and len(series) == 20


@products
def test_what_triton_refused_is_no_latency(opensearch_url, stored, product):
    service = servers.unique_service()
    served = dataclasses.replace(stored.task, resource={"service.name": service}, span_id=f"{service[-12:]}0000")
    refusal = {"end_ns": served.start_ns + 1, "result": "failed", "error_type": "refused"}
    export(opensearch_url, [served, dataclasses.replace(served, span_id=f"{service[-12:]}0001", **refusal)])
    latency = product(opensearch_url, stored.period, ("Latency",), service=service)["Latency"]
    assert latency[f"{TOKENIZE} p50"] == only_in_the_stall(39_506 * MS)


@pytest.fixture(scope="module")
def first_release(opensearch_url):
    """A data stream that maps only the fields of the first release's documents, and has those documents."""
    if servers.given("ELASTICSEARCH") or servers.given("OPENSEARCH"):
        pytest.skip("it would add a template and a data stream to the user's cluster")
    lines = (ROOT / "tests/fixtures/format-1/recording.ndjson").read_text().splitlines()
    documents = [document for document in map(json.loads, lines) if "@timestamp" in document]

    def only_present(mapping, values):
        inner = {
            key: [value[key] for value in values if isinstance(value, dict) and key in value]
            for key in mapping.get("properties", ())
        }
        kept = {key: only_present(mapping["properties"][key], found) for key, found in inner.items() if found}
        return mapping | ({"properties": kept} if inner else {})

    template, name = index_template(), "traces-gputrace-first-release"
    mappings = only_present(template["template"]["mappings"], documents)
    template |= {"index_patterns": [name], "priority": 600, "template": {"mappings": mappings}}
    servers.call("PUT", f"{opensearch_url}/_index_template/{name}", template)
    for document in documents:
        servers.call("POST", f"{opensearch_url}/{name}/_doc?refresh=true", document)
    yield Period(every_field.START_NS // 10**10 * 10, 1, 10)
    servers.call("DELETE", f"{opensearch_url}/_data_stream/{name}")


@products
def test_the_documents_of_the_first_release_still_show(opensearch_url, stored, first_release, product):
    found, task = product(opensearch_url, first_release), every_field.RECORDS[0]
    assert found["Throughput"] == {task.name: [pytest.approx(0.4)]}
    assert found["Who waited behind whom"][0]["Waited"] == 4 * task.blocker_ns
    assert found["Slowest tasks"][0]["Trace"] == task.trace_id


@products
def test_a_sampled_programs_failures_are_exact_and_its_throughput_is_estimated(opensearch_url, monkeypatch, product):
    monkeypatch.setenv("OTEL_SERVICE_NAME", service := servers.unique_service())
    period = Period(int(time.time()) // 1000 * 1000, 2, 1000)
    gputrace.configure(export=f"elasticsearch:{opensearch_url}", sample_rate="25%")
    for number in range(4000):
        with gputrace.trace(action="parse") as task:
            if number % 100 == 0:
                task.fail(ValueError())
    assert gputrace.flush(120)
    servers.call("POST", f"{opensearch_url}/traces-gputrace-default/_refresh")
    panels = product(opensearch_url, period, ("Failures", "Throughput"), service=service)
    assert sum(panels["Failures"]["parse"]) * 1000 == pytest.approx(40)
    assert sum(panels["Throughput"]["parse"]) * 1000 == pytest.approx(4000, abs=700)  # six standard deviations
