"""`gputrace report`, as its user sees it."""

import itertools
import json
import os
import pty
import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from gputrace.analysis.diff import DEFAULT_GATES, compare, profile
from gputrace.analysis.report import analyse
from gputrace.analysis.table.builder import build_table
from gputrace.cli.views.diff import diff_json
from gputrace.cli.views.json import report_json
from gputrace.errors import InputError
from gputrace.schema.record import Link, Mark

from support.saving import save
from support.scenes import EPOCH_NS, MS, gpu_server, on_stream, process, span


def child_of(parent, *arguments, after=(), **fields):
    task = span(*arguments, parent_span_id=parent.span_id, **fields)
    task.trace_id = parent.trace_id
    task.links = tuple(Link(earlier.trace_id, earlier.span_id, "after") for earlier in after)
    return task


def test_json_has_null_for_what_was_not_measured(cli, tmp_path):
    save(tmp_path / "traces", [span(0, run=MS, model=None), span(3 * MS, run=MS, model=None, result="unknown")])
    result = json.loads(cli("report", "traces", "--json").stdout)
    top = {"version": 1, "tasks": 2, "failed": 0, "dropped": 0, "skipped_records": 0, "estimated": False, "devices": []}
    figures = dict.fromkeys(("mean", "p50", "p95", "p99", "max"), MS)
    group = {"model": None, "action": "infer", "count": 2, "failed": 0, "unknown": 1, "batches": 2}
    group |= dict.fromkeys(("queue_ns", "prepare_ns", "async_ns", "gpu_wait_ns", "gpu_ns"))
    causes = [{"kind": "work", "name": "infer", "where": None, "share": 1, "inferred": False}]
    tail = {"phase": "exec", "share": 1, "blocked_by": [], "causes": causes}
    group |= {"total_ns": figures, "exec_ns": figures, "tail": tail}
    assert {key: result[key] for key in top} == top
    assert [{key: each[key] for key in group} for each in result["groups"]] == [group]
    assert [(e["name"], e["busy_ns"], e["busy_share"]) for e in result["executors"]] == [("worker", 2 * MS, 0.5)]


def test_the_table_shows_shares_and_a_dash_for_the_unmeasured(says):
    assert "embed infer 1 0 4.00 ms 4.00 ms 75% - 25% - - -" in says([span(0, 3 * MS, MS)])


def test_the_order_of_the_records_changes_nothing(report):
    records = list(gpu_server(1500))
    forward, backward = (json.dumps(report(each, "--json")) for each in (records, records[::-1]))
    rounded = {"parse_float": lambda text: round(float(text), 6)}
    assert json.loads(forward, **rounded) == json.loads(backward, **rounded)


def test_loss_and_inference_come_before_the_table(report, says):
    losses = [span(0, kind="loss", model=None, action="overflow", dropped=count) for count in (1000, 234)]
    records = [span(0, MS, MS, queue_inferred=True), *losses]
    top = says(records).partition(" model action ")[0]
    assert "1,234 tasks dropped (overflow: 1,234)" in top
    assert "The queue time of 1 task is inferred" in top
    assert [report(losses, "--json")[key] for key in ("tasks", "dropped", "groups")] == [0, 1234, []]
    assert "1,234 dropped" in says(losses)


@pytest.mark.parametrize(
    ("flags", "tasks"),
    [
        (["--model", "a"], 5),
        (["--model", "a", "--model", "b[0]"], 10),
        (["--action", "inf*", "--since", "2s", "--until", "5s"], 3),
        (["--since", "-2.5s"], 3),
        (["--until", "2026-09-21T16:13:22+02:00"], 2),
    ],
)
def test_filters_choose_tasks(report, flags, tasks):
    records = [span(n * 1000 * MS, run=MS, model="a" if n % 2 else "b[0]") for n in range(10)]
    assert report(records, "--json", *flags)["tasks"] == tasks


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "embd"], "No task has the model embd. The recording has embed."),
        (["--since", "1h"], "The recording lasts 0.001 s"),
        (["--since", "soon"], "--since"),
        (["--by", "tenant"], "No task has the attribute tenant"),
        (["--trace-id", "xyz"], "not a trace id"),
        (["--trace-id", "1" * 32], "has no trace"),
        (["--slowest", "0"], "--slowest"),
    ],
)
def test_a_wrong_flag_gets_one_line(report, flags, cause):
    assert cause in report([span(0, run=MS)], *flags, status=2)


