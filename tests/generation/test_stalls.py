"""The report gives a generation's figures, and names what stalled it."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gputrace

from support.engines import complete, decode, of_kind, request, step
from support.recorded import spans_of_kind

STALL_S = 0.4


def running(count=3):
    tasks = [request() for _ in range(count)]
    step(tasks, 0.002, sizes=[8] * count)
    decode(tasks, 20)
    return tasks


def first_cause(report):
    [group] = [group for group in report["groups"] if group["action"] == "generate"]
    assert sum(cause["share"] for cause in group["token_gap_causes"]) == pytest.approx(1)
    cause = group["token_gap_causes"][0]
    assert cause["share"] > 0.5
    return cause["kind"], cause["name"]


def test_the_figures_are_over_every_gap(recording):
    began, task, tokens = time.monotonic_ns(), request(), []
    enqueued = time.monotonic_ns()
    for at in range(300):
        step([task], 0.02 if at % 20 == 10 else 0.002, tokens=[])
        tokens.append((time.monotonic_ns(), task.token(), time.monotonic_ns())[::2])
    task.complete()
    ended = time.monotonic_ns()
    [group] = recording()["groups"]
    before, after = np.array(tokens).T
    least, most = before[1:] - after[:-1], after[1:] - before[:-1]
    assert (group["count"], group["output_tokens"], group["iterations"]) == (1, 300, 300)
    gaps = group["token_gap_ns"]
    assert np.quantile(least, 0.49) * 0.95 <= gaps["p50"] <= np.quantile(most, 0.51) * 1.05
    assert least.mean() <= gaps["mean"] <= most.mean() and least.max() <= gaps["max"] <= most.max()
    assert np.quantile(least, 0.98) * 0.95 <= gaps["p99"] <= gaps["max"]
    assert before[-1] - enqueued <= 300e9 / group["tokens_per_second"] <= ended - began


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_long_prefill_is_named(recording, is_shared):
    tasks, long = running(), request(prompt=6000)
    step([*tasks, long], STALL_S, [1, 1, 1, 6000]) if is_shared else step([long], STALL_S, [6000])
    decode([*tasks, long], 20)
    complete(*tasks, long)
    report = recording()
    assert first_cause(report) == ("prefill", "llm, 6,000 tokens")
    assert "another request's prefill, of 6,000 tokens." in report["text"] and "Try: process long" in report["text"]


def test_the_chunks_of_a_prompt_are_its_prefill_and_its_own_work(recording, tmp_path):
    tasks, long = running(), request(prompt=6000, action_id="long")
    for is_last in (False, False, True):
        step([*tasks, long], STALL_S / 2, [1, 1, 1, 2000], [*tasks, long] if is_last else tasks)
    complete(*tasks, long)
    assert first_cause(recording()) == ("prefill", "llm, 6,000 tokens")
    kinds = {each.action_id: each.cause_kind for each in of_kind(gputrace.load(tmp_path / "out"), "task")}
    assert kinds == {None: "prefill", "long": "work"}


def test_a_task_that_sat_out_was_queued(recording):
    *tasks, preempted = running()
    decode(tasks, 12, STALL_S / 12)
    complete(*tasks)
    decode([preempted], 1)
    preempted.complete()
    assert first_cause(recording()) == ("queue", "llm/step")


@pytest.mark.parametrize("gives_token", [False, True])
def test_recomputing_after_a_preemption_is_prefill(records, gives_token):
    *tasks, preempted = running()
    decode(tasks, 1)
    step([*tasks, preempted], STALL_S, [1, 1, 500], [*tasks, preempted] if gives_token else tasks)
    decode(tasks, 2)
    complete(*tasks, preempted)
    assert [each.cause_name for each in of_kind(records, "task")] == ["llm, 500 tokens"] * 2 + ["llm/generate"]


def test_speculative_decoding_is_no_prefill(recording):
    tasks = running()
    for at in range(10):
        step(tasks, STALL_S if at == 5 else 0.002, [5, 3, 1])
    complete(*tasks)
    report = recording()
    assert first_cause(report) == ("work", "llm/generate") and "Try:" not in report["text"]


def test_a_short_prompt_is_not_blamed_for_a_slow_iteration(recording):
    tasks, short = running(), request(prompt=4)
    step([*tasks, short], STALL_S, [1, 1, 1, 4])
    complete(*tasks, short)
    assert first_cause(recording()) == ("work", "llm/generate")


def detokenise():
    time.sleep(STALL_S)


def test_the_engines_own_code_between_iterations_is_named(recording):
    tasks = running()
    detokenise()
    decode(tasks, 5)
    complete(*tasks)
    report = recording()
    assert first_cause(report) in (("code", "detokenise"), ("unknown", None))
    assert "in detokenise" in report["text"] or "no watchdog" in report["text"]


def test_a_collection_comes_before_the_iteration_that_it_stopped(recording):
    class Slow:
        def __del__(self):
            time.sleep(STALL_S)

    gputrace.configure(instrument="gc")
    tasks = running()
    with gputrace.iteration(tasks, model="llm", action="step"):
        cycle = Slow()
        cycle.itself = cycle
        del cycle
        gc.collect()
    decode(tasks, 5)
    complete(*tasks)
    assert first_cause(recording())[0] == "gc"


def test_an_engine_may_run_each_iteration_on_another_thread_of_a_pool(recording):
    async def serve():
        loop.set_default_executor(ThreadPoolExecutor(4))
        await asyncio.gather(*[asyncio.to_thread(time.sleep, 0.01) for _ in range(4)])
        tasks, long = await asyncio.to_thread(running), request(prompt=6000)
        for members, seconds in [(tasks, 0.002)] * 5 + [([long], STALL_S)] + [(tasks, 0.002)] * 5:
            await asyncio.to_thread(step, members, seconds)
        complete(*tasks, long)

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        runner.run(serve())
    assert first_cause(recording()) == ("prefill", "llm, 6,000 tokens")


def test_a_stall_is_named_though_the_writer_is_far_behind(recording):
    tasks, long = running(1), request(prompt=6000)
    step([long], STALL_S)
    decode(tasks, 2000, 0)
    complete(*tasks, long)
    assert recording()["groups"][0]["token_gap_causes"][0]["name"] == "llm, 6,000 tokens"


def test_a_request_takes_the_causes_of_its_generation(recording):
    with gputrace.group(action="chat"):
        [task] = running(1)
    long = request(prompt=6000)
    step([long], STALL_S)
    decode([task], 2)
    complete(task, long)
    assert recording()["units"][0]["causes"][0]["kind"] == "prefill"


def test_a_kept_slow_generation_keeps_what_stalled_it(recording, tmp_path):
    gputrace.configure(sample_rate=0, keep_slow=STALL_S + 0.3)
    decode(tasks := running(1), 100, 0.003)
    step([long := request(prompt=6000, action_id="long")], STALL_S, [6000])
    long.complete()
    decode(tasks, 100)
    complete(*tasks)
    assert first_cause(recording()) == ("prefill", "llm, 6,000 tokens")
    kept = spans_of_kind(tmp_path / "out", "task", "iteration")
    assert {each.kept for each in kept if each.action_id == "long"} <= {"blocker", "slow"}
    assert sorted(each.kind for each in kept if each.size == 6000) == ["iteration", "task"] and len(kept) < 30


def test_a_sampled_generation_has_all_its_iterations_and_the_counts_are_estimated(recording, tmp_path):
    gputrace.configure(sample_rate=0.25)
    for _ in range(1000):
        decode(tasks := [request(), request()], 2, 0)
        complete(*tasks)
    report = recording()
    assert report["groups"][0]["output_tokens"] == pytest.approx(4000, rel=0.25)
    assert report["iterations"][0]["count"] == pytest.approx(2000, rel=0.25)
    spans = spans_of_kind(tmp_path / "out", "task", "iteration")
    linked = {link.span_id for each in spans for link in each.links}
    assert {each.span_id for each in of_kind(spans, "task")} <= linked and len(of_kind(spans, "iteration")) < 1200


def test_a_full_engine_is_told_so(recording):
    for task in [request() for _ in range(12)]:
        decode([task], 10)
        task.complete()
    report = recording()
    assert "on average to begin" in report["text"] and "Add workers" not in report["text"]


def test_tokens_that_are_noted_late_do_not_make_decoding_a_prefill(recording, tmp_path):
    tasks = running(2)
    step(tasks, 0.002, [5, 5], tokens=tasks[:1])
    tasks[0].complete()
    time.sleep(0.005)
    tasks[1].token(3)
    tasks[1].complete()
    late = request(prompt=100)
    for size in (60, 40, 1, 1, 1):
        step([late], 0.002, [size], tokens=[])
    late.token(4)
    late.complete()
    recording()
    assert [each.size for each in spans_of_kind(tmp_path / "out", "iteration") if each.prefill_tasks] == [16, 60, 40]


def test_a_task_that_is_handed_to_another_engine_waits_for_that_one(records):
    others, handed, long = [request()], request(action_id="handed"), request(prompt=6000)
    step(others, 0.002, [8], executor="decoder")
    step([handed], 0.002, [8], executor="prefiller")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step, [long], STALL_S, [6000], executor="prefiller")
        step(others, STALL_S, executor="decoder")
    step([handed], executor="decoder")
    complete(*others, handed, long)
    assert [each.cause_kind for each in of_kind(records, "task") if each.action_id] == ["queue"]


def test_long_prompts_of_several_sizes_and_models_are_one_cause(recording):
    tasks, longs = running(), [request(3000), request(3500), request(4000, "other"), request(4500, "other")]
    for long in longs:
        step([long], STALL_S / 4)
    decode(tasks, 2)
    complete(*tasks, *longs)
    assert "% other requests' prefill, of up to 4,500 tokens. Try: process long" in recording()["text"]


def test_a_short_prompt_is_not_to_be_chunked(recording):
    tasks, short = running(), request(prompt=30)
    step([short], 0.07, [30])
    decode(tasks, 2)
    complete(*tasks, short)
    report = recording()
    assert "process long prompts" not in report["text"] or report["groups"][0]["token_gap_ns"]["max"] >= 250e6


async def awaited_step(tasks, seconds, **labels):
    with gputrace.iteration(tasks, **{"action": "step"} | labels):
        await asyncio.sleep(seconds)
    for task in tasks:
        task.token()


@pytest.mark.parametrize("other", ["a plain function", "another model"])
def test_an_event_loop_that_iterates_in_turn_is_one_engine(recording, other):
    async def serve():
        tasks, long = [request()], request(prompt=6000)
        for at in range(25):
            await awaited_step(tasks, 0.002)
            if at == 20:
                step([long], STALL_S) if other == "a plain function" else await awaited_step([long], STALL_S, model="b")
        complete(*tasks, long)

    asyncio.run(serve())
    assert first_cause(recording()) == ("prefill", "llm, 6,000 tokens")


def test_coroutines_that_iterate_side_by_side_do_not_wait_for_each_other(recording):
    async def generate(slow_at):
        task = request()
        for at in range(80):
            await awaited_step([task], STALL_S if at == slow_at else 0.005)
        task.complete()

    async def serve():
        await asyncio.gather(generate(5), generate(None))

    asyncio.run(serve())
    assert first_cause(recording()) == ("work", "llm/generate")


@pytest.mark.parametrize("is_own", [False, True])
def test_a_coroutine_that_blocks_an_awaiting_iteration_is_named(recording, is_own):
    async def tokenise():
        time.sleep(2 * STALL_S)

    async def serve():
        tasks = [request()]
        for _ in range(25):
            await awaited_step(tasks, 0.002)
        with gputrace.iteration(tasks, action="step"):
            await (tokenise() if is_own else asyncio.create_task(tokenise()))
        await awaited_step(tasks, 0.002)
        complete(*tasks)

    asyncio.run(serve())
    report = recording()
    kind, name = first_cause(report)
    if is_own or "no watchdog" in report["text"]:
        assert kind == "work"
    else:
        assert kind == "event_loop" and name.endswith("tokenise")


def test_many_prompts_are_one_cause_in_plain_words(recording):
    with gputrace.group(action="chat"):
        [task] = running(1)
    others = [request(prompt=200 + at) for at in range(20)]
    for other in others:
        step([other], STALL_S / 20)
    decode([task], 2)
    complete(task, *others)
    report = recording()
    assert [each["name"] for each in report["groups"][0]["token_gap_causes"] if each["kind"] == "prefill"] == ["llm"]
    assert "prefill, of prompts for llm" in report["text"] and "prefill, of llm" not in report["text"]


def test_an_executor_that_only_decodes_is_listed(recording):
    task = request()
    step([task], 0.002, executor="prefiller")
    step([task], 0.002, executor="decoder")
    task.complete()
    executors = recording()["text"].partition("Executors")[2]
    assert "decoder" in executors and "prefiller" in executors
