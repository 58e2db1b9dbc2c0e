"""Requests under gunicorn."""

import pytest

from support.waiting import wait_until

pytestmark = pytest.mark.full

GUNICORN = "gunicorn -b fd://{fd} --no-control-socket"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module", params=[("sync", False), ("gthread", False), ("gthread", True)], ids=str)
def served(request, serve):
    worker, unix = request.param
    with serve(f"{GUNICORN} -k {worker} wsgi_service:flask_app", unix=unix) as server:
        server.get("/items/1?token=secret", headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        for path in ("/nothing", "/raise", "/busy", "/stream"):
            server.get(path)
        leaving = server.send("/leave")
        with leaving.getresponse() as response:
            response.read(1)
        leaving.close()
        blocking = server.send("/block")
        wait_until((server.directory / "blocked").exists)
        waiting = server.send("/items/2")
        (server.directory / "sent").touch()
        server.answer(blocking), server.answer(waiting)
    return server


def test_each_request_is_recorded_with_its_route_and_result(served):
    found = [(r.action, r.attributes["http.response.status_code"], r.result, r.error_type) for r in served.requests]
    assert found == [
        ("GET /items/<int:number>", 200, "ok", None),
        ("GET", 404, "ok", None),
        ("GET", 500, "failed", "KeyError"),
        ("GET /busy", 503, "failed", "503"),
        ("GET /stream", 200, "ok", None),
        ("GET /leave", 200, "cancelled", None),
        ("GET /block", 200, "ok", None),
        ("GET /items/<int:number>", 200, "ok", None),
    ]
    assert "secret" not in repr(served.spans)


def test_its_tasks_descend_from_it(served):
    request = served.at("/items/1")
    assert (request.trace_id, request.parent_span_id) == (TRACE, PARENT)
    assert [task.model for task in served.below(request) if task.model] == ["item"]
    assert [task.model for task in served.below(served.at("/stream")) if task.model] == ["item", "item"]
    assert [r.action for r in served.requests if r.marks] == ["GET /stream", "GET /leave"]


def test_the_wait_for_a_worker_is_its_queue_phase(served):
    assert served.at("/items/2").queue_ns > 100e6


def test_django_names_its_routes(serve):
    with serve(f"{GUNICORN} wsgi_service:django_app()") as server:
        server.get("/api/items/1")
    assert [request.action for request in server.requests] == ["GET /api/items/<int:number>"]


def test_a_gevent_worker_serves_as_usual(serve):
    with serve(f"{GUNICORN} -k gevent wsgi_service:flask_app") as server:
        assert server.get("/stream") == (200, b"okok")
    assert len(server.tasks) == 2