def test_html_never_replaces_the_recording(gputrace_command, tmp_path):
    (file,) = save(tmp_path / "traces", [span(0, run=MS)]).glob("*.jsonl")
    for path in (file, file.parent):
        assert "would overwrite the recording" in gputrace_command("report", path, "--html", file, status=2)


@pytest.mark.parametrize(
    ("by", "counts"),
    [
        ("tenant", [(2, 1), (10, 2), (None, 1)]),
        ("model_version", [("3", 1), (None, 3)]),
        ("host.name", [("node-a", 4)]),
    ],
)
def test_by_splits_on_any_attribute(report, by, counts):
    records = [*(span(0, run=MS, attributes={"tenant": n}) for n in (10, 2, 10)), span(0, run=MS, model_version="3")]
    assert [(group["by"], group["count"]) for group in report(records, "--json", "--by", by)["groups"]] == counts


def test_by_refuses_an_attribute_that_differs_on_every_task():
    with pytest.raises(InputError, match="action_id has over 10,000 values"):
        build_table((span(0, run=MS, action_id=str(n)) for n in itertools.count()), by="action_id")


def test_marks_and_timings_have_figures(report, says):
    marks = tuple(Mark("token", EPOCH_NS + at * MS) for at in (12, 15, 19))
    records = [span(10 * MS, run=10 * MS, marks=marks, attributes={"send_ns": 5000, "note_ns": "text", "rows": 3})]
    (group,) = report(records, "--json")["groups"]
    assert (group["marks"]["token"]["p50"], list(group["timings"])) == (2 * MS, ["send_ns"])
    late = span(0, run=9000 * MS, model="late", marks=(Mark("token", EPOCH_NS + 8000 * MS),))
    assert [each["marks"]["token"]["max"] for each in report([*records, late], "--json")["groups"]] == [
        2 * MS,
        8000 * MS,
    ]
    assert "embed infer token 1 2.00 ms" in says(records)
    assert "model action send embed infer 5.00 µs" in says(records)


def test_a_device_is_known_by_its_uuid_and_its_time_is_split_by_model(report):
    there = on_stream(0, 10 * MS, MS) | {"device": "cuda:3", "resource": process(7), "model": "rerank"}
    records = [span(0, run=MS, **on_stream(0, 30 * MS, MS)), span(25 * MS, run=MS, **there)]
    (device,) = report(records, "--json")["devices"]
    assert (device["name"], device["busy_ns"], device["busy_share"]) == ("cuda:0", 35 * MS, 1)
    assert [tuple(model.values()) for model in device["models"]] == [
        ("embed", 30 * MS, 0.75),
        ("rerank", 10 * MS, 0.25),
    ]


@pytest.mark.parametrize(("linked", "middle"), [(True, ("long", 50 * MS)), (False, ("bystander", 55 * MS))])
def test_the_critical_path_follows_links_or_else_times(report, says, linked, middle):
    run = span(0, kind="group", model="graph", end_ns=EPOCH_NS + 80 * MS, weight=None)
    first = child_of(run, 0, 0, 10 * MS, action="first")
    branches = [
        child_of(run, 10 * MS, 0, took * MS, action=name, executor=name, after=[first] * linked)
        for name, took in (("short", 20), ("long", 50), ("bystander", 55))
    ]
    records = [run, first, *branches, child_of(run, 70 * MS, 0, 10 * MS, action="last", after=branches[:2] * linked)]
    (path,) = report(records, "--json")["critical_paths"]
    steps = [(step["action"], step["critical_ns"]) for step in path["slowest"]["steps"]]
    assert steps == [("first", 10 * MS), middle, ("last", 10 * MS)]
    assert ("order inferred" in says(records)) != linked
    assert f"* embed/{middle[0]}" in says(records, "--trace-id", run.trace_id)


