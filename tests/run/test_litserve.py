"""LitServe under `gputrace run`."""

import json
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.recorded import spans_of_kind

pytestmark = [pytest.mark.full, pytest.mark.skipif(not find_spec("litserve"), reason="LitServe is not installed")]


def test_each_request_is_a_task_of_its_worker_under_its_handler(traced, tmp_path):
    done = traced([sys.executable, Path(__file__).parent / "programs" / "litserve_apis.py"])
    assert done.stdout.splitlines() == [
        *("/single hi 200 1", "/single bug 500 0", "/single bad 422 0", "/streaming hi 200 2", "/async hi 200 1"),
        *("/late hi 504 0", "/batched hi 200 1", "/batched hi 200 1"),
    ]
    assert "internal error" not in done.said and "is not traced:" not in done.said
    tasks = done.tasks
    assert {task.action for task in tasks} == {"predict", "net"}  # and no idle poll
    requests = [task for task in tasks if task.action == "predict"]
    assert Counter((task.model, task.error_type, task.batch_size) for task in requests) == {
        ("Single", None, None): 2,
        ("Single", "KeyError", None): 1,
        ("Streaming", None, None): 1,
        ("Async", None, None): 1,
        ("Late", "fastapi.exceptions.HTTPException", None): 1,
        ("Batched", None, 2): 2,
    }
    spans = {span.span_id: span for span in spans_of_kind(tmp_path / "out", "task", "batch", "group")}
    assert len({task.parent_span_id for task in requests}) == len(requests)
    for task in requests:
        handler = spans[task.parent_span_id]
        assert handler.action == "handler" and handler.resource["process.pid"] != task.resource["process.pid"]
        assert task.queue_ns and task.pool.startswith(f"/{task.model.lower()}@")
    parents = Counter(spans[task.parent_span_id].model for task in tasks if task.action == "net")
    assert parents == {"Single": 3, "Streaming": 2, "Async": 1, "Batched": 1}


@pytest.mark.alone
def test_the_wait_behind_a_heavy_batch_is_seen(traced, cli, shared):
    done = traced([sys.executable, shared / "workloads" / "serving" / "litserve_batch.py"])
    groups = {group["model"]: group for group in json.loads(cli("report", "out", "--json").stdout)["groups"]}
    assert set(groups) == {"Api", "Embed", "Rerank"} and (groups["Api"]["count"], groups["Api"]["failed"]) == (201, 0)
    longest = max(done.tasks, key=lambda task: task.queue_ns or 0)
    assert longest.queue_ns > 0.25e9 and longest.blocker_model == "Api"
