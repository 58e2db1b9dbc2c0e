"""Every panel of metrics gives the known workload's figures, on a real Prometheus."""

import json
import os
import re
import time
from types import SimpleNamespace

import pytest

import gputrace

from support import known_scrapes, known_workload, panel_queries, servers
from support.known_workload import INTERVAL_S, INTERVALS
from support.panel_queries import GENERATED
from support.waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("prometheus"), pytest.mark.timeout(400)]

EMBED, RERANK, TOKENIZE, GENERATE = "embed infer", "rerank infer", "(none) tokenize", "llm generate"
GET, STALLED, GPU = "GET /embed", "GET /tokenize", "GPU-llm"
# Grafana's own choice for a step and a scrape of 10 s. The points lie between scrapes, at 5, 15 and so on to 305 s.
RANGE_S, RATE_S = (INTERVALS + 1) * INTERVAL_S, 4 * INTERVAL_S
CALM, IN_THE_OUTAGE = 295, range(145, 205, 10)


def expression(target):
    built_in = {"rate_interval_ms": RATE_S * 1000, "rate_interval": f"{RATE_S}s", "interval": f"{INTERVAL_S}s"}
    built_in |= {"range_s": RANGE_S, "range": f"{RANGE_S}s"}
    return re.sub(r"\$__(\w+)", lambda match: str(built_in[match[1]]), target["expr"])


def ask(url, path, **fields):
    return servers.call("GET", f"{url}/api/v1/{path}", fields=fields)["data"]


def drawn(url, panel, start_s):
    """A table's rows, or for each of a chart's series {seconds: value}, with no key where it has a gap."""
    if panel["type"] == "table":
        found = ask(url, "query", query=expression(*panel["targets"]), time=start_s + RANGE_S - 5)["result"]
        return panel_queries.grafana_table(panel, [row["metric"] | {"Value": float(row["value"][1])} for row in found])
    period, series = {"start": start_s + 5, "end": start_s + RANGE_S - 5, "step": INTERVAL_S}, {}
    for target in panel["targets"]:
        for each in ask(url, "query_range", query=expression(target), **period)["result"]:
            name = re.sub(r"{{(\w+)}}", lambda match: each["metric"][match[1]], target["legendFormat"])  # noqa: B023
            assert name not in series
            series[name] = {at - start_s: float(value) for at, value in each["values"] if value != "NaN"}
    return series


@pytest.fixture(scope="module")
def scraped():
    start_s = int(time.time()) // 7200 * 7200 - 3600  # so that it lies in one of Prometheus's blocks
    with servers.prometheus_holding(known_scrapes.history(start_s), INTERVAL_S) as url:

        def panels(*titles, **chosen):
            found = panel_queries.grafana_panels("prometheus", lambda text: text.replace(".", r"\\."), chosen)
            return {
                panel["title"]: drawn(url, panel, start_s) for panel in found if not titles or panel["title"] in titles
            }

        yield SimpleNamespace(url=url, start_s=start_s, panels=panels, all=panels(), web=panels(host="web"))


def within(low_ms, high_ms, share):
    """Prometheus puts a percentile this far into the bucket that holds it."""
    return (low_ms + (high_ms - low_ms) * share) / 1000


def in_one_bucket(name, low_ms, high_ms, ranks=(50, 99)):
    return {f"{name} p{rank}": within(low_ms, high_ms, rank / 100) for rank in ranks}


def a_fifth_is_slow(name, low_ms, high_ms, *tail):
    slow = {f"{name} p{rank}": within(30, 50, (rank - 80) / 20) for rank in tail}
    return {f"{name} p50": within(low_ms, high_ms, 50 / 80)} | slow