def test_the_next_command_leads_from_the_slowest_task_to_its_waterfall(gputrace_command, tmp_path):
    slow = span(0, 100 * MS, 100 * MS, action_id="req-17")
    save(tmp_path / "my traces", [span(50 * MS, run=50 * MS, model="rerank"), slow])
    text = gputrace_command("report", "my traces")
    for _ in range(2):
        text = gputrace_command(*shlex.split(text.splitlines()[-1])[2:])
    assert slow.trace_id in text
    assert "req-17" in text
    (line,) = (line for line in text.splitlines() if "behind rerank/infer" in line)
    bar = line.split("|")[1]
    assert "50.0 ms" in line
    assert [bar.index("x"), bar.rindex("x") + 1] == pytest.approx([len(bar) / 4, len(bar) / 2], abs=1)
    for typed in (slow.trace_id[:10].upper(), f"00-{slow.trace_id}-{slow.span_id}-01"):
        assert gputrace_command("report", "my traces", "--trace-id", typed) == text


@pytest.mark.parametrize("width", [80, 100])
def test_many_long_and_odd_names_stay_text_and_fit(report, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    names = ["[bold]x[/]", "a\x1b[2Jb\nc", "模型" * 40, *(f"void kernel<{'T, ' * 99}{n}>" for n in range(60))]
    records = [
        span(n * MS, MS, (999 - n) * MS, model=name, action=name, executor=name, **on_stream(1, MS, MS, name))
        for n, name in enumerate(names)
    ]
    text = report(records, "--slowest", "3") + report(records, "--trace-id", records[2].trace_id)
    assert "[bold]x[/]" in text
    assert "\x1b" not in text
    assert "43 more" in text
    assert max(cell_len(line) for line in text.splitlines() if not line.startswith("Next: ")) <= width


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_it_asks_for_none(tmp_path, variables, coloured):
    save(tmp_path / "traces", [span(0, run=MS)])
    environment = ["env", "-u", "NO_COLOR", "TERM=xterm", *(f"{k}={v}" for k, v in variables.items())]
    primary, secondary = pty.openpty()
    command = [*environment, sys.executable, "-m", "gputrace", "report", str(tmp_path / "traces")]
    os.waitpid(os.posix_spawnp("env", command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, secondary, 1)]), 0)
    os.close(secondary)
    printed = os.read(primary, 65536)
    os.close(primary)
    assert b"1 task" in printed
    assert (b"\x1b[" in printed) == coloured


def test_an_ascii_terminal_gets_ascii(cli, tmp_path):
    save(tmp_path / "traces", [span(0, run=5000, model="模型")])
    assert "5.00 us" in cli("report", "traces", env={"PYTHONIOENCODING": "ascii"}).stdout


TIMES = st.none() | st.sampled_from([0, 1, 1000, 2**53, 2**60])
FIELDS = {"weight": st.sampled_from([0.0, 0.001, 1.0, 1e18]), "kind": st.sampled_from(["task", "batch", "group"])}
FIELDS |= dict.fromkeys(("gpu_ns", "gpu_wait_ns", "prepare_ns", "size", "blocker_ns", "gpu_share_ns"), TIMES)
FIELDS |= dict.fromkeys(("executor", "pool", "stream", "device", "model", "kept"), st.sampled_from([None, "", "slow"]))


# A collection during this test may finalise what an earlier test left open.
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@given(st.lists(st.tuples(TIMES, TIMES, st.integers(0, 9), st.fixed_dictionaries({}, optional=FIELDS)), max_size=12))
def test_any_records_give_a_result(shapes):
    records = [span(0, queue, run, **fields) for queue, run, _, fields in shapes]
    for record, (_, _, parent, _) in zip(records, shapes, strict=True):
        record.trace_id, record.parent_span_id = "1" * 32, records[parent % len(records)].span_id  # with cycles
        record.links = (Link(record.trace_id, records[parent // 2 % len(records)].span_id, "after"),)
    table = build_table(records)
    json.dumps(report_json(analyse(table)), allow_nan=False)
    same = compare(profile(table), profile(table), DEFAULT_GATES, 0)
    json.dumps(diff_json(same, None, []), allow_nan=False)
    assert not same.regression


def test_long_names_stay_distinct_and_headings_whole_in_a_narrow_terminal(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    names = [f"[param|pytorch.model.alex_net|0|0|0|{stage}|forward]" for stage in ("measure", "warmup")]
    fields = {"action": "aten::cudnn_convolution", "gpu_ns": MS, "device": "cuda:0", "stream": "7"}
    lines = report([span(at * MS, MS, MS, model=name, **fields) for at, name in enumerate(names)]).splitlines()
    assert len({line.split()[0] for line in lines[lines.index("") + 2 :][:2]}) == 2
    assert any(line.endswith("host, share of total  stream") and len(line) <= 70 for line in lines)
