"""OpenTelemetry's variables mean what they do to its SDK, and a wrong one costs no other destination."""

import pytest

import gputrace
from gputrace.delivery.registry import open_exporter
from gputrace.exporters.otlp.variables import OtlpVariables
from gputrace.settings import Settings

from support.delivering import run_tasks
from support.raw_spans import raw_spans
from support.receivers import HANG
from support.waiting import wait_until

OTLP = "OTEL_EXPORTER_OTLP_"


@pytest.fixture
def trace_one(receiver, monkeypatch, tmp_path):
    """Trace a task to bare otlp and to a file, which must get it. Returns what `flush` does."""

    def trace_one(variables, *others):
        for name, value in ({OTLP + "ENDPOINT": receiver.url} | variables).items():
            monkeypatch.setenv(name, value)
        gputrace.configure(export=["otlp", f"file:{tmp_path}", *others])
        run_tasks(1)
        flushed = gputrace.flush()
        assert len(raw_spans(tmp_path)) == 1
        return flushed

    return trace_one


def test_a_grpc_endpoint_needs_no_protocol(trace_one, grpc_receiver):
    assert trace_one({OTLP + "TRACES_ENDPOINT": grpc_receiver.url.replace("http", "grpc")})
    assert len(grpc_receiver.tasks) == 1


@pytest.mark.parametrize(
    ("target", "insecure", "scheme"),
    [
        ("otlp:grpc://a.test:4317", "", "https"),
        ("otlp-grpc:GRPC://a.test:4317", "True", "http"),
        ("otlp:grpcs://a.test:4317", "true", "https"),
    ],
)
def test_grpc_has_tls_unless_it_is_turned_off(monkeypatch, target, insecure, scheme):
    monkeypatch.setenv(OTLP + "INSECURE", insecure)
    assert open_exporter(target, Settings()).name == f"otlp-grpc:{scheme}://a.test:4317"  # opening connects to nothing


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("COMPRESSION", "zstd"),
        ("TRACES_PROTOCOL", "thrift"),
        ("TIMEOUT", "soon"),
        ("TIMEOUT", "-5"),
        ("HEADERS", "Bearer secret,good=1"),
        ("HEADERS", "good=1,key=secret%0D%0Aother: 1"),
    ],
)
def test_a_wrong_value_is_ignored_with_one_warning(trace_one, receiver, warnings, name, value):
    assert trace_one({OTLP + name: value}) and len(receiver.tasks) == 1
    (line,) = warnings()
    assert OTLP + name in line and "secret" not in line
    assert ("good" in receiver.requests[0].headers) == (name == "HEADERS")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TRACES_ENDPOINT", "ftp://me:secret@127.0.0.1"),
        ("CERTIFICATE", "/absent.pem"),
        ("CLIENT_CERTIFICATE", "-----BEGIN PRIVATE KEY-----\nsecret"),
    ],
)
def test_a_value_with_no_safe_default_fails_only_its_destination(trace_one, receiver, warnings, name, value):
    assert not trace_one({OTLP + "ENDPOINT": receiver.url.replace("http", "https"), OTLP + name: value})
    (line,) = warnings()
    assert OTLP + name in line and "secret" not in line
    assert gputrace.stats()["destinations"]["otlp"]["dropped"] == 1


@pytest.mark.parametrize("switch", [{"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_a_switch_removes_bare_otlp_and_no_other(trace_one, receiver, switch, warnings):
    assert trace_one(switch, f"otlp:{receiver.url}/named")
    assert [request.path for request in receiver.requests] == ["/named"]
    assert len(gputrace.stats()["destinations"]) == 2 and not warnings()


@pytest.mark.full
def test_doctor_names_the_switch_and_sends_nothing(cli, receiver):
    env = {"CUDA_VISIBLE_DEVICES": "", "OTEL_SDK_DISABLED": "true", OTLP + "ENDPOINT": receiver.url}
    assert "OTEL_SDK_DISABLED=true turns off" in cli("doctor", "--export", "otlp", env=env).stdout
    assert not receiver.requests


@pytest.mark.parametrize(("text", "seconds"), [("10", 10), ("2.5", 2.5), ("100", 0.1), ("5000", 5), ("50ms", 0.05)])
def test_a_small_timeout_is_in_seconds(monkeypatch, text, seconds):
    monkeypatch.setenv(OTLP + "TIMEOUT", text)
    assert OtlpVariables("traces", "").timeout_s() == seconds


def test_a_short_timeout_that_runs_out_names_its_variable(receiver, monkeypatch, warnings):
    monkeypatch.setenv(OTLP + "TIMEOUT", "120")
    receiver.always = HANG
    gputrace.configure(export=f"otlp:{receiver.url}", flush_interval="20ms", exit_timeout=0)
    run_tasks(1)
    assert f"{OTLP}TIMEOUT allows 120 ms" in wait_until(warnings)[0]
