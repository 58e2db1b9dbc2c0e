import json
import re

import pytest


def test_the_demo_names_the_cause_that_was_planted(cli, tmp_path):
    text = " ".join(cli("demo", env={"GPUTRACE_SAMPLE_RATE": "0"}).stdout.split())

    assert re.match(r"Serving two models with (NumPy on the CPU|CuPy on )", text)
    assert re.search(r"embed/infer[^/]* time in queue, \d+% of that behind rerank/infer on worker", text)
    assert "Next: gputrace report" in text
    report = json.loads(cli("report", "--json").stdout)  # the demo is now the latest run
    groups = {group["model"]: group for group in report["groups"]}
    assert (report["failed"], report["dropped"], groups["rerank"]["count"]) == (0, 0, 16)
    assert groups["embed"]["tail"]["blocked_by"][0]["model"] == "rerank"
    [search] = report["units"]
    assert [search["tail"]["causes"][0][key] for key in ("kind", "name")] == ["lock", "SearchIndex.reload_index"]


@pytest.mark.full
def test_a_second_demo_is_not_mixed_with_the_first(cli, tmp_path):
    directory = tmp_path / "new, with: odd" / "name"
    cli("demo", "-o", directory)
    before = {path: path.read_bytes() for path in directory.glob("*.jsonl")}

    refusal = cli("demo", "-o", directory, status=2)

    assert "already holds a recording" in refusal.stderr
    assert before
    assert {path: path.read_bytes() for path in directory.glob("*.jsonl")} == before


@pytest.mark.parametrize(
    ("variable", "value"), [("GPUTRACE_DISABLED", "1"), ("GPUTRACE_FLUSH_INTERVAL", "soon")], ids=["off", "wrong"]
)
def test_a_variable_that_would_stop_the_recording_is_named(cli, variable, value):
    refusal = cli("demo", env={variable: value}, status=2)

    assert variable in refusal.stderr
    assert len(refusal.stderr.splitlines()) == 1
