"""What the slowest tasks waited behind, on schedules whose answer is plain."""

import pytest

from support.scenes import MS, batch, on_stream, process, span


def group(result, model="embed"):
    (found,) = (group for group in result["groups"] if group["model"] == model)
    return found


def blame(result):
    return {cause["model"]: cause["share"] for cause in group(result)["tail"]["blocked_by"]}


def quick(count, **fields):
    return [span((1000 + 2 * number) * MS, 0, MS, **fields) for number in range(count)]


def test_one_long_exec_of_another_model_is_named(report, says):
    records = [span(0, 0, 300 * MS, model="rerank"), span(100 * MS, 200 * MS, 50 * MS), *quick(99)]
    expected = {"phase": "queue", "share": 0.8, "blocked_by": [{"model": "rerank", "action": "infer", "share": 1}]}
    assert group(report(records, "--json"))["tail"].items() >= expected.items()
    assert (
        "The slowest 1% of embed/infer spent 80% of their time in queue, 100% of that behind rerank/infer on worker."
        in says(records)
    )


@pytest.mark.parametrize(("others", "phase"), [(98, "queue"), (99, "exec")])
def test_the_slowest_percent_rounds_up(report, others, phase):
    records = [span(0, 60 * MS, 40 * MS), span(200 * MS, 0, 90 * MS), *quick(others)]
    assert group(report(records, "--json"))["tail"]["phase"] == phase


def test_the_part_of_async_that_the_stream_covers_counts_as_the_stream(report):
    ahead = span(0, 0, MS, model="rerank", **on_stream(0, 70 * MS, MS))
    elsewhere = span(2 * MS, 0, MS, model="copy", **on_stream(0, 90 * MS, MS, stream="8"))
    result = report([ahead, elsewhere, span(10 * MS, 0, 10 * MS, **on_stream(80 * MS, 20 * MS, 10 * MS))], "--json")
    assert (group(result)["tail"]["phase"], group(result)["tail"]["share"]) == ("gpu_wait", 0.7)
    assert blame(result) == {"rerank": 0.75}


def test_a_batch_blocks_once_and_its_own_members_do_not_block_each_other(report):
    records = [*batch([0, 0, 0], 0, 50 * MS, model="rerank"), *batch([0, 10 * MS], 100 * MS, MS)]
    result = report(records, "--json")
    assert blame(result) == {"rerank": 0.5}
    assert (result["tasks"], group(result, "rerank")["batches"], result["executors"][0]["busy_ns"]) == (5, 1, 51 * MS)


@pytest.mark.parametrize("thread_id", [1, None])
def test_only_the_outermost_exec_is_blamed(report, thread_id):
    outer = span(0, run=80 * MS, model="outer", thread_id=thread_id)
    inner = span(MS, run=70 * MS, model="inner", thread_id=thread_id)
    assert blame(report([outer, inner, span(0, 100 * MS, MS)], "--json")) == {"outer": 0.8}


def test_a_task_can_wait_behind_the_task_that_enqueued_it(report):
    parent, child = span(0, run=80 * MS, model="loader"), span(0, 100 * MS, MS)
    child.trace_id, child.parent_span_id = parent.trace_id, parent.span_id
    assert blame(report([parent, child], "--json")) == {"loader": 0.8}


def test_kernels_that_overlap_do_not_make_their_stream_two_workers(report):
    def kernel(at, queue, run, **fields):
        return span(at * MS, queue * MS, run * MS, gpu_ns=run * MS, device="cuda:0", stream="7", **fields)

    inside = kernel(10, 0, 5, model="backward", thread_id=2)
    result = report([kernel(0, 0, 60, model="a"), inside, kernel(59, 0, 41, model="b"), kernel(0, 100, 1)], "--json")
    assert blame(result) == {"a": 0.6, "b": 0.4}
    assert [(each["workers"], each["busy_ns"]) for each in result["executors"]] == [(1, 101 * MS)]


def test_each_worker_of_a_pool_counts_for_its_part(report):
    records = [
        span(0, 0, 100 * MS, model="a", executor="w0", pool="p"),
        span(0, 0, 50 * MS, model="b", executor="w1", pool="p"),
        span(0, 0, 100 * MS, model="other process", executor="w1", pool="p", resource=process(7)),
        span(0, 100 * MS, MS, executor="w1", pool="p"),
    ]
    assert list(blame(report(records, "--json")).items()) == [("a", 0.5), ("b", 0.25)]


