"""Whole programs that have never heard of gputrace, against their own account of themselves."""

import json
import statistics
import sys

import pytest

from support.paths import ROOT

pytestmark = pytest.mark.full


@pytest.fixture
def serve(cli, shared, tmp_path):
    """Run the plain server. Gives the report's groups by model, and the server's own figures."""

    def serve(name, *options, flags=()):
        program = shared / "workloads" / "server_plain.py"
        cli("run", "-o", name, *flags, "--", sys.executable, program, "--truth", "truth.json", *options)
        groups = json.loads(cli("report", name, "--json").stdout)["groups"]
        return {group["model"]: group for group in groups}, json.loads((tmp_path / "truth.json").read_text())

    return serve


def blame(group):
    return {entry["model"]: entry["share"] for entry in group["tail"]["blocked_by"]}


def check_against_truth(groups, truth, embed, rerank):
    assert {model: group["count"] for model, group in groups.items()} == {
        embed: truth["models"]["embed"]["requests"],
        rerank: truth["models"]["rerank"]["requests"],
    }
    tail, own = groups[embed]["tail"], truth["tail"]["embed"]
    assert tail["phase"] == "queue" and tail["share"] == pytest.approx(own["queue_share"], abs=0.1)
    assert blame(groups[embed])[rerank] == pytest.approx(own["blocked_by"]["rerank"], abs=0.1)


@pytest.mark.alone
def test_the_plain_servers_tail_is_explained_and_its_fix_and_its_regression_are_seen(serve, cli):
    check_against_truth(*serve("before"), "Embed", "Rerank")
    fixed, truth = serve("fixed", "--fix", "--seconds", 2)
    assert fixed["Embed"]["count"] == truth["models"]["embed"]["requests"] and "Rerank" not in blame(fixed["Embed"])
    serve("slower", "--regress")
    assert "Embed" in cli("diff", "before", "slower", "--fail-over", "10%", status=1).stdout


@pytest.mark.alone
def test_its_numpy_models_are_explained_through_a_target(serve):
    groups, truth = serve("out", "--numpy", "--seconds", 2, flags=["--trace", "__main__:Paced.forward"])
    check_against_truth(groups, truth, "NumpyEmbed", "NumpyRerank")


def test_a_target_that_is_given_the_requests_matches_them_by_identity_and_hides_the_modules(traced, shared):
    program = shared / "workloads" / "server_plain.py"
    done = traced([sys.executable, program, "--seconds", 1], "--trace", "__main__:Server.run_batch")
    assert f"served {len(done.tasks)} requests" in done.stdout and "inferred" not in done.said
    assert {(task.model, task.action, bool(task.queue_ns)) for task in done.tasks} == {("Server", "run_batch", True)}


def test_the_example_of_a_shared_worker_names_the_blocker(traced):
    done = traced([sys.executable, ROOT / "examples" / "unchanged_workers.py"], "--trace", "__main__:Model.predict")
    assert len(done.tasks) == 200 and "behind Summarise/predict" in done.said


@pytest.mark.alone
def test_a_hugging_face_model_behind_fastapi_gets_its_own_counts_and_latency(traced):
    done = traced([sys.executable, ROOT / "examples" / "unchanged_server.py", "--requests", 60], status=None)
    if done.returncode and "couldn't connect" in done.said:
        pytest.skip("the model cannot be downloaded")
    assert done.returncode == 0, done.stderr
    own = json.loads(done.stdout)
    requests, passes = ([task for task in done.tasks if task.action == name] for name in ("embed", "forward"))
    assert (len(requests), len(passes)) == (own["requests"], own["batches"])
    assert {task.model for task in passes} == {"BertModel"} and sum(task.size for task in passes) == len(requests)
    # The server's figure also covers the way back to the handler, through the event loop.
    assert 0.5 * own["p50_ms"] < statistics.median(task.total_ns for task in requests) / 1e6 <= own["p50_ms"]


def test_fastapis_worker_threads_give_one_task_a_call_whatever_else_they_served(traced):
    done = traced(
        """
        from fastapi import FastAPI
        from fastapi.testclient import TestClient

        def predict(): return 1

        app = FastAPI()
        app.get("/health")(lambda: "ok")
        app.get("/predict")(lambda: predict())
        with TestClient(app) as client:
            for path in ["/health", "/health", "/predict"] * 5:
                client.get(path).raise_for_status()
        """,
        "--trace=__main__:predict",
    )
    assert [(task.batch_size, bool(task.queue_ns)) for task in done.tasks if task.action == "predict"] == [
        (None, True)
    ] * 5