OF_WEB = {
    "Requests": {GET: 4},
    "Failed requests": {GET: 0},
    "Request latency": a_fifth_is_slow(GET, 3, 5, 99),
    "Time by cause": {"work": 0.0152, "unknown": 0.0032, "queue": 0.0304},
    "Throughput": {EMBED: 8, RERANK: 1, TOKENIZE: 1},
    "Failures": {EMBED: 0, RERANK: 0, TOKENIZE: 0},
    "Latency": a_fifth_is_slow(EMBED, 2, 3, 95, 99)
    | in_one_bucket(RERANK, 30, 50, (50, 95, 99))
    | in_one_bucket(TOKENIZE, 5, 7.5, (50, 95, 99)),
    "Time by phase": {"queue": 0.007568, "prepare": 0.00018, "exec": 0.0015, "async": 0.00348},
    "Queue wait": a_fifth_is_slow(EMBED, 1, 1.5, 99) | in_one_bucket(RERANK, 3, 5),
    "Device time by model": {"embed": 0.00128, "rerank": 0.032},
    "Time on the stream": {"gpu_wait": 0.036 / 90, "gpu": 0.384 / 90},
    "Queue depth": {EMBED: 3, RERANK: 0, TOKENIZE: 0},
    "Busy executors": {EMBED: 0.004, RERANK: 0.005, TOKENIZE: 0.006},
    "Batch size": {EMBED: 6.8},
    "Telemetry lost": {"otlp": 0},
    "Stuck work": {},
}
OF_THE_REST = {
    "Programs that report": {"known": 3},
    "Time to first token": in_one_bucket("llm", 250, 500),
    "Gap between tokens": {f"{GENERATE} p50": within(15, 20, 50 / 99), f"{GENERATE} p99": 0.02},
    "Output tokens": {GENERATE: 80.8},
    "Iteration size": {"llm step": 5},
    "Time per output token": in_one_bucket("llm", 25, 50),
    "Generation latency": in_one_bucket("llm", 2560, 5120),
    "Step time": in_one_bucket("(none) train", 300, 500),
    "Step time by cause": {"data": 0.3, "forward": 0.1, "checkpoint": 0},
    "GPU utilisation": {GPU: 0.8},
    "Throttling": {f"{GPU} {reason}": 0 for reason in ("power", "heat", "hardware")},
    "GPU memory": {f"{GPU} used": 30e9, f"{GPU} size": 80e9},
    "GPU memory in use": {GPU: 0.375},
    "Clock": {GPU: 1.4e9},
    "Power": {GPU: 350, f"{GPU} mean": 340},
    "Processes on the GPU": {GPU: 2},
}
TABLES = {
    "Where requests' time went": (
        ("Action", "Cause", "Time"),
        *((STALLED, "compile", 39.5), (GET, "queue", 6.08), (GET, "work", 3.16), (GET, "unknown", 0.68)),
        (STALLED, "work", 0.006),
    ),
    "Slowest routes": (
        ("Action", "p99"),
        *((STALLED, within(30_000, 60_000, 0.99)), (GET, within(30, 50, 1 - 8.4 / 160))),
    ),
    "Who waited behind whom": (
        ("Model", "Action", "Behind model", "Behind action", "Waited"),
        ("(none)", "tokenize", "loader", "(none)", 39.5),
        ("embed", "infer", "rerank", "infer", 20 * 16 * 0.038),
        ("rerank", "infer", "(none)", "tokenize", 20 * 10 * 0.003),
    ),
    "Slowest tasks": (
        ("Model", "Action", "p99"),
        *(("rerank", "infer", within(30, 50, 0.99)), ("embed", "infer", within(30, 50, 0.95))),
        ("(none)", "tokenize", within(5, 7.5, 0.99 * 241 / 240)),
    ),
}


def area(points):
    return sum(points.values()) * INTERVAL_S


def test_every_chart_gives_the_figures_of_a_calm_minute(scraped):
    assert set(scraped.all) == {*OF_WEB, *OF_THE_REST, *TABLES}
    for panels, expected in ((scraped.web, OF_WEB), (scraped.all, OF_THE_REST)):
        for title, figures in expected.items():
            found = {name: points[CALM] for name, points in panels[title].items() if CALM in points}
            assert found == pytest.approx(figures), title


@pytest.mark.parametrize("title", TABLES)
def test_every_table_gives_those_of_the_whole_range_and_the_stall_leads(scraped, title):
    columns, *rows = TABLES[title]
    assert [tuple(row) for row in scraped.web[title]] == [columns] * len(rows)
    assert [tuple(row.values()) for row in scraped.web[title]] == [(*row[:-1], pytest.approx(row[-1])) for row in rows]


def test_the_outage_is_a_gap_and_is_followed_by_no_spike(scraped):
    for title in OF_WEB:
        assert not [at for points in scraped.web[title].values() for at in points if at in IN_THE_OUTAGE], title
    assert {scraped.all["Programs that report"]["known"][at] for at in IN_THE_OUTAGE} == {1}
    # One program started again from zero. The other was only out of sight, and came back with all its history.
    assert max(scraped.web["Throughput"][EMBED].values()) == pytest.approx(8)
    assert max(scraped.all["Output tokens"][GENERATE].values()) == pytest.approx(80.8)


