"""Requests under BentoML, which has an environment of its own, as it pins OpenTelemetry."""

import json

import pytest

from support.installing import python_with
from support.waiting import wait_until

pytestmark = pytest.mark.full

JSON = {"content-type": "application/json"}


def is_ready(server):
    try:
        return server.get("/readyz")[0] == 200
    except ConnectionError:
        return False


@pytest.mark.timeout(600)
def test_each_request_has_its_model_calls_and_only_the_clients_requests_count(serve):
    command = "bentoml serve bento_service:Service --host 127.0.0.1 --port {port}"
    python = python_with("3.11", "bentoml==1.4.40")
    with serve(command, env={"BENTOML_DO_NOT_TRACK": "true"}, python=python) as server:
        wait_until(lambda: is_ready(server), timeout=120)
        sent = [server.send("/embed", "POST", body='{"texts": ["a"]}', headers=JSON) for _ in range(30)]
        assert [json.loads(server.answer(connection)[1]) for connection in sent] == [["Service.embed"]] * 30
        assert server.get("/relay", "POST", body="{}", headers=JSON) == (200, b"true")
        server.get("/livez")
    assert [request.action for request in server.requests] == ["POST /embed"] * 30 + ["POST /relay"]
    for request in server.requests:
        found = [(task.model, task.queue_ns is not None) for task in server.tasks if task.trace_id == request.trace_id]
        assert found == ([("encoder", True), ("head", False)] if "embed" in request.action else [("inner", True)])
    assert any(task.batch_size for task in server.tasks)
