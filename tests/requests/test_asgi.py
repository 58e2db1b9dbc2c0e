"""Requests under uvicorn."""

import json

import pytest

from support.waiting import wait_until

pytestmark = pytest.mark.full

UVICORN = "uvicorn asgi_service:app --fd {fd} --no-access-log"
GUNICORN = "gunicorn asgi_service:app -b fd://{fd} --no-control-socket"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
INTERNAL, SERVER = 1, 2


@pytest.fixture(scope="module", params=["--http h11 --loop asyncio", "--http httptools --loop uvloop"])
def served(request, serve):
    with serve(f"{UVICORN} {request.param}") as server:
        exists = lambda name: wait_until((server.directory / name).exists)  # noqa: E731
        server.get("/items/1?token=secret", headers={"authorization": "secret"}, body="secret")
        server.get("/items/2", headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"})
        server.get("/items/3", "PURGE", headers={"traceparent": "nonsense"})
        for path in ("/api/v1/users/ann/items/4", "/tenants/acme/items/5", "/nothing", "/raise", "/busy", "/stream"):
            server.get(path)
        server.units = {path: json.loads(server.get(path)[1]) for path in ("/hops", "/plain", "/process")}
        server.get("/background")
        leaving = server.send("/leave")
        exists("leaving")
        leaving.close()
        # Only now has the loop surely ended the request before: a client can have the last byte sooner than that.
        (server.directory / "answered").touch()
        exists("background")
        blocking = server.send("/block")
        exists("blocked")
        waiting = server.send("/items/6")
        (server.directory / "sent").touch()
        server.answer(blocking), server.answer(waiting)
        for first in (0, 2):
            for connection in [server.send(f"/batch/{first + at}") for at in range(2)]:
                server.answer(connection)
        kept_alive = server.connect()
        for path in ("/items/7", "/items/8"):
            kept_alive.request("GET", path)
            kept_alive.getresponse().read()
        kept_alive.close()
    return server


def test_each_request_is_one_server_span(served):
    assert len(served.requests) == 22
    assert {served.spans[r.span_id].kind for r in served.requests} == {SERVER}
    assert {served.spans[r.span_id].kind for r in served.tasks} == {INTERNAL}
    assert {(r.model, r.weight) for r in served.requests} == {(None, 1.0)}
    assert served.at("/items/7").trace_id != served.at("/items/8").trace_id


def test_it_has_the_conventional_attributes_and_nothing_private(served):
    assert served.at("/items/1").attributes == {
        "http.request.method": "GET",
        "http.route": "/items/{number}",
        "http.response.status_code": 200,
        "url.scheme": "http",
        "url.path": "/items/1",
    }
    assert "secret" not in repr(served.spans)


def test_it_is_named_by_its_template_and_never_by_its_path(served):
    assert served.at("/api/v1/users/ann/items/4").action == "GET /api/v1/users/{user}/items/{number}"
    assert served.at("/tenants/acme/items/5").action == "GET /tenants/{tenant}/items/{number}"
    assert served.at("/nothing").action == "GET"
    unknown = served.at("/items/3")
    assert (unknown.action, unknown.attributes["http.request.method"]) == ("HTTP /items/{number}", "_OTHER")


def test_server_errors_fail_and_a_client_that_leaves_cancels(served):
    assert {r.attributes["url.path"]: (r.result, r.error_type) for r in served.requests if r.result != "ok"} == {
        "/raise": ("failed", "KeyError"),
        "/busy": ("failed", "503"),
        "/leave": ("cancelled", None),
    }


def test_it_continues_an_incoming_trace(served):
    request = served.at("/items/2")
    assert (request.trace_id, request.parent_span_id) == (TRACE, PARENT)
    assert "vendor=1" in request.trace_state
    assert [task.model for task in served.below(request)] == ["item"]
    assert served.at("/items/3").parent_span_id is None


def test_it_begins_at_its_arrival_behind_a_blocked_loop(served):
    assert served.at("/items/6").queue_ns > 150e6


def test_it_ends_at_its_last_byte(served):
    assert [r.attributes["url.path"] for r in served.requests if r.marks] == ["/stream"]
    assert [task.model for task in served.below(served.at("/stream"))] == ["streamed"]
    (background,) = [task for task in served.tasks if task.model == "background"]
    assert served.at("/background").end_ns < background.end_ns
    assert background.parent_span_id is None


def test_it_follows_its_work_across_threads_and_tasks(served):
    models = ["child", "queued", "pool", "anyio", "flow"]
    assert sorted(task.model for task in served.below(served.at("/hops")) if task.model) == sorted(models)
    unit = served.units["/hops"]
    assert unit["models"] == [*models, "foreign"]
    assert unit["thread_calls"] == [["on_a_thread", True, True]]
    assert unit["asyncio_tasks"] == 3  # its own, the middleware's and the child
    assert (unit["has_loop"], unit["is_elsewhere"]) == (True, False)
    assert served.units["/plain"]["thread_calls"] == [["plain", True, False]]
    assert served.units["/process"]["is_elsewhere"]
    assert [task.action for task in served.below(served.at("/process"))] == ["abs"]


def test_a_batcher_started_by_the_first_request_gives_each_its_own_task(served):
    for number in range(4):
        below = served.below(served.at(f"/batch/{number}"))
        assert [(r.kind, r.model, r.batch_size) for r in below] == [("task", "batched", 2)]


@pytest.mark.parametrize(
    ("command", "unix"),
    [
        (f"{UVICORN} --workers 2 --timeout-worker-healthcheck 60", False),
        (UVICORN, True),
        (f"{GUNICORN} -k uvicorn.workers.UvicornWorker --preload -w 2", False),
    ],
)
def test_the_count_is_exact_however_it_is_served(serve, command, unix):
    with serve(command, unix=unix) as server:
        for connection in [server.send(f"/items/{number}") for number in range(20)]:
            server.answer(connection)
    assert [len(server.below(request)) for request in server.requests] == [1] * 20


@pytest.mark.parametrize("sampler", ["sampled", "unsampled"])
def test_it_joins_the_programs_own_server_span(serve, sampler):
    with serve(UVICORN, env={"SERVER_SPANS": sampler}) as server:
        server.get("/items/1")
        unit = json.loads(server.get("/hops")[1])
    request = server.at("/items/1")
    assert (request.joined, server.spans[request.span_id].kind) == (True, INTERNAL)
    (task,) = [task for task in server.tasks if task.model == "item"]
    assert task.trace_id == request.trace_id
    assert request.parent_span_id is not None
    assert task.parent_span_id not in server.spans
    assert unit["models"] == ["child", "queued", "pool", "anyio", "flow", "foreign"]


def test_errors_and_slow_requests_survive_sampling(serve):
    settings = {
        "GPUTRACE_SAMPLE_RATE": "wanted=1,*=0",
        "GPUTRACE_KEEP_SLOW": "1s",
        "GPUTRACE_PARENT_SAMPLING": "follow",
    }
    with serve(UVICORN, env=settings) as server:
        server.get("/nothing")  # which waits for the server to start
        server.get("/model/wanted", headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        for path in ("/model/wanted", "/model/skipped", "/model/slow?seconds=1.1", "/busy"):
            server.get(path)
    kept = {r.attributes["url.path"]: (r.kept, r.weight) for r in server.requests if r.action != "GET"}
    assert TRACE not in {record.trace_id for record in server.records}
    assert kept == {"/model/wanted": (None, 1), "/model/slow": ("slow", 0), "/busy": ("error", 1)}
    assert sorted((task.model, task.weight) for task in server.tasks) == [("slow", 0), ("wanted", 1)]
