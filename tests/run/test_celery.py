"""Celery under `gputrace run`, on brokers that need no server."""

import json
import os
import sys
from collections import Counter

import pytest

from support.recorded import spans_of_kind

pytestmark = pytest.mark.full

APP = """
    import os, gputrace
    from celery import Celery, exceptions

    folders = {"data_folder_out": "sent", "data_folder_in": "broker", "control_folder": "control"}
    app = Celery(broker="filesystem://")
    app.conf.update(broker_transport_options=folders | {"polling_interval": 0.01}, worker_enable_remote_control=False)

    @app.task(name="embed", bind=True)
    def embed(self, *_):
        assert self.request.headers is None or "untraced" in os.environ, self.request.headers
        gputrace.trace(int, model="net")()

    @app.task(name="flaky", bind=True)
    def flaky(self):
        if not self.request.retries:
            raise self.retry(countdown=0)

    @app.task(name="raising")
    def raising(name):
        raise getattr(exceptions, name)()

    @app.task(name="later")
    def later(): pass
"""

# It publishes, then runs a worker until that has made so many executions.
MAIN = """
    import os, subprocess, sys, time, gputrace
    from pathlib import Path

    pool, expected, untraced = sys.argv[1:]
    os.mkdir("sent"), os.mkdir("broker")
    plain = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GPUTRACE")}
    plain["untraced"] = "1"
    subprocess.run([sys.executable, "publish.py"], env=plain if untraced == "publisher" else None, check=True)
    with gputrace.trace(action="published"):
        pass
    command = [sys.executable, "-m", "celery", "-A", "counted", "worker", "-P", pool, "-c", "2", "-n", "node@here"]
    command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    (done := Path("done")).touch()
    with subprocess.Popen(command, env=plain if untraced == "worker" else None) as worker:
        while worker.poll() is None and len(done.read_text().split()) < int(expected):
            for message in Path("sent").iterdir():
                if message.stat().st_size:  # this broker's reader would take a file that is still being written
                    message.rename(Path("broker", message.name))
            time.sleep(0.02)
        worker.terminate()
"""

COUNTED = """
    from celery import signals
    from app import app

    @signals.task_postrun.connect
    def count(state, **_):
        with open("done", "a") as file:
            print(state, file=file)
"""


@pytest.fixture
def serve(traced, script, tmp_path):
    pytest.importorskip("celery")

    def serve(publish, pool, executions, untraced="none"):
        script(APP, "app.py"), script(COUNTED, "counted.py")
        script(f"from app import *\nwith gputrace.group(action='all'): {publish}", "publish.py")
        done = traced(
            [sys.executable, script(MAIN), pool, executions, untraced], env={"C_FORCE_ROOT": os.getuid() == 0}
        )
        assert "internal error" not in done.said and "is not traced:" not in done.said
        spans = [*done.tasks, *spans_of_kind(tmp_path / "out", "group")]
        return {action: [span for span in spans if span.action == action] for action in {s.action for s in spans}}

    return serve


@pytest.mark.parametrize("pool", ["solo", "threads", "prefork"])
def test_each_execution_is_a_task_from_its_publish_and_under_its_publisher(serve, pool):
    errors = "[raising.delay(name) for name in ('Ignore', 'Reject', 'TaskError')]"
    tasks = serve(f"(embed.s() | embed.s()).delay(), flaky.delay(), later.apply_async(countdown=1), {errors}", pool, 8)
    assert tasks.pop("later")[0].start_ns - tasks["all"][0].start_ns > 0.9e9  # it waited from its ETA
    (group,), (published,), children = tasks.pop("all"), tasks.pop("published"), tasks.pop("int")
    ours = [task for some in tasks.values() for task in some]
    counts = Counter((task.action, task.result) for task in ours)
    assert counts == {("embed", "ok"): 2, ("flaky", "ok"): 2, ("raising", "ok"): 2, ("raising", "failed"): 1}
    assert {task.error_type for task in ours} == {None, "celery.exceptions.TaskError"}
    assert {task.attributes.get("celery.state") for task in ours} == {None, "RETRY", "IGNORED", "REJECTED"}
    assert {(task.trace_id, task.pool) for task in ours} == {(group.trace_id, "node@here")}
    assert {task.parent_span_id for task in children} == {task.span_id for task in tasks["embed"]}
    for first, second in (tasks["embed"], tasks["flaky"]):
        assert (first.parent_span_id, second.parent_span_id) == (group.span_id, first.span_id)
        assert first.start_ns < published.start_ns < second.start_ns and first.queue_ns


def test_with_an_untraced_publisher_the_wait_begins_when_the_worker_received_it(serve):
    tasks = serve("later.delay(), later.apply_async(headers={'gputrace': '[1, 2'})", "solo", 2, untraced="publisher")
    assert len(tasks["later"]) == 2
    for task in tasks["later"]:
        assert task.start_ns > tasks["published"][0].start_ns and task.queue_ns and not task.parent_span_id


def test_an_untraced_worker_ignores_the_header(serve, tmp_path):
    assert set(serve("embed.delay(), flaky.delay()", "solo", 3, untraced="worker")) == {"all", "published"}
    assert sorted((tmp_path / "done").read_text().split()) == ["RETRY", "SUCCESS", "SUCCESS"]


@pytest.mark.alone
def test_the_report_names_the_task_that_another_waited_behind(traced, cli, shared):
    pytest.importorskip("celery")
    done = traced([sys.executable, shared / "workloads" / "serving" / "celery_worker.py"])
    groups = {group["action"]: group for group in json.loads(cli("report", "out", "--json").stdout)["groups"]}
    assert groups["embed"]["count"] == 200 and groups["embed"]["tail"]["blocked_by"][0]["action"] == "rerank"
    assert groups["embed"]["total_ns"]["p99"] / 1e6 == pytest.approx(json.loads(done.stdout)["p99_ms"], rel=0.1)


def test_an_eager_call_is_a_task_with_no_queue_phase(traced):
    pytest.importorskip("celery")
    done = traced("""
        from celery import Celery
        @Celery(broker="memory://").task(name="double")
        def double(x): return 2 * x
        print(double.apply([2]).get(), double(3), double.apply([None]).state)
    """)
    assert done.stdout == "4 6 FAILURE\n"
    assert [(task.error_type, task.queue_ns) for task in done.tasks] == [(None, None), ("TypeError", None)]