def test_each_burst_is_drawn_for_no_longer_than_a_rates_window(scraped):
    failures = scraped.web["Failures"][TOKENIZE]
    assert [at for at in failures if failures[at]] == [45, 55, 65, 265, 275, 285]
    # Prometheus extrapolates to the start of each window, except for a counter that is at 0 there.
    assert area(failures) == pytest.approx(40, rel=0.15)
    assert area(scraped.web["Telemetry lost"]["otlp"]) == pytest.approx(24, rel=0.15)
    assert scraped.web["Failed requests"][GET][275] == pytest.approx(20 / 140, rel=0.15)


def test_what_happens_once_in_a_new_series_is_drawn_whole(scraped):
    assert area(scraped.web["Time by cause"]["compile"]) == pytest.approx(39.5)
    assert area(scraped.web["Requests"][STALLED]) == pytest.approx(1)
    assert scraped.web["Request latency"][f"{STALLED} p99"][65] == pytest.approx(within(30_000, 60_000, 0.99))
    assert scraped.all["Step time by cause"]["checkpoint"][25] == pytest.approx(4 / 81)
    assert [at for at, tasks in scraped.web["Stuck work"]["web loader (none)"].items() if tasks] == [25, 35, 45]
    assert scraped.all["Throttling"][f"{GPU} heat"][25] == 0.25


def test_the_filters_narrow_the_panels_but_hide_no_request_or_loss(scraped):
    def series(title, **chosen):
        return set(scraped.panels(title, **chosen)[title])

    assert series("Throughput", model="rerank") == {RERANK}
    assert series("Throughput", action="generate") == series("Throughput", host="llm") == {GENERATE}
    assert series("Requests", pod="api-1") == series("Requests", version="2.0") == {GET}
    assert series("Requests", model="rerank", gpu="GPU-web") == {GET, STALLED}
    assert series("Telemetry lost", action="tokenize") == {"otlp"}
    assert series("Device time by model", gpu=GPU) == series("Clock", gpu="GPU-web") == set()
    assert series("Clock", gpu=GPU) == series("Clock", host="llm") == {GPU}
    assert scraped.web["Clock"] == scraped.web["Time to first token"] == scraped.web["Step time by cause"] == {}


def test_the_menus_list_what_the_workload_has(scraped):
    dashboard, choices = json.loads((GENERATED / "grafana-prometheus.json").read_text()), {}
    for variable in [each for each in dashboard["templating"]["list"] if each["type"] == "query"]:
        text = panel_queries.with_variables(dashboard, variable["query"], str, {})
        if listing := re.fullmatch(r"label_values\((.*), (\w+)\)", text):
            values = ask(scraped.url, f"label/{listing[2]}/values", **{"match[]": listing[1]})
        else:
            query = expression({"expr": re.fullmatch(r"query_result\((.*)\)", text)[1]})
            samples = ask(scraped.url, "query", query=query, time=scraped.start_s + RANGE_S)["result"]
            lines = [",".join(f'{name}="{value}"' for name, value in each["metric"].items()) for each in samples]
            values = [re.search(variable["regex"].strip("/"), f"{{{line}}} 1 0")[1] for line in lines]
        choices[variable["name"]] = set(values) - {"(none)"}
    assert choices == known_workload.CHOICES | {"service": {"known"}, "gpu": {"GPU-web", GPU}}


def test_a_live_programs_first_task_is_counted_and_its_exemplar_names_its_trace(tmp_path, monkeypatch):
    if servers.given("PROMETHEUS") and "GPUTRACE_TEST_SCRAPE_ADDRESS" not in os.environ:
        pytest.skip("GPUTRACE_TEST_SCRAPE_ADDRESS must name the HOST:PORT that this Prometheus scrapes")
    address = os.environ.get("GPUTRACE_TEST_SCRAPE_ADDRESS") or f"127.0.0.1:{servers.free_ports(1)[0]}"
    monkeypatch.setenv("OTEL_SERVICE_NAME", service := servers.unique_service())
    panels = {panel["title"]: panel for panel in panel_queries.grafana_panels("prometheus", str, {"service": service})}
    [latency] = [expression(target) for target in panels["Latency"]["targets"] if target.get("exemplar")]
    with servers.prometheus([address]) as url:
        gputrace.configure(export=f"file:{tmp_path}", metrics=f"prometheus:{address}")
        gputrace.trace(model="net")(len)("")
        assert gputrace.flush(30)
        [series] = wait_until(lambda: ask(url, "query_exemplars", query=latency), 150)
        [throughput] = wait_until(
            lambda: ask(url, "query", query=expression(*panels["Throughput"]["targets"]))["result"]
        )
    [task] = gputrace.load(tmp_path)
    assert [each["labels"] for each in series["exemplars"]] == [{"trace_id": task.trace_id, "span_id": task.span_id}]
    assert float(throughput["value"][1]) * RATE_S == pytest.approx(1)
