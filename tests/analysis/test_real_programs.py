"""From a traced program to its explanation, with nothing made by hand."""

import json
import re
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
    cli("run", "-o", "plain", "--", sys.executable, shared / "workloads" / "server_plain.py", "--truth", "truth.json")
    truth = json.loads((tmp_path / "truth.json").read_text())
    (embed,) = json.loads(cli("report", "plain", "--json", "--model", "Embed").stdout)["groups"]
    assert (embed["count"], embed["batches"]) == tuple(map(truth["models"]["embed"].get, ("requests", "batches")))
    # A pause of the machine may outlast the planted cause, so the two accounts are compared, whatever they blame.
    ours, theirs = embed["tail"], truth["tail"]["embed"]
    waited = ours["share"] if ours["phase"] == "queue" else 1 - ours["share"]
    shares = {each["model"].lower(): each["share"] for each in ours["blocked_by"]}
    for model, share in theirs["blocked_by"].items():
        assert shares.get(model, 0) * waited == pytest.approx(share * theirs["queue_share"], abs=0.1), model


MODEL = """
    import sys, time

    def predict():
        time.sleep(float(sys.argv[1]))

    for _ in range(20):
        predict()
"""


@pytest.mark.full
def test_diff_fails_on_a_program_that_became_slower(cli, script):
    # Two real runs may differ severalfold by the machine alone, so test_diff.py has the small slowdowns.
    for name, seconds in (("before", 0.001), ("after", 0.15)):
        cli("run", "-o", name, "--trace", "__main__:predict", "--", sys.executable, script(MODEL), seconds)
    assert re.search(r"Regression: \S*predict exec.p50 went from", cli("diff", "before", "after", status=1).stdout)
