"""vLLM's requests are generations, whose figures are the engine's own."""

import itertools
import statistics

import pytest

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("vllm"), pytest.mark.timeout(900)]

CACHED, FINISH = "gen_ai.usage.cache_read.input_tokens", "gen_ai.response.finish_reasons"
HEADER = "ab" * 16, "cd" * 8
CLOCKS_S = 0.01  # vLLM gives an arrival in wall time, which is converted with two readings
OUTPUT = [[100, 101, 102, 103, 104, 105]]
STALLS = ["stall", "stall-overlap", "stall-blocking", "chunks", "chunks-overlap"]
in_both_modes = pytest.mark.parametrize("mode", ["", "-overlap"])


def token_times(truth, name):
    """When the worker gave the engine each of a request's tokens. Inside vLLM, its id has a random ending."""
    return [step["read_at"] for step in truth["steps"] if name in [each[:-9] for each in step["tokens"]]]


def gap_bounds(truth):
    """The least and the most that each gap can be, in ns: a token is noted between the worker and the caller."""
    least, most = [], []
    for name, seen in truth["requests"].items():
        for earlier, later in itertools.pairwise(zip(token_times(truth, name), seen["seen_at"], strict=True)):
            least.append((later[0] - earlier[1]) * 1e9), most.append((later[1] - earlier[0]) * 1e9)
    return least, most


def parent_of(task):
    return task.trace_id, task.parent_span_id


@pytest.mark.parametrize("name", [*STALLS, "preempted", "preempted-overlap", "healthy"])
def test_requests_tokens_and_steps_are_exact(scene, name):
    played = scene(name)
    found = [(task.action_id, task.size, task.output_tokens) for task in played.tasks]
    assert sorted(found) == sorted((n, seen["prompt"], seen["tokens"]) for n, seen in played.truth["requests"].items())
    assert {(task.model, task.action, task.result) for task in played.tasks} == {("tiny", "generate", "ok")}
    steps = [(len(step["sizes"]), sum(step["sizes"].values()), "ok", None) for step in played.truth["steps"]]
    assert [(step.batch_size, step.size, step.result, step.gpu_ns) for step in played.steps] == steps
    overlaps = sum(later.start_ns < earlier.end_ns for earlier, later in itertools.pairwise(played.steps))
    assert overlaps > len(steps) / 2 if "-" in name or name == "healthy" else overlaps == 0


@pytest.mark.parametrize("name", STALLS)
def test_a_long_prefill_is_named(scene, name):
    played = scene(name)
    assert "another request's prefill, of 2,000 tokens." in played.text()
    cause = played.report()["groups"][0]["token_gap_causes"][0]
    assert (cause["kind"], cause["name"]) == ("prefill", "tiny, 2,000 tokens") and cause["share"] > 0.5
    assert sum(step.size > 300 for step in played.steps) == (3 if "chunks" in name else 1)


@in_both_modes
def test_the_wait_counts_from_arrival_and_the_gaps_are_the_engines(scene, mode):
    played = scene(f"stall{mode}")
    requests, steps = played.truth["requests"], played.truth["steps"]
    for name in ("long", "late"):
        seen, first_token_s = requests[name], played.named[name].first_token_ns / 1e9
        least_s, most_s = token_times(played.truth, name)[0] - seen["arrived_at"], seen["seen_at"][0] - seen["sent_at"]
        assert least_s - CLOCKS_S < first_token_s < most_s + CLOCKS_S
    first = next(step for step in steps if any(name.startswith("late") for name in step["sizes"]))
    freed_at = max(step["read_at"] for step in steps if step["read_at"] < first["launched_at"])
    assert played.named["late"].queue_ns / 1e9 > freed_at - requests["late"]["arrived_at"] - CLOCKS_S
    (least, most), figures = gap_bounds(played.truth), played.report()["groups"][0]["token_gap_ns"]
    assert statistics.median_low(least) * 0.95 <= figures["p50"] <= statistics.median_high(most) * 1.05
    assert max(least) <= figures["max"] <= max(most)


@in_both_modes
def test_a_preempted_request_sits_out_and_recomputes(scene, mode):
    played = scene(f"preempted{mode}")
    [name] = [name for name, seen in played.truth["requests"].items() if seen["preemptions"]]
    assert played.named[name].token_gap_max_ns > 0.4e9 and played.named[name].attributes[CACHED] == 0
    both_begun_ns = max(task.exec_start_ns for task in played.tasks)
    assert [step.prefill_tasks for step in played.steps if step.start_ns > both_begun_ns and step.size > 40] == [1]
    assert played.report()["groups"][0]["token_gap_causes"][0]["kind"] == "queue"


def test_a_busy_and_healthy_engine_gets_no_advice(scene):
    played = scene("healthy")
    text, (least, most) = played.text(), gap_bounds(played.truth)
    was_held_up = max(most) > statistics.median(least) + 45e6  # by a busy machine, which may rightly get a sentence
    assert was_held_up or ("Nothing stands out" in text and "Try:" not in text)


