"""Elasticsearch, against a stub. tests/delivery/test_real_servers.py has the real OpenSearch."""

import logging

import pytest

import gputrace

from support.delivering import counts, run_tasks
from support.receivers import HANG_UP, ElasticsearchStub, in_json
from support.waiting import wait_until


def test_the_template_is_installed_once_and_before_the_first_write(elastic):
    for _ in range(2):
        gputrace.configure(export=f"elasticsearch:{elastic.url}/behind/a/proxy/", exit_timeout="60s")
        run_tasks(3)
        gputrace.shutdown()
    assert [request.method for request in elastic.requests][:3] == ["GET", "PUT", "POST"]
    assert [request.method for request in elastic.requests].count("PUT") == 1
    assert elastic.requests[2].path == "/behind/a/proxy/traces-gputrace-default/_bulk"
    assert elastic.template["index_patterns"] == ["traces-gputrace-*"] and len(elastic.of_kind("task")) == 6


def test_an_account_that_may_not_install_the_template_is_told_and_carries_on(elastic, warnings):
    forbidden = in_json({"error": {"type": "security_exception", "reason": "needs manage_index_templates"}}, 403)
    elastic.always = lambda request: forbidden if "_index_template" in request.path else None
    gputrace.configure(export=f"elasticsearch:{elastic.url}")
    for _ in range(2):
        run_tasks(3)
        assert gputrace.flush()
    (line,) = warnings()
    assert "manage_index_templates" in line and "gputrace dashboards" in line and len(elastic.documents) == 6


def test_a_lost_answer_is_retried_and_makes_no_duplicate(elastic):
    elastic.faults.extend([None, None, lambda request: elastic.serve(request) and HANG_UP])
    gputrace.configure(export=f"elasticsearch:{elastic.url}", phase_spans=True)
    with gputrace.enqueue(model="embed").exec():
        pass
    assert gputrace.flush() and counts() == (1, 0, 0)
    assert [request.method for request in elastic.requests].count("POST") == 2
    assert len(elastic.of_kind("task")) == 1
    assert {"queue", "exec"} <= {document["name"] for document in elastic.of_kind("phase")}


@pytest.mark.parametrize("phase_spans", [False, True])
def test_items_that_fail_inside_a_200_are_retried_or_counted(elastic, warnings, phase_spans):
    busy = [429] * 3
    statuses = {"bad": lambda: 400, "busy": lambda: busy and busy.pop()}
    elastic.item_status = lambda document: statuses.get(document["gputrace"].get("model"), lambda: None)()
    gputrace.configure(export=f"elasticsearch:{elastic.url}", phase_spans=phase_spans)
    for model in ("fine", "bad", "busy", "fine", "bad", "busy"):
        with gputrace.enqueue(model=model).exec():
            pass
    assert not gputrace.flush() and counts() == (4, 2, 0)
    assert sorted(document["gputrace"]["model"] for document in elastic.of_kind("task")) == ["busy"] * 2 + ["fine"] * 2
    assert sum(document["gputrace"]["dropped"] for document in elastic.of_kind("loss")) == 2
    assert any("refused with 400" in line for line in warnings())


def test_a_200_from_some_other_server_is_not_delivery(receiver):
    gputrace.configure(export=f"elasticsearch:{receiver.url}")
    run_tasks(2)
    assert not gputrace.flush() and counts() == (0, 2, 0)


@pytest.mark.parametrize(
    ("account", "key", "header"),
    [
        ("me:secret@", None, "Basic bWU6c2VjcmV0"),
        ("", "c2VjcmV0", "ApiKey c2VjcmV0"),
        ("", "id:secret", "ApiKey aWQ6c2VjcmV0"),
    ],
)
def test_credentials_go_over_tls_and_into_no_log_or_spool(certificate, tmp_path, caplog, account, key, header):
    caplog.set_level(logging.DEBUG)
    with ElasticsearchStub(tls=certificate.server_context()) as elastic:
        export = "elasticsearch:" + elastic.url.replace("//", f"//{account}")
        gputrace.configure(export=export, elasticsearch_api_key=key, elasticsearch_ca_file=certificate.pem)
        gputrace.configure(spool_dir=tmp_path, flush_interval="100ms", exit_timeout=0)
        run_tasks(1)
        assert gputrace.flush() and {request.headers["authorization"] for request in elastic.requests} == {header}
        elastic.always = lambda request: in_json({"error": {"reason": request.headers["authorization"]}}, 503)
        run_tasks(1)
        assert counts() == (1, 0, 1)
        wait_until(lambda: "503" in caplog.text and list(tmp_path.rglob("*.spool")))
        gputrace.shutdown()
    spooled = [f"{path}{path.read_text()}" for path in tmp_path.rglob("*.spool")]
    shown = caplog.text + repr(gputrace.stats()) + "".join(spooled)
    assert spooled and "secret" not in shown and header.split()[1] not in shown
