"""OTLP over gRPC, against a real grpcio server."""

import logging
import time

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import gputrace

from support.delivering import counts, dropped_in, run_tasks
from support.receivers import GrpcStub

OTLP = "OTEL_EXPORTER_OTLP_"


def aborting(code, retry_delay_ms=None):
    def abort(context):
        if retry_delay_ms:
            status = Status(code=grpc.StatusCode[code].value[0])
            status.details.add().Pack(RetryInfo(retry_delay={"nanos": retry_delay_ms * 1_000_000}))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        context.abort(grpc.StatusCode[code], "the stub says no")

    return abort


def test_the_variables_choose_grpc_and_its_headers_stay_out_of_the_log(grpc_receiver, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    token = "secret" * 50
    endpoint = grpc_receiver.url.removeprefix("http://")
    variables = {"PROTOCOL": "grpc", "ENDPOINT": endpoint, "HEADERS": f"X-Key={token}", "COMPRESSION": "gzip"}
    for name, value in variables.items():
        monkeypatch.setenv(OTLP + name, value)
    gputrace.configure(export="otlp")
    for _ in range(2):
        run_tasks(5)
        assert gputrace.flush()
    assert len(grpc_receiver.tasks) == 10 and grpc_receiver.calls[-1].headers["x-key"] == token
    assert "secret" not in caplog.text


def test_tls_takes_an_authority_and_a_client_certificate(certificate, monkeypatch):
    pem, key = certificate.pem.read_bytes(), certificate.key.read_bytes()
    for name, path in {"CERTIFICATE": "pem", "CLIENT_CERTIFICATE": "pem", "CLIENT_KEY": "key"}.items():
        monkeypatch.setenv(OTLP + name, str(getattr(certificate, path)))
    with GrpcStub(credentials=grpc.ssl_server_credentials([(key, pem)], pem, require_client_auth=True)) as receiver:
        gputrace.configure(export=f"otlp-grpc:{receiver.url}")
        for _ in range(2):
            run_tasks(2)
            assert gputrace.flush()
        assert len(receiver.tasks) == 4


def test_what_may_pass_is_retried_after_the_delay_that_the_server_asks(grpc_receiver, warnings):
    grpc_receiver.faults.extend([aborting("UNAVAILABLE"), aborting("RESOURCE_EXHAUSTED", retry_delay_ms=400)])
    gputrace.configure(export=f"otlp-grpc:{grpc_receiver.url}")
    run_tasks(5)
    assert gputrace.flush() and len(grpc_receiver.tasks) == 5
    assert grpc_receiver.calls[2].time - grpc_receiver.calls[1].time >= 0.4
    (line,) = warnings()
    assert "UNAVAILABLE: the stub says no" in line


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        (aborting("INVALID_ARGUMENT"), 5),
        (aborting("RESOURCE_EXHAUSTED"), 5),
        (lambda context: ExportTraceServiceResponse(partial_success={"rejected_spans": 2}).SerializeToString(), 2),
    ],
)
def test_a_rejection_is_counted_and_not_retried(grpc_receiver, fault, lost):
    grpc_receiver.faults.append(fault)
    gputrace.configure(export=f"otlp-grpc:{grpc_receiver.url}", flush_interval="1h")
    run_tasks(5)
    assert not gputrace.flush() and counts() == (5 - lost, lost, 0)
    assert not grpc_receiver.tasks and dropped_in(grpc_receiver.spans) == lost


def test_a_request_over_the_servers_limit_is_split():
    with GrpcStub(options=[("grpc.max_receive_message_length", 150_000)]) as receiver:
        gputrace.configure(export=f"otlp-grpc:{receiver.url}")
        run_tasks(300, attributes={"text": "x" * 3000})
        assert gputrace.flush() and len({span.span_id for span in receiver.tasks}) == 300


@pytest.mark.full
def test_a_connection_that_the_server_retired_is_replaced_in_silence(warnings):
    with GrpcStub(options=[("grpc.max_connection_idle_ms", 100)]) as receiver:
        gputrace.configure(export=f"otlp-grpc:{receiver.url}")
        peers = set()
        receiver.always = lambda context: peers.add(context.peer()) or b""
        deadline = time.monotonic() + 30
        while len(peers) < 2 and time.monotonic() < deadline:
            run_tasks(1)
            assert gputrace.flush()
            time.sleep(0.3)  # only idleness makes the server retire it
        assert len(peers) == 2 and not warnings()


def test_a_child_forked_during_a_call_delivers_its_own_tasks(grpc_receiver, python, tmp_path):
    def stall_until_the_child_is_done(context):
        (tmp_path / "called").touch()
        while not (tmp_path / "done").exists() and context.is_active():
            time.sleep(0.01)
        context.abort(grpc.StatusCode.UNAVAILABLE, "once more")

    grpc_receiver.faults.append(stall_until_the_child_is_done)
    done = python(f"""
        import multiprocessing, pathlib, gputrace
        from support.delivering import run_tasks
        from support.waiting import wait_until
        gputrace.configure(export="otlp-grpc:{grpc_receiver.url}", flush_interval="20ms", exit_timeout="30s")
        run_tasks(50)
        wait_until(pathlib.Path("called").exists)
        child = multiprocessing.get_context("fork").Process(target=run_tasks, args=(10,))
        child.start()
        child.join()
        pathlib.Path("done").touch()
        print(child.pid)
    """)
    pids = [span.resource["process.pid"] for span in grpc_receiver.tasks]
    assert (len(pids), pids.count(int(done.stdout))) == (60, 10)
    assert len(done.stderr.splitlines()) == 1  # the outage
