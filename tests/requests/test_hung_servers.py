"""Servers with a hung request, in `gputrace top`."""

import pytest

from support.waiting import wait_until

pytestmark = pytest.mark.full

SOON = {"GPUTRACE_STUCK_AFTER": "300ms"}


def stuck(server):
    """The first view in which every process has answered, and the request that hangs is stuck."""

    def is_ready(view):
        has_all = all(process["status"] != "not answering" for process in view["processes"])
        return has_all and any(row["stuck_on"] and row["action"] == "GET /block" for row in view["open"])

    return wait_until(lambda: (view := server.top()) and is_ready(view) and view)


@pytest.mark.parametrize("worker", ["sync", "gthread"])
def test_top_adds_up_the_workers_of_gunicorn_and_names_the_one_that_hangs(serve, worker):
    with serve(
        f"gunicorn -b fd://{{fd}} --no-control-socket -w 3 -t 0 -k {worker} wsgi_service:flask_app", env=SOON
    ) as server:
        blocking = server.send("/block")
        wait_until((server.directory / "blocked").exists)
        for number in range(30 if worker == "sync" else 0):  # a gthread worker accepts even with no thread free
            server.get(f"/items/{number}")
        wait_until(lambda: len(server.top()["processes"]) == 4)
        view = stuck(server)
        (server.directory / "sent").touch()
        server.answer(blocking)
    [row] = view["open"]
    assert (row["kind"], row["action"], row["where"].split()[-1]) == ("request", "GET /block", "wait_for_file")
    assert (row["pid"], row["trace_id"]) == (server.at("/block").resource["process.pid"], server.at("/block").trace_id)
    counts = {each["kind"]: each["count"] for each in view["rates"]}
    assert counts == ({"request": 30, "task": 30} if worker == "sync" else {})


def test_the_request_that_blocks_an_event_loop_is_stuck_at_its_line(serve):
    with serve("uvicorn asgi_service:app --fd {fd} --no-access-log", env=SOON) as server:
        server.get("/items/1")
        blocking = server.send("/block")
        wait_until((server.directory / "blocked").exists)
        view = stuck(server)
        (server.directory / "sent").touch()
        server.answer(blocking)
    [row] = view["open"]
    assert (row["stuck_on"], row["where"].split()[-1], row["trace_id"]) == (
        "host",
        "wait_for_file",
        server.at("/block").trace_id,
    )
