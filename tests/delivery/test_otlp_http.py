"""OTLP over HTTP: its variables, and what each answer means."""

import logging
import random
import time
from email.utils import formatdate

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import gputrace

from support.delivering import counts, dropped_in, run_tasks
from support.receivers import HANG, HANG_UP, OtlpStub, Reply
from support.waiting import wait_until

OTLP = "OTEL_EXPORTER_OTLP_"


def export_to(stub, **settings):
    gputrace.configure(export=f"otlp:{stub.url}", exit_timeout=0, **settings)


def test_tasks_arrive_with_their_phases_and_no_flush(receiver):
    export_to(receiver, flush_interval="50ms")
    with gputrace.enqueue(model="embed", action="infer").exec():
        pass
    wait_until(lambda: receiver.tasks)
    assert {"infer embed", "queue", "exec"} <= {span.name for span in receiver.spans}
    assert receiver.requests[0].path == "/v1/traces"


@pytest.mark.parametrize(
    ("export", "variables", "path"),
    [
        ("otlp", {"ENDPOINT": "{url}/base/"}, "/base/v1/traces"),
        ("otlp", {"ENDPOINT": "{url}/other", "TRACES_ENDPOINT": "{url}"}, "/"),
        ("otlp:{url}/", {"ENDPOINT": "{url}/other"}, "/v1/traces"),
        ("otlp:{url}/mine?tenant=a", {}, "/mine?tenant=a"),
        ("otlp:{bare}", {}, "/v1/traces"),
    ],
)
def test_the_path_follows_the_specification(receiver, monkeypatch, export, variables, path):
    for name, value in variables.items():
        monkeypatch.setenv(OTLP + name, value.format(url=receiver.url))
    gputrace.configure(export=export.format(url=receiver.url, bare=receiver.url.removeprefix("http://")))
    run_tasks(1)
    assert gputrace.flush() and receiver.requests[0].path == path


def test_headers_compression_and_timeout_come_from_the_variables(receiver, monkeypatch):
    monkeypatch.setenv(OTLP + "HEADERS", "loses=1")
    monkeypatch.setenv(OTLP + "TRACES_HEADERS", "Authorization=Bearer%20a=b, x-tenant = t1,")
    monkeypatch.setenv(OTLP + "COMPRESSION", "gzip")
    monkeypatch.setenv(OTLP + "TIMEOUT", "200")
    receiver.faults.append(HANG)
    export_to(receiver)
    run_tasks(3)
    assert gputrace.flush(9) and len(receiver.tasks) >= 3  # the default timeout is 10 s
    headers = receiver.requests[-1].headers
    assert (headers["authorization"], headers["x-tenant"], headers["content-encoding"]) == ("Bearer a=b", "t1", "gzip")
    assert "loses" not in headers


def test_tls_takes_an_authority_and_a_client_certificate(certificate, monkeypatch):
    for name, path in {"CERTIFICATE": "pem", "CLIENT_CERTIFICATE": "pem", "CLIENT_KEY": "key"}.items():
        monkeypatch.setenv(OTLP + name, str(getattr(certificate, path)))
    with OtlpStub(tls=certificate.server_context(mutual=True)) as receiver:
        receiver.faults.append(Reply(503, b"x" * 100_000, {"Connection": "close"}))
        export_to(receiver)
        for _ in range(2):
            run_tasks(50, attributes={"text": "x" * 4000})
            assert gputrace.flush()
            receiver.drop_connections()
        assert len(receiver.tasks) == 100


def test_a_certificate_for_another_name_is_refused(certificate, monkeypatch, warnings):
    monkeypatch.setenv(OTLP + "CERTIFICATE", str(certificate.pem))
    with OtlpStub(tls=certificate.server_context()) as receiver:
        gputrace.configure(export="otlp:" + receiver.url.replace("127.0.0.1", "localhost"), exit_timeout=0)
        run_tasks(1)
        assert "not valid for 'localhost'" in wait_until(warnings)[0] and not receiver.requests


def test_a_proxy_is_used_except_for_loopback(receiver, monkeypatch):
    with OtlpStub() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pass@"))
        monkeypatch.setenv("no_proxy", "")
        # The resolver takes 127.1 for the loopback address, but it does not look like one.
        for url in (receiver.url, disguised := receiver.url.replace("127.0.0.1", "127.1")):
            gputrace.configure(export=f"otlp:{url}")
            run_tasks(1)
            assert gputrace.flush()
    (request,) = proxy.requests
    assert (request.path, request.headers["proxy-authorization"]) == (f"{disguised}/v1/traces", "Basic bWU6cGFzcw==")
    assert len(receiver.requests) == 1


def test_what_may_pass_is_retried_with_one_warning(receiver, warnings):
    receiver.faults.extend([429, 502, HANG_UP, 503, 504])
    random.seed(1)
    state = random.getstate()
    export_to(receiver)
    run_tasks(20)
    assert gputrace.flush() and len(receiver.tasks) == 20 and counts() == (20, 0, 0)
    (line,) = warnings()
    assert "429" in line and random.getstate() == state