@in_both_modes
def test_each_way_to_end_has_its_result(scene, mode):
    played = scene(f"endings{mode}")
    assert sorted((task.action_id, task.result, *task.attributes[FINISH]) for task in played.tasks) == [
        ("aborted", "cancelled", "abort"),
        ("cached", "ok", "length"),
        ("cached again", "ok", "length"),
        ("chatcmpl-1", "ok", "length"),
        ("stop string", "ok", "stop"),
        ("stop token", "ok", "stop"),
        ("twins", "ok", "length"),
        ("twins", "ok", "length"),
        ("unfinished", "cancelled", "abort"),
    ]
    assert {step.result for step in played.steps} == {"ok"} and played.named["stop token"].output_tokens == 4
    assert played.named["cached again"].attributes == {
        "gen_ai.provider.name": "vllm",
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "tiny",
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.output_tokens": 4,
        CACHED: 32,
        FINISH: played.named["cached"].attributes[FINISH],
    }
    assert played.named["chatcmpl-1"].attributes["gen_ai.operation.name"] == "chat"


def test_an_engine_that_dies_fails_its_requests(scene):
    assert [(task.result, task.error_type) for task in scene("crash").tasks] == [("failed", "MemoryError")] * 2


def check_parents(played):
    tasks = played.named
    assert sorted(task.action for task in played.tasks) == ["answer"] + ["generate"] * 6
    assert parent_of(tasks["header"]) == parent_of(tasks["header in task"]) == HEADER
    assert "a=b" in tasks["header"].trace_state
    assert tasks["bad header"].parent_span_id is tasks["text"].parent_span_id is None
    for kind in ("task", "span"):
        assert parent_of(tasks[f"in {kind}"]) == tuple(played.truth[kind].split("-")[1:3])


def test_a_generation_joins_its_callers_trace(scene):
    check_parents(scene("parents"))


def test_run_traces_processes_that_lack_gputrace_and_leaves_out_their_internals(lent):
    check_parents(lent)
    assert "Failed to load plugin" not in lent.output
    assert [(step.size, step.gpu_ns) for step in lent.steps] == [
        (sum(step["sizes"].values()), None) for step in lent.truth["steps"]
    ]


def test_a_variable_and_the_plug_in_are_enough(scene):
    [task] = scene("by_variable").tasks
    assert (parent_of(task), task.output_tokens) == (HEADER, 4)


def test_the_plug_in_is_inert_while_tracing_is_off(scene):
    truth = scene("untraced").truth
    assert not any(truth["hooked"]) and truth["new threads"] == 0
    assert truth["loaded"] == ["_gputrace_vllm"]


@in_both_modes
def test_each_step_has_its_own_device_time_and_the_programs_calls_are_still_traced(scene, mode):
    played = scene(f"device{mode}")
    assert (played.truth["syncs"], played.truth["pending"]) == (0, 0)
    truths = played.truth["steps"]
    for step, truth in zip(played.steps, truths, strict=True):
        assert step.gpu_ns > truth["seconds"] * 1e9 - 1e4
    # A step also has the time in which the stream idles while the host launches it, but none of another's.
    assert sum(step.gpu_ns for step in played.steps) < played.steps[-1].end_ns - played.steps[0].start_ns + 1e7
    if mode and (ahead_s := truths[0]["done_at"] - truths[1]["launched_at"]) > 0.1:
        assert played.steps[1].gpu_wait_ns / 1e9 > ahead_s - 0.01
        assert played.steps[1].gpu_ns == pytest.approx(truths[1]["seconds"] * 1e9, rel=0.01)
    long, short = played.named["0"], played.named["1"]
    assert long.gpu_share_ns + short.gpu_share_ns == pytest.approx(sum(step.gpu_ns for step in played.steps), rel=1e-3)
    assert long.gpu_share_ns - short.gpu_share_ns == pytest.approx(played.steps[0].gpu_ns / 2, rel=1e-3)
    assert [(task.model, task.parent_span_id) for task in played.tasks if task.action != "generate"] == [("Tanh", None)]


def test_the_hooks_come_off_and_go_back_on(scene):
    played = scene("undone")
    assert played.truth == [OUTPUT, [True] * 5, OUTPUT, [False] * 5] * 2
    assert sorted((task.size, task.result) for task in played.tasks) == [(10, "ok"), (12, "ok")]


def test_it_stands_down_on_an_unknown_shape_and_logs_nothing_else(scene):
    played = scene("unknown_shape")
    assert played.truth == [OUTPUT, OUTPUT, [False] * 5]
    assert [(task.size, task.result) for task in played.tasks] == [(10, "ok"), (11, "abandoned")]
    [line] = played.said
    assert line.startswith("gputrace: vllm 0.33.0 is not traced: gputrace does not know this version")
