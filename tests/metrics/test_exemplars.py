"""Latency histograms name traces, and only traces that were exported."""

import bisect

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import gputrace
from gputrace.metrics import exemplars

from support import scraping
from support.engines import decode, request
from support.receivers import OtlpStub


def work(tasks=400):
    for _ in range(tasks):
        with gputrace.enqueue(model="net").exec():
            pass


def pushed(monkeypatch, run, **settings):
    """Each exemplar, with its metric's name and its point."""
    with OtlpStub() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", f"{collector.url}/v1/metrics")
        gputrace.configure(metrics="otlp", exit_timeout="60s", **settings)
        run()
        gputrace.shutdown()
    processes = [
        each
        for push in collector.requests
        for each in ExportMetricsServiceRequest.FromString(push.body).resource_metrics
    ]
    metrics = [metric for process in processes for scope in process.scope_metrics for metric in scope.metrics]
    assert metrics
    return [(m.name, point, each) for m in metrics for point in m.histogram.data_points for each in point.exemplars]


def test_each_pushed_exemplar_is_an_exported_span_in_a_bucket_that_counts_it(monkeypatch, tmp_path):
    found = pushed(monkeypatch, work, export=f"file:{tmp_path}", sample_rate=0.1)
    spans = {(record.trace_id, record.span_id): record for record in gputrace.load(tmp_path)}
    fields = {"gputrace.task.duration": "total_ns", "gputrace.phase.duration": "queue_ns"}
    assert {name for name, _, _ in found} == set(fields)
    for name, point, exemplar in found:
        span = spans[exemplar.trace_id.hex(), exemplar.span_id.hex()]
        assert exemplar.as_double == getattr(span, fields[name]) / 1e9
        assert 0 <= span.end_ns - exemplar.time_unix_nano < 10**6
        assert point.bucket_counts[bisect.bisect_left(point.explicit_bounds, exemplar.as_double)]


def test_with_no_destination_or_no_sampled_trace_there_is_none(monkeypatch, tmp_path):
    assert pushed(monkeypatch, work) == []
    assert pushed(monkeypatch, work, export=f"file:{tmp_path}", sample_rate=0) == []


def test_generations_and_steps_have_them(monkeypatch, tmp_path):
    def run():
        decode([task := request()], 3, 0)
        task.complete()
        with gputrace.step():
            pass

    assert {name for name, _, _ in pushed(monkeypatch, run, export=f"file:{tmp_path}")} >= {
        *("gen_ai.server.time_to_first_token", "gen_ai.server.request.duration"),
        *("gputrace.token.gap", "gputrace.step.duration"),
    }


def test_one_that_is_read_half_written_is_left_out():
    old, new = ({("name",): {3: exemplars.Exemplar(at, 5, f"{at}" * 32, f"{at}" * 16)}} for at in (1, 2))
    [(key, before)], [after] = exemplars.to_series(old).items(), exemplars.to_series(new).values()
    for cut in range(len(before) + 1):
        exemplars.move_from_series({key: after[:cut] + before[cut:]}, found := {}, lambda key: key)
        assert found in ([old] if cut == 0 else [new] if cut == len(before) else [{}])


@pytest.mark.full
def test_the_port_has_those_of_every_worker_for_a_scraper_that_takes_open_metrics(port, tmp_path, python, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", 'k8s.pod.name=api-0,service.version=2"1')
    settings = {"export": f"file:{tmp_path}/traces", "metrics": f"prometheus:{port}"}
    gputrace.configure(**settings, sample_rate=0.1)
    work()
    python(f"import gputrace; gputrace.configure(**{settings}, sample_rate=1); gputrace.trace(model='other')(len)('')")
    assert gputrace.flush(30)
    found, page = scraping.exemplars(port), scraping.scrape(port)
    assert scraping.exemplars(port) == found  # once the worker's file has been archived
    gputrace.shutdown()
    spans = {record.trace_id: record for record in gputrace.load(tmp_path / "traces")}
    totals = {trace_id: rest for (name, trace_id), rest in found.items() if name == "gputrace_task_duration_seconds"}
    assert totals == {trace_id: (spans[trace_id].span_id, spans[trace_id].total_ns / 1e9) for trace_id in totals}
    assert {spans[trace_id].model for trace_id in totals} == {"net", "other"}
    assert "trace_id" not in page.text
    assert all({("k8s_pod_name", "api-0"), ("service_version", '2"1')} <= labels for _, labels in page.samples)
    assert 0 < min(span.start_ns for span in spans.values()) / 1e9 - page.sum("start_time_seconds") < 60