def test_a_coroutine_holds_nothing(report, says):
    records = [span(0, run=100 * MS, model="handler", holds_executor=False), span(0, 100 * MS, MS)]
    result = report(records, "--json")
    assert (blame(result), result["executors"][0]["busy_ns"]) == ({}, MS)
    assert "the executor was idle, or busy with work that is not traced" in says(records)


def test_a_task_that_never_ran_has_only_a_queue(report):
    never = span(0, 50 * MS, executor="worker", result="failed")
    result = report([span(0, run=100 * MS, model="rerank"), never], "--json")
    assert (blame(result), group(result)["exec_ns"], group(result)["batches"]) == ({"rerank": 1}, None, 0)


def test_a_filter_does_not_hide_the_blocker(report):
    records = [span(0, run=300 * MS, model="rerank"), span(100 * MS, 200 * MS, MS)]
    for flags in (("--model", "emb*"), ("--since", "50ms")):
        result = report(records, "--json", *flags)
        assert (result["tasks"], blame(result)) == (1, {"rerank": 1})


def test_a_small_group_is_not_given_a_percentile_tail(says):
    assert "embed/infer has 7 tasks, too few for a 1% tail" in says(quick(7))


def test_a_sample_is_weighted(report):
    members = batch([0, 0, 0, 0], 0, 9 * MS, weight=10.0)[1:3]
    failed = span(20 * MS, 0, 5 * MS, result="failed", kept="error")
    result = report([*members, failed, *quick(8, weight=10.0)], "--json")
    assert (result["tasks"], result["failed"], result["estimated"], group(result)["batches"]) == (101, 1, True, 86)
    assert group(result)["exec_ns"] == {"mean": 265 * MS / 101, "p50": MS, "p95": 9 * MS, "p99": 9 * MS, "max": 9 * MS}
    assert result["executors"][0]["busy_ns"] is result["executors"][0]["busy_share"] is None


def test_kept_tasks_explain_the_tail_and_count_for_nothing(report):
    records = [
        span(0, run=100 * MS, model="rerank", weight=0.0, kept="blocker"),
        span(0, 100 * MS, MS, weight=10.0),  # sampled in, but as a slow task it stands for itself alone
        span(200 * MS, run=80 * MS, model="ocr", weight=0.0, kept="blocker"),
        span(200 * MS, 80 * MS, MS, weight=0.0, kept="slow"),
        span(400 * MS, 70 * MS, MS, weight=0.0, kept="slow"),
        *quick(19, weight=10.0),
    ]
    result = report(records, "--json")
    assert [(each["model"], each["count"], each["tail_complete"]) for each in result["groups"]] == [
        ("embed", 200, True)
    ]
    assert blame(result) == pytest.approx({"rerank": 100 / 180, "ocr": 80 / 180})
    assert group(result)["queue_ns"]["mean"] == 5 * MS


def test_a_sample_without_keep_slow_says_that_it_cannot_tell(says):
    slow = span(0, 100 * MS, MS, weight=10.0, blocker_model="rerank", blocker_action="infer", blocker_ns=90 * MS)
    text = says([slow, *quick(19, weight=10.0)])
    assert "set keep_slow" in text
    assert "at least 90% of the wait behind rerank/infer" in text
    assert "idle" not in text


def test_an_import_has_as_many_workers_under_one_name_as_ran_at_once_around_the_wait(report):
    def imported(at, queue, run, **fields):
        return span(at * MS, queue * MS, run * MS, thread_id=None, result="unknown", **fields)

    later = [imported(500, 0, 10 + n, model="burst") for n in range(4)]
    result = report(
        [imported(0, 0, 100, model="a"), imported(0, 0, 200, model="b"), imported(0, 100, 1), *later], "--json"
    )
    assert (blame(result), result["executors"][0]["workers"]) == ({"a": 0.5, "b": 0.5}, 4)


def test_prepare_is_blamed_but_is_not_busy_time(report):
    result = report([span(0, 0, 20 * MS, prepare_ns=80 * MS, model="rerank"), span(0, 100 * MS, MS)], "--json")
    assert (blame(result), result["executors"][0]["busy_ns"]) == ({"rerank": 1}, 21 * MS)


def test_a_sample_without_keep_slow_counts_every_worker_so_as_not_to_overstate(report):
    sampled = {"pool": "p", "weight": 10.0}
    others = [span(500 * MS, 0, MS, model="other", executor=name, **sampled) for name in ("w2", "w3")]
    ahead = span(0, 0, 100 * MS, model="rerank", executor="w0", **sampled)
    assert blame(report([ahead, span(0, 100 * MS, MS, executor="w1", **sampled), *others], "--json")) == {
        "rerank": 0.25
    }
