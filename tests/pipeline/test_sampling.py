import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

import gputrace

from support.raw_spans import each_once, raw_spans


@pytest.fixture
def recording(tmp_path):
    """Configure with the given settings; the result gives the spans of a kind."""

    def start(**settings):
        gputrace.configure(export=f"file:{tmp_path}", **settings)

        def spans(kind="task"):
            assert gputrace.flush()
            return each_once(tmp_path) if kind == "task" else raw_spans(tmp_path, kind)

        return spans

    return start


def work(model="m", seconds=0, **labels):
    with gputrace.trace(model=model, **labels):
        if seconds:
            time.sleep(seconds)


def header(randomness, flags="01"):
    return f"00-{'a' * 18}{randomness:014x}-{'b' * 16}-{flags}"


def test_weights_estimate_true_counts_at_each_models_rate(recording):
    spans = recording(sample_rate="rare=1,*=25%")
    for _ in range(4000):
        work("common")
    work("rare")
    tasks = spans()
    assert {(t["model"], t["weight"], t["traceState"]) for t in tasks} == {
        ("common", 4, "ot=th:c"),
        ("rare", 1, "ot=th:0"),
    }
    assert sum(task["weight"] for task in tasks) == pytest.approx(4001, rel=0.17)  # six standard deviations
    assert all(int(task["traceId"][-14:], 16) >= 0xC << 52 for task in tasks if task["model"] == "common")
    stats = gputrace.stats()
    assert (stats["processed"], stats["exported"], stats["sampled_out"]) == (4001, len(tasks), 4001 - len(tasks))


def test_whole_traces_go_by_their_first_tasks_rate(recording):
    spans = recording(sample_rate="first=50%,*=1")
    with ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            with gputrace.group(model="pipeline"), gputrace.trace(model="first") as first:
                work("nested")
                pool.submit(work, "by handle", parent=first).result()
                work("by header", parent=first.traceparent)
                with first.as_current():
                    work("by context")
    sizes = Counter(task["traceId"] for task in spans())
    assert set(sizes.values()) == {5}
    assert 15 < len(sizes) == len(spans("group")) < 85
    assert {task["weight"] for task in spans()} == {2}


def test_a_foreign_trace_is_decided_by_its_id_and_its_flag(recording):
    spans = recording(sample_rate="25%")
    work("at the threshold", parent=header(0xC << 52))
    work("below it", parent=header((0xC << 52) - 1))
    work("unsampled", parent=header(2**56 - 1, "00"))
    assert [task["model"] for task in spans()] == ["at the threshold"]


def test_a_foreign_threshold_and_randomness_are_honoured_and_kept(recording):
    spans = recording(sample_rate="50%")
    state = trace.TraceState([("vendor", "x"), ("ot", "rv:ffffffffffffff;th:c")])
    span = trace.SpanContext(1, 2, is_remote=True, trace_flags=trace.TraceFlags(1), trace_state=state)
    work(parent=trace.set_span_in_context(trace.NonRecordingSpan(span)))
    (task,) = spans()
    assert (task["weight"], task["traceState"]) == (4, "ot=th:c;rv:ffffffffffffff,vendor=x")


@pytest.mark.parametrize("keep_errors", [True, False])
def test_keep_errors_exports_every_failure_with_weight_one(recording, keep_errors):
    spans = recording(sample_rate="50%", keep_errors=keep_errors)
    for randomness in (0, 2**56 - 1):
        with contextlib.suppress(ValueError), gputrace.trace(parent=header(randomness)):
            raise ValueError
    found = [(task["weight"], task.get("kept"), task.get("traceState", "")) for task in spans()]
    assert found == ([(1, "error", ""), (1, None, "")] if keep_errors else [(2, None, "")])


def test_a_batch_is_exported_exactly_when_a_member_is(recording):
    spans = recording(sample_rate="10%")
    for _ in range(300):
        with gputrace.batch([gputrace.enqueue(model="m") for _ in range(3)]):
            pass
    assert sorted(batch["spanId"] for batch in spans("batch")) == sorted({t["links"][0]["spanId"] for t in spans()})