def test_a_receiver_that_starts_late_or_closes_idle_connections_gets_everything(warnings):
    with OtlpStub(listening=False) as receiver:
        export_to(receiver, flush_interval="20ms")
        run_tasks(10)
        wait_until(warnings)
        receiver.listen()
        wait_until(lambda: counts() == (10, 0, 0))
        receiver.drop_connections()
        run_tasks(10)
        assert gputrace.flush() and len(receiver.tasks) == 20
    (line,) = warnings()
    assert "connection refused" in line


@pytest.mark.parametrize("form", ["seconds", pytest.param("date", marks=pytest.mark.full)])
def test_retry_after_is_obeyed_even_by_a_flush(receiver, form):
    def refuse(request):
        return Reply(
            429, headers={"Retry-After": "1" if form == "seconds" else formatdate(time.time() + 3, usegmt=True)}
        )

    receiver.faults.append(refuse)
    export_to(receiver)
    run_tasks(1)
    wait_until(lambda: gputrace.flush(0.2))
    first, second = receiver.requests
    assert second.time - first.time >= 1


@pytest.mark.parametrize(
    "refusal",
    [400, 500, Reply(302, headers={"Location": "/login"}), Reply(200, b"<p>Sign in", {"Content-Type": "text/html"})],
)
def test_other_answers_are_a_loss_that_is_counted_and_not_retried(receiver, refusal, warnings):
    receiver.faults.append(refusal)
    export_to(receiver, flush_interval="1h")
    with gputrace.batch([gputrace.enqueue(model="embed") for _ in range(5)], model="embed"):
        pass
    assert not gputrace.flush() and counts() == (0, 5, 0)
    run_tasks(2)
    assert gputrace.flush() and counts() == (2, 5, 0)
    assert (len(receiver.tasks), dropped_in(receiver.spans), len(warnings())) == (2, 5, 1)
    assert {request.path for request in receiver.requests} == {"/v1/traces"}


def test_a_partial_rejection_is_counted(receiver, warnings):
    answer = ExportTraceServiceResponse(partial_success={"rejected_spans": 3, "error_message": "too\nold"})
    receiver.faults.append(Reply(200, answer.SerializeToString()))
    export_to(receiver, flush_interval="1h")
    run_tasks(10)
    assert not gputrace.flush() and counts() == (7, 3, 0) and dropped_in(receiver.spans) == 3
    assert warnings()[0].endswith("too old")


def test_a_request_that_is_too_large_is_split_and_only_a_giant_task_is_lost(receiver):
    receiver.always = lambda request: 413 if len(request.body) > 64 * 1024 else None
    export_to(receiver)
    run_tasks(400)
    run_tasks(1, attributes={f"text{n}": "x" * 4000 for n in range(30)})
    run_tasks(400)
    assert not gputrace.flush() and counts() == (800, 1, 0)
    assert len({span.span_id for span in receiver.tasks}) == 800 and dropped_in(receiver.spans) == 1
    assert len(receiver.requests) < 60


def test_flush_gives_up_on_a_stalled_receiver_which_delays_no_other(receiver, tmp_path, monkeypatch):
    monkeypatch.setenv(OTLP + "TIMEOUT", "1h")
    receiver.always = HANG
    gputrace.configure(export=[f"otlp:{receiver.url}", f"file:{tmp_path}"], exit_timeout=0, flush_interval="20ms")
    run_tasks(1)
    wait_until(lambda: receiver.requests)
    run_tasks(1)
    wait_until(lambda: gputrace.stats()["destinations"][f"file:{tmp_path}"]["exported"] == 2)
    assert not gputrace.flush(0.2)


def test_credentials_reach_the_receiver_and_nothing_else(receiver, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(OTLP + "HEADERS", "x-key=header-secret")
    receiver.faults.extend([503, lambda request: Reply(401, repr((request.path, request.headers)).encode())])
    address = receiver.url.replace("//", "//me:url%2Fsecret@") + "/v1/traces?key=query-secret"
    gputrace.configure(export=f"otlp:{address}")
    run_tasks(1)
    assert not gputrace.flush()
    basic = receiver.requests[0].headers["authorization"].removeprefix("Basic ")
    shown = caplog.text + repr(gputrace.stats()) + repr(receiver.spans)
    assert basic == "bWU6dXJsL3NlY3JldA==" and "401" in shown and "secret" not in shown and basic not in shown


@pytest.mark.parametrize(
    ("export", "cause"),
    [
        ("otlp:ftp://me:secret@127.0.0.1", "needs a URL"),
        ("otlp:http://me:se/secret@127.0.0.1", "%2F"),
        ("otlp:http://me:secret@127.0.0.1:99999", "port"),
        ("me-secret:more@127.0.0.1", "not a kind"),
        ("elasticsearch", "needs a URL"),
    ],
)
def test_a_wrong_address_is_named_without_its_secret(export, cause):
    with pytest.raises(gputrace.ConfigError, match=cause) as caught:
        gputrace.configure(export=export)
    assert "secret" not in str(caught.value)
