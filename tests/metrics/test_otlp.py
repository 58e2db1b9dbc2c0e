import random

import pytest
from opentelemetry import metrics
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import gputrace

from support import servers
from support.engines import decode, request
from support.receivers import HANG, OtlpStub, Reply
from support.waiting import wait_until

infer = gputrace.trace(model="net", action="infer")(lambda: None)


@pytest.fixture
def collector(monkeypatch):
    with OtlpStub() as stub:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", stub.url)
        yield stub


def labels(holder):
    return {pair.key: pair.value.string_value for pair in holder.attributes}


def latest(stub, name, **wanted):
    """For each process, the last point of a metric with these labels."""
    found = {}
    for push in [each for each in stub.requests if each.path.endswith("/v1/metrics")]:
        for process in ExportMetricsServiceRequest.FromString(push.body).resource_metrics:
            for metric in [m for scope in process.scope_metrics for m in scope.metrics if m.name == name]:
                for point in getattr(metric, metric.WhichOneof("data")).data_points:
                    if all(labels(point)[f"gputrace.{key}"] == value for key, value in wanted.items()):
                        found[labels(process.resource)["service.instance.id"]] = point
    return list(found.values())


def counts(stub):
    return sorted(point.as_int for point in latest(stub, "gputrace.tasks", result="ok"))


def test_a_flush_pushes_exact_figures_and_leaves_the_programs_state_alone(collector):
    provider, state = metrics.get_meter_provider(), random.getstate()
    gputrace.configure(metrics="otlp", sample_rate=0)
    with gputrace.testing.capture() as tasks:
        for _ in range(25):
            infer()
    gputrace.flush(30)
    [point] = latest(collector, "gputrace.task.duration", model="net", action="infer")
    assert counts(collector) == [25] == [point.count] == [sum(point.bucket_counts)]
    assert point.sum == pytest.approx(sum(task.total_ns for task in tasks) / 1e9)
    assert len(point.bucket_counts) == len(point.explicit_bounds) + 1
    assert (metrics.get_meter_provider(), random.getstate()) == (provider, state)


def test_metrics_follow_the_spans_when_no_variable_names_an_endpoint():
    with OtlpStub() as stub:
        gputrace.configure(export=f"otlp:{stub.url}/edge/v1/traces", metrics="otlp")
        infer()
        gputrace.flush(30)
        assert {request.path for request in stub.requests} == {"/edge/v1/traces", "/edge/v1/metrics"}
        gputrace.shutdown()


@pytest.mark.parametrize("fault", [503, Reply(302, headers={"Location": "/login"})])
def test_an_outage_warns_once_and_the_next_push_makes_up_for_it(collector, monkeypatch, caplog, fault):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "20")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "authorization=Bearer%20hunter22")
    collector.always = fault
    gputrace.configure(metrics="otlp", flush_interval="20ms")
    infer()
    wait_until(lambda: len(collector.requests) >= 3)
    collector.always = None
    infer()
    wait_until(lambda: collector.accepted and counts(collector) == [2])
    assert collector.requests[-1].headers["authorization"] == "Bearer hunter22"
    assert caplog.text.count("metrics were not delivered") == 1
    assert "hunter22" not in caplog.text


def test_a_hung_collector_does_not_hold_a_flush_or_the_shutdown(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")
    collector.always = HANG
    gputrace.configure(metrics="otlp", exit_timeout="200ms")
    infer()
    gputrace.flush(0.2)
    gputrace.shutdown()
    assert "the last metrics were not delivered" in caplog.text


@pytest.mark.parametrize(
    ("variable", "value", "pushed"),
    [("OTEL_METRIC_EXPORT_INTERVAL", "soon", [1]), ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "ftp://me:secret@x", [])],
)
def test_a_wrong_variable_gets_one_warning_and_tracing_goes_on(collector, monkeypatch, caplog, variable, value, pushed):
    monkeypatch.setenv(variable, value)
    gputrace.configure(metrics="otlp")
    infer()
    assert gputrace.flush() and gputrace.stats()["processed"] == 1
    gputrace.shutdown()
    (line,) = caplog.messages
    assert variable in line and "secret" not in line and counts(collector) == pushed


@pytest.mark.full
def test_a_variable_that_stops_the_sdk_from_loading_leaves_files_on(collector, python, tmp_path):
    env = {"GPUTRACE_EXPORT": "file:out", "GPUTRACE_METRICS": "otlp", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many"}
    assert "Traceback" not in python("import gputrace; gputrace.trace(len)('')", env=env).stderr
    assert list((tmp_path / "out").glob("*.jsonl"))


@pytest.mark.parametrize(
    ("variable", "value", "pushed"),
    [("OTEL_SDK_DISABLED", "true", []), ("OTEL_METRICS_EXPORTER", "none", []), ("OTEL_TRACES_EXPORTER", "none", [1])],
)
def test_the_sdks_switches_turn_the_push_off(collector, monkeypatch, variable, value, pushed):
    monkeypatch.setenv(variable, value)
    gputrace.configure(metrics="otlp")
    infer()
    assert gputrace.flush() and counts(collector) == pushed


def test_each_process_is_its_own_series_and_pushes_at_exit(collector, python):
    program = """
        import multiprocessing, gputrace
        gputrace.configure(metrics="otlp", exit_timeout="30s")
        infer = gputrace.trace(model="net")(lambda: None)
        infer(), infer()
        worker = multiprocessing.get_context("fork").Process(target=infer)
        worker.start()
        worker.join()
    """
    assert python(program, env={"OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod-1"}).stderr == ""
    assert counts(collector) == [1, 2]


@pytest.mark.full
@pytest.mark.xdist_group("otlp")
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_real_receiver_accepts_them(monkeypatch, protocol):
    with OtlpStub(port=servers.sink_port()) as sink, servers.rotel(sink.url) as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.grpc if protocol == "grpc" else receiver.http)
        gputrace.configure(metrics="otlp", exit_timeout="60s")
        for number in range(40):  # more series than one slice of the encoding holds
            gputrace.trace(model=f"net-{number % 10}")(len)("")
        gputrace.shutdown()
        for number in range(10):
            [point] = wait_until(lambda: latest(sink, "gputrace.task.duration", model=f"net-{number}"))  # noqa: B023
            assert point.count == 4


def test_a_generation_has_opentelemetrys_histograms_with_their_bounds_and_labels(collector):
    gputrace.configure(metrics="otlp", sample_rate=0)
    decode([task := request()], 3, 0)
    task.complete()
    gputrace.flush(30)
    required = {"gen_ai.operation.name": "text_completion", "gen_ai.provider.name": "self_hosted"}
    for name, bounds in {
        "request.duration": (14, 0.01, 81.92),
        "time_to_first_token": (16, 0.001, 10),
        "time_per_output_token": (13, 0.01, 2.5),
    }.items():
        [point] = latest(collector, f"gen_ai.server.{name}")
        assert (len(point.explicit_bounds), point.explicit_bounds[0], point.explicit_bounds[-1]) == bounds
        assert point.count == 1
        assert labels(point) == required | {
            "gen_ai.request.model": "llm",
            "service.name": labels(point)["service.name"],
        }
    assert [point.count for point in latest(collector, "gputrace.token.gap", model="llm")] == [2]
    assert [point.as_int for point in latest(collector, "gputrace.output.tokens", model="llm")] == [3]