def test_keep_slow_keeps_the_slow_task_its_batch_and_what_it_waited_behind(recording):
    spans = recording(sample_rate=0, keep_slow="500ms")
    work("earlier")
    slow = gputrace.enqueue(model="slow")
    work("plain blocker")
    with gputrace.batch([gputrace.enqueue(model="batched blocker") for _ in range(2)]):
        pass
    assert spans() == []
    time.sleep(0.5)
    with gputrace.batch([slow, gputrace.enqueue(model="companion")], model="slow"):
        pass
    work("later")
    assert sorted((task["model"], task["kept"], task["weight"]) for task in spans()) == [
        ("batched blocker", "blocker", 0),
        ("batched blocker", "blocker", 0),
        ("plain blocker", "blocker", 0),
        ("slow", "slow", 0),
    ]
    assert sorted(batch["model"] for batch in spans("batch")) == ["batched blocker", "slow"]
    assert (gputrace.stats()["exported"], gputrace.stats()["sampled_out"]) == (4, 3)


def test_a_blocker_that_ends_after_the_slow_task_is_kept_too(recording):
    spans = recording(sample_rate=0, keep_slow="300ms")
    slow = gputrace.enqueue(model="slow")
    time.sleep(0.3)
    with gputrace.trace(model="held", hold=True) as held:
        pass
    with slow.exec():
        pass
    assert [task.get("blocker_model") for task in spans()] == ["held"]
    with held.async_complete():
        pass
    assert [task["model"] for task in spans()] == ["slow", "held"]


def test_a_percentile_keeps_each_models_own_slowest(recording):
    spans = recording(sample_rate=0, keep_slow="p99")
    for _ in range(3000):
        work("quick")
    work("quick", 0.05, action_id="outlier")
    tasks = spans()
    assert len(tasks) < 1500  # about 30, but a machine that slows down beats its own percentile for a while
    assert tasks[-1]["action_id"] == "outlier"


def test_blame_names_the_longest_blocker_even_if_sampling_skipped_it(recording):
    spans = recording(sample_rate="embed=1,*=0")
    waiting = gputrace.enqueue(model="embed")
    work("brief")
    with gputrace.trace(model="rerank", action="infer"):
        work("nested", 0.1)
    with waiting.exec():
        pass
    (task,) = spans()
    assert (task["blocker_model"], task["blocker_action"]) == ("rerank", "infer")
    assert 100e6 <= task["blocker_ns"] <= task["queue_ns"]


def test_a_wait_for_an_idle_worker_blames_nobody(recording):
    spans = recording()
    waiting = gputrace.enqueue(model="embed")
    elsewhere = threading.Thread(target=work, args=("other", 0.005))
    elsewhere.start(), elsewhere.join()
    with waiting.exec():
        pass
    assert [task.get("blocker_model") for task in spans()] == [None, None]


def test_each_worker_of_a_pool_counts_for_its_share(recording):
    spans = recording()
    started, release = threading.Barrier(3), {name: threading.Event() for name in ("warm-up", "long", "short")}

    def block(model, until):
        with gputrace.trace(model=model):
            started.wait()
            release[until].wait()

    def execute(task):
        with task.exec():
            pass

    with ThreadPoolExecutor(2, "gpu") as pool:
        release["warm-up"].set()
        warm = [pool.submit(block, "warm-up", "warm-up") for _ in range(2)]
        started.wait(), [future.result() for future in warm]
        pool.submit(block, "rerank", "long"), pool.submit(block, "rerank", "short")
        started.wait()
        done = pool.submit(execute, gputrace.enqueue(model="embed"))
        time.sleep(0.2)
        release["short"].set()
        done.result()
        task = spans()[-1]
        release["long"].set()
    assert (task["pool"], task["blocker_model"]) == ("gpu", "rerank")
    assert 200e6 <= task["blocker_ns"] <= task["queue_ns"]


def test_threads_that_share_an_executors_name_are_one_worker(recording):
    spans = recording()
    waiting = gputrace.enqueue(model="embed", executor="gpu0")
    for _ in range(4):
        thread = threading.Thread(target=work, args=("rerank", 0.01), kwargs={"executor": "gpu0"})
        thread.start(), thread.join()
    with waiting.exec():
        pass
    tasks = spans()
    assert tasks[-1]["blocker_ns"] == sum(task["exec_ns"] for task in tasks[:-1])
