"""What `report` and `diff` print about generations."""

import dataclasses
import itertools
import random

import pytest

from support.engine_scenes import Engine, stalled, waves
from support.saving import save
from support.scenes import MS, span


def course(span_json):
    return {each["role"]: (each["count"], each["time_ns"] / MS) for each in span_json["course"]}


@pytest.mark.parametrize("columns", [80, 100])
def test_the_first_screen_has_tokens_gaps_and_iterations(report, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = report(stalled(on_device=True)[0]).splitlines()
    assert max(len(line) for line in lines if not line.startswith("Next:")) <= columns
    first = " ".join(" ".join(lines[:20]).split())
    assert "llm generate 30.0 ms 589 ms 10.0 ms" in first and " 610 ms" in first
    assert "115 90.6 11.0 s" in first  # 1.27 s on the device
    assert "llm/step 67 10.0 ms 50% 1.7 3 ▅▆▆▅▅▆▃▃▃▃▃▃▃▃▃▆█▃▃▃" in first


def test_device_time_for_a_thousand_tokens_is_split_by_tenant(says):
    text = says(stalled(on_device=True, attributes={"tenant": "a"})[0], "--by", "tenant")
    assert "60 47.2 6.67 s" in text and "55 51.4 15.8 s" in text


def test_a_recording_without_generations_has_neither_table(says):
    text = says([span(0, MS, MS)])
    assert "token" not in text and "iterations" not in text


@pytest.mark.parametrize("tokens", [60, pytest.param(10_000, marks=pytest.mark.full)])
def test_a_trace_draws_a_generations_course_in_a_few_lines(report, tokens):
    records, victim, long = stalled(tokens)
    text = report(records, "--trace-id", victim.trace_id)
    words = " ".join(text.split())
    assert len(text.splitlines()) < 25
    for expected in (
        *("prefill 20.0 ms", f"decoding x{tokens - 1:,}", "behind a 6,000-token prefill 600 ms", "sat out x5 50.0 ms"),
        *("first token 30.0 ms", "was 610 ms: 98% another request's prefill, of 6,000 tokens", long.trace_id),
    ):
        assert expected in words
    assert "The recording has" not in words


def test_the_json_of_a_trace_has_the_course(report):
    records, victim, long = stalled()
    (found,) = report(records, "--trace-id", victim.trace_id, "--json")["trace"]
    assert course(found) == {
        "prefill": (1, 20),
        "decode": (59, 590),
        "stall": (1, 600),
        "other_prefill": (1, 10),
        "sat_out": (5, 50),
    }
    assert found["stalled_by"] == {"model": "llm", "action": "generate", "size": 6000, "trace_id": long.trace_id}
    figures = ("iterations", "recorded_iterations", "output_tokens", "first_token_ns", "token_gap_max_ns")
    assert [found[name] for name in figures] == [60, 60, 60, 30 * MS, 610 * MS]


def test_a_prefill_in_chunks_is_one_stall_and_a_recomputation_is_its_own(report):
    engine = Engine()
    task, other = engine.arrive(), engine.arrive()
    engine.step([task, other], 10 * MS, prefilling=[task, other])
    engine.decode([task, other], 5)
    long = engine.arrive(6000)
    for _ in range(3):
        engine.step([task, other, long], 100 * MS, prefilling=[long], prefill_ns=90 * MS)
    long.record.first_token_ns = 300 * MS
    engine.decode([other, long], 2)
    engine.step([task, other, long], 50 * MS, prefilling=[task], prefill_ns=40 * MS)
    engine.complete(task, other, long)
    (found,) = report(engine.records, "--trace-id", task.record.trace_id, "--json")["trace"]
    expected = {"shared_prefill": (1, 10), "decode": (8, 80), "stall": (3, 270), "sat_out": (2, 20), "prefill": (1, 50)}
    assert (course(found), found["stalled_by"]["size"]) == (expected, 6000)


def test_a_sample_says_how_many_iterations_it_has_and_names_no_one_that_it_lacks(says):
    records, victim, _ = stalled()
    steps = [record for record in records if record.kind == "iteration"]
    kept = [dataclasses.replace(step, weight=0.0, kept="blocker") for step in steps[36:40]]
    text = says([*kept, dataclasses.replace(victim, weight=0.0, kept="slow")], "--trace-id", victim.trace_id)
    assert "The recording has 3 of its 60 iterations" in text and "in the engine's batch" in text
    assert "behind others' prefills 600 ms" in text and "of 6,000 tokens" in text and "waited for longest" not in text


def test_iterations_that_are_children_and_the_calls_in_them_are_folded_under_a_request(report):
    engine, request = Engine(), span(0, kind="request", model=None, action="POST /chat")
    engine.now = 5 * MS
    task = engine.arrive(hosted=True)
    task.record.trace_id, task.record.parent_span_id = request.trace_id, request.span_id
    steps = [engine.prefill(task, 40 * MS), *engine.decode([task], 299)]
    engine.complete(task)
    request.end_ns, calls = task.record.end_ns, []
    for step in steps:
        calls.append(call := span(step.start_ns - request.start_ns, run=MS, model="head", executor="engine"))
        call.trace_id, call.parent_span_id = step.trace_id, step.span_id
    records = [request, *engine.records, *calls]
    text = report(records, "--trace-id", request.trace_id)
    assert "decoding x299" in text and "head/infer x300" in text and "more span" not in text
    data = report(records, "--trace-id", request.trace_id, "--slowest", "100", "--json")
    assert [(each["kind"], each["first_token_ns"]) for each in data["trace"]] == [
        ("request", 45 * MS),
        ("task", 40 * MS),
    ]
    assert course(data["trace"][1]) == {"prefill": (1, 40), "decode": (299, 2990), "nested": (300, 300)}
    assert [(each["kind"], each["output_tokens"]) for each in data["slowest"]] == [("request", 300)]


def test_the_slowest_are_generations_with_their_first_token_and_longest_gap(says):
    records, victim, _ = stalled()
    text = says(records, "--slowest", "50")
    assert "The 3 slowest tasks" in text
    assert f"{victim.trace_id[:8]} 60 30.0 ms 610 ms 98% another's prefill, 6,000 tokens" in text


def run_of(seed, scale=1.0, count=12, batch_size=4, tokens=30, spread=0.2):
    chance = random.Random(seed)
    times_ns = (int(10 * MS * scale * chance.lognormvariate(0, spread)) for _ in itertools.count())
    return waves(count, batch_size, tokens, times_ns)


def changes(result):
    return {change["metric"]: change for change in result["groups"][0]["changes"]}


def test_diff_gates_on_the_first_token_and_the_gap_only_when_asked(diff):
    before, after = run_of(1, spread=0.05), run_of(2, 1.5, spread=0.05)
    text = diff(before, after, "--gate", "first_token.p50,token_gap.p99", status=1)
    assert "llm/generate first_token.p50 went from" in text and "llm/generate token_gap.p99 went from" in text
    found = changes(diff(before, after, "--gate", "queue", "--json"))
    shown = [found[f"{time}.{statistic}"] for time in ("first_token", "token_gap") for statistic in ("p50", "p99")]
    assert [change["verdict"] for change in shown] == ["slower", "too_few", "slower", "slower"]
    assert not any(change["gated"] for change in shown)


@pytest.mark.full
def test_identical_engines_do_not_fire(diff):
    gates = "first_token,token_gap,token_gap.p99,token_gap.mean"
    for seed in range(1, 6):
        diff(run_of(seed, spread=0.5), run_of(-seed - 9, spread=0.5), "--gate", gates)


def test_the_tasks_of_one_iteration_are_one_measurement(diff):
    before, after = (run_of(seed, batch_size=40, tokens=8) for seed in (1, 2))
    found = changes(diff(before, after, "--json", status=None))
    assert found["token_gap.p99"]["verdict"] == "too_few"  # 3,360 gaps, in 84 iterations
    # Taken as independent, these values would give intervals of about 0.1.
    assert all(found[metric]["high"] - found[metric]["low"] > 0.2 for metric in ("first_token.p50", "token_gap.p50"))


@pytest.mark.parametrize(
    "fields",
    [
        {"iteration_periods": None, "token_gaps": None},
        {"first_token_ns": None, "token_gap_max_ns": None, "token_gaps": None, "output_tokens": 0},
        {"iterations": None, "iteration_periods": None},
        {"first_token_ns": 10**15, "iteration_periods": "[[9,-5,true],[0,4611686018427387904,false]]", "exec_ns": None},
    ],
    ids=["no texts", "no token", "no iterations", "nonsense"],
)
@pytest.mark.parametrize("kinds", [{"task"}, {"task", "iteration"}], ids=["alone", "with iterations"])
def test_every_view_takes_a_generation_that_lacks_figures(gputrace_command, tmp_path, fields, kinds):
    records, victim, _ = stalled()
    records = [dataclasses.replace(r, **fields) if r.kind == "task" else r for r in records if r.kind in kinds]
    path = save(tmp_path / "traces", records)
    text = gputrace_command("report", path, "--slowest", "3", "--trace-id", victim.trace_id, "--html", "page.html")
    assert f"Trace {victim.trace_id}" in text
    assert not gputrace_command("diff", path, path, "--gate", "first_token,token_gap", "--json")["regression"]


def test_export_counts_no_iteration_as_a_task_and_keeps_them_all(gputrace_command, cli, tmp_path):
    path = save(tmp_path / "traces", stalled()[0])
    done = cli("export", path, "--to", "ndjson:copy")
    assert "3 tasks" in done.stdout + done.stderr
    original, copy = (gputrace_command("report", each, "--json") for each in (path, tmp_path / "copy"))
    assert (original["tasks"], original["iterations"][0]["count"]) == (3, 67) and copy == original
