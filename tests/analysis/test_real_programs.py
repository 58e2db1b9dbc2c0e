"""From a traced program to its explanation, with nothing made by hand."""

import json
import sys

import pytest

SERVER = """
    import queue, sys, threading, time
    import gputrace

    gputrace.configure(export="file:traces", **eval(sys.argv[1]))
    inbox, holding, queued = queue.SimpleQueue(), threading.Event(), threading.Event()

    def work():
        while item := inbox.get():
            task, job = item
            with task.exec():
                job()

    def submit(model, job):
        inbox.put((gputrace.enqueue(model=model, action="infer"), job))

    worker = threading.Thread(target=work, name="worker")
    worker.start()
    for _ in range(400):
        done = threading.Event()
        submit("embed", done.set)
        done.wait()
    submit("rerank", lambda: (holding.set(), queued.wait(), time.sleep(0.6)))
    holding.wait()
    for _ in range(20):
        submit("embed", int)
    queued.set()
    inbox.put(None)
    worker.join()
"""


@pytest.mark.parametrize("settings", [{}, {"sample_rate": "embed=0.25,*=0", "keep_slow": "100ms"}])
def test_a_model_that_ran_once_is_named_as_the_cause(python, gputrace_command, settings):
    python(SERVER, settings)
    result = gputrace_command("report", "traces", "--json", "--model", "embed")
    (embed,) = result["groups"]
    assert result["estimated"] == bool(settings)
    assert embed["count"] == pytest.approx(420, rel=0.6 * bool(settings))
    assert embed["tail"]["phase"] == "queue"
    assert embed["tail"]["blocked_by"][0]["model"] == "rerank"
    assert embed["tail"]["blocked_by"][0]["share"] > 0.6
    assert "behind rerank/infer" in " ".join(gputrace_command("report", "traces").split())


@pytest.mark.full
@pytest.mark.alone
def test_the_unchanged_server_agrees_with_its_own_account(cli, shared, tmp_path):
    server = (sys.executable, shared / "workloads" / "server_plain.py")
    cli("run", "-o", "plain", "--", *server, "--truth", "truth.json")
    cli("run", "-o", "slower", "--", *server, "--regress")
    truth = json.loads((tmp_path / "truth.json").read_text())
    (embed,) = json.loads(cli("report", "plain", "--json", "--model", "Embed").stdout)["groups"]
    assert (embed["count"], embed["batches"]) == tuple(map(truth["models"]["embed"].get, ("requests", "batches")))
    assert embed["tail"]["phase"] == "queue"
    # A pause of the machine may outlast the planted cause, and then both accounts have it.
    shares = {"embed": 0, "rerank": 0} | {each["model"].lower(): each["share"] for each in embed["tail"]["blocked_by"]}
    assert shares == pytest.approx(truth["tail"]["embed"]["blocked_by"], abs=0.1)
    assert "Regression: Embed/forward" in cli("diff", "plain", "slower", "--gate", "exec.p10", status=1).stdout
