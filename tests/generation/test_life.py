"""A generation keeps every rule of a task's life."""

import gc
import pickle
import queue
import threading
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gputrace
from gputrace.core.buffer import buffer

from support.engines import complete, decode, of_kind, request, step
from support.recorded import spans_of_kind
from support.waiting import wait_until


def phases_add_up(record):
    return sum(filter(None, (record.queue_ns, record.prepare_ns, record.exec_ns, record.async_ns))) == record.total_ns


def test_a_generation_is_one_span_and_an_iteration_is_one_span(records):
    first, second = request(prompt=30, action_id="a"), request(action_id="b")
    step([first], sizes=[30])
    step([first, second], sizes=[1, 8])
    step([first, second])
    first.token(3)
    first.complete()
    step([second])
    assert gputrace.stats()["pending"] == 1
    second.complete()
    (a, b), steps = of_kind(records, "task"), of_kind(records, "iteration")
    assert [(each.batch_size, each.size, each.prefill_tasks) for each in steps] == [
        *((1, 30, 1), (2, 9, 1), (2, None, 0), (1, None, 0))
    ]
    assert [(each.iterations, each.output_tokens, each.result) for each in (a, b)] == [(3, 6, "ok"), (3, 3, "ok")]
    assert (a.exec_start_ns, a.exec_start_ns + a.exec_ns) == (steps[0].start_ns, steps[2].end_ns)
    assert (b.exec_start_ns, b.exec_start_ns + b.exec_ns) == (steps[1].start_ns, steps[3].end_ns)
    assert steps[0].end_ns <= a.start_ns + a.first_token_ns <= steps[1].start_ns
    assert phases_add_up(a) and phases_add_up(b) and a.holds_executor is False
    assert a.attributes == {
        "gen_ai.request.model": "llm",
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.output_tokens": 6,
    }
    assert [link.span_id for each in steps for link in each.links] == [a.span_id, b.span_id]
    assert len({each.trace_id for each in (a, b, *steps)}) == 6
    stats = gputrace.stats()
    assert stats["processed"] == 2
    assert stats["models"]["llm"]["busy_ns"] == pytest.approx(sum(each.exec_ns for each in steps), abs=2)


@pytest.mark.parametrize(
    ("end", "result"),
    [("complete()", "ok"), ("cancel()", "cancelled"), ("fail('no memory')", "failed"), ("__del__()", "abandoned")],
)
def test_one_that_ends_inside_an_iteration_waits_for_that(records, warnings_logged, end, result):
    task = request()
    decode([task], 2, 0)
    with gputrace.iteration([task]):
        eval(f"task.{end}")
        assert not of_kind(records, "task")
    [generation] = of_kind(records, "task")
    assert (generation.result, generation.iterations) == (result, 3) and phases_add_up(generation)
    assert generation.end_ns == of_kind(records, "iteration")[-1].end_ns and not warnings_logged()


def test_one_that_the_engine_drops_is_abandoned_with_its_tokens(records):
    decode([request()], 3, 0)
    gc.collect()
    assert [(each.result, each.output_tokens) for each in of_kind(records, "task")] == [("abandoned", 3)]


def test_one_that_is_open_at_exit_is_written(python, tmp_path):
    python("""
        import gputrace
        from support.engines import decode, request
        gputrace.configure(export="file:out")
        task = request()
        decode([task], 100, 0)
        gputrace.iteration([task]).__enter__()
    """)
    [task] = of_kind(gputrace.load(tmp_path / "out"), "task")
    assert (task.result, task.iterations, task.output_tokens) == ("abandoned", 101, 100)


def test_an_exception_fails_the_tasks_that_the_engine_does_not_try_again(records):
    retried, dropped, cancelled = (request(action_id=name) for name in ("retried", "dropped", "cancelled"))
    with pytest.raises(MemoryError), gputrace.iteration([retried, dropped, cancelled]):
        raise MemoryError
    step([retried])
    retried.complete()
    cancelled.cancel()
    del dropped
    gc.collect()
    assert [each.result for each in of_kind(records, "iteration")] == ["failed", "ok"]
    assert {each.action_id: (each.result, each.error_type) for each in of_kind(records, "task")} == {
        "retried": ("ok", None),
        "cancelled": ("cancelled", None),
        "dropped": ("failed", "MemoryError"),
    }


def test_a_cancelled_task_in_a_scheduled_step_is_no_misuse_and_a_completed_one_is(records, warnings_logged):
    cancelled, completed, other = request(), request(), request()
    step([cancelled, completed, other])
    cancelled.cancel()
    step([cancelled, other], sizes=[1, 1])
    cancelled.complete()
    assert not warnings_logged()
    completed.complete()
    step([completed, other], sizes=[5, 1], tokens=[other])
    other.complete()
    assert ["iteration is ignored" in line for line in warnings_logged()] == [True]
    assert [(each.batch_size, each.size) for each in of_kind(records, "iteration")] == [(3, None), (1, 1), (1, 1)]
    assert [each.iterations for each in of_kind(records, "task")] == [1, 1, 3]


def test_iterations_that_overlap_on_the_host_are_not_summed(records):
    task, blocks = request(), []
    for _ in range(5):
        blocks.append(gputrace.iteration([task], model="llm"))
        blocks[-1].__enter__()
        time.sleep(0.005)
        if len(blocks) == 2:
            blocks.pop(0).__exit__(None, None, None)
            task.token()
    blocks.pop().__exit__(None, None, None)
    task.complete()
    with gputrace.trace(model="after"):
        pass
    generation, after = of_kind(records, "task")
    assert generation.iterations == 5 and gputrace.stats()["models"]["llm"]["busy_ns"] == pytest.approx(
        generation.exec_ns, abs=1
    )
    assert [each.prefill_tasks for each in of_kind(records, "iteration")] == [1, 0, 0, 0, 0]
    assert after.parent_span_id is None and not any(each.parent_span_id for each in records)


def test_a_task_may_iterate_inside_its_own_exec(records):
    with gputrace.trace(model="llm", action="generate") as task:
        decode([task], 3, 0)
    [generation], steps = of_kind(records, "task"), of_kind(records, "iteration")
    assert (generation.iterations, generation.output_tokens, generation.holds_executor) == (3, 3, True)
    assert {each.parent_span_id for each in steps} == {generation.span_id}
    assert gputrace.stats()["models"]["llm"]["busy_ns"] == generation.exec_ns


def test_tokens_need_no_iteration_and_a_batch_gives_them_to_its_members(records):
    with gputrace.batch([request(), request()]) as batch:
        batch.token()
        batch.token(2)
    assert [(each.iterations, each.output_tokens) for each in of_kind(records, "task")] == [(None, 3)] * 2


def test_the_steps_of_a_task_with_no_tokens_are_no_prefill(records):
    tasks = [request(), request()]
    for _ in range(3):
        step(tasks, 0.01, tokens=[])
    complete(*tasks)
    for task in of_kind(records, "task"):
        assert (task.iterations, task.output_tokens, task.attributes) == (3, None, {}) and "prefill" not in task.causes


def test_a_group_waits_for_its_generation(records):
    with gputrace.group(action="chat"):
        task = request()
    decode([task], 2, 0)
    assert not of_kind(records, "group")
    task.complete()
    [group], [generation] = of_kind(records, "group"), of_kind(records, "task")
    assert generation.parent_span_id == group.span_id and group.end_ns == generation.end_ns


def test_a_task_that_was_pickled_iterates(records):
    task = pickle.loads(pickle.dumps(request()))
    decode([task], 2, 0)
    task.complete()
    assert [each.iterations for each in of_kind(records, "task")] == [2]


@pytest.mark.parametrize("sizes", [[1], [1, -1], "ab", 3, [1, None], [1, 2**64]], ids=repr)
def test_bad_sizes_are_left_out_with_a_warning(python, sizes):
    done = python(f"""
        import gputrace
        from support.engines import of_kind, request, step
        with gputrace.testing.capture() as records:
            step([request(), request()], sizes={sizes!r})
        assert [(each.size, each.batch_size) for each in of_kind(records, "iteration")] == [(None, 2)]
    """)
    assert "sizes must have a number" in done.stderr


def test_sizes_may_be_an_array_or_a_generator_and_follow_their_tasks(records):
    untraced, task = gputrace.Task(), request()
    step([untraced, None, task], sizes=np.array([100, 10, 1]), tokens=[task])
    step([task], sizes=(np.int32(n) for n in [4]))
    step([], sizes=[])
    assert [each.size for each in of_kind(records, "iteration")] == [1, 4]


def test_with_tracing_off_nothing_happens(warnings_logged):
    task = request()
    with gputrace.iteration([task], sizes=[1]) as iteration:
        iteration.set(anything=1)
    task.token()
    task.complete()
    assert not warnings_logged()


def test_other_threads_may_note_tokens_and_end_tasks(records):
    tasks, outbox = [request() for _ in range(20)], queue.SimpleQueue()

    def detokenise():
        while (item := outbox.get()) is not None:
            item()

    (thread := threading.Thread(target=detokenise)).start()
    for at in range(200):
        running = tasks[at // 10 :]
        step(running, tokens=[])
        for task in running:
            outbox.put(task.token)
        if at % 10 == 9:
            outbox.put(running[0].complete)
    outbox.put(None)
    thread.join()
    found = of_kind(records, "task")
    assert [(each.iterations, each.output_tokens) for each in found] == [(n, n) for n in range(10, 201, 10)]


def test_a_long_generation_takes_no_more_memory_than_a_short_one(records):
    def held_by(tokens):
        task = request()
        step([task])
        len(records)
        tracemalloc.start()
        for _ in range(tokens):
            task.token()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        task.complete()
        return peak

    assert held_by(100_000) < held_by(100) + 600_000  # its times alone would take 4 MB
    assert of_kind(records, "task")[0].output_tokens == 100_001


@given(st.lists(st.dictionaries(st.integers(0, 4), st.tuples(st.integers(1, 40), st.booleans())), max_size=25))
def test_any_schedule_is_counted_exactly(schedule):
    with gputrace.testing.capture() as records:
        tasks = [request(action_id=number) for number in range(5)]
        for at, chosen in enumerate(schedule):
            members, sizes = [tasks[n] for n in chosen], [size for size, _ in chosen.values()]
            step(members, 0, sizes, [tasks[n] for n in chosen if chosen[n][1]], action=f"step {at % 3 // 2}")
            if at % 7 == 6:
                len(records)
        complete(*tasks)
        found = {int(each.action_id): each for each in of_kind(records, "task")}
    for number in range(5):
        own = [chosen[number] for chosen in schedule if number in chosen]
        assert (found[number].iterations or 0, found[number].output_tokens or 0) == (len(own), sum(t for _, t in own))
        assert phases_add_up(found[number])


def test_a_recomputation_on_another_engine_is_counted(records):
    task = request()
    for executor, size in (("prefiller", 8), ("decoder", 1), ("prefiller", 40), ("decoder", 1)):
        step([task], sizes=[size], executor=executor)
    task.complete()
    assert [each.iterations for each in of_kind(records, "task")] == [4]


def test_a_task_that_goes_from_engine_to_engine_keeps_few_of_them(records):
    def engines():
        gputrace.flush()
        gc.collect()
        return sum(type(each).__name__ == "Series" for each in gc.get_objects())

    task, before = request(), engines()
    for at in range(1000):
        step([task], executor=f"worker {at}")
    assert engines() - before < 600
    task.complete()
    assert [each.iterations for each in of_kind(records, "task")] == [1000]


def test_a_recomputation_is_a_prefill_though_the_writer_takes_it_before_the_next_iteration(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", flush_interval="20ms")
    other, preempted = request(), request()
    for members in ([other, preempted], [other, preempted], [other]):
        step(members)
    began = time.monotonic()
    step([preempted], sizes=[40])
    wait_until(lambda: not buffer.entries)
    step([preempted])
    was_held_up = time.monotonic() - began > 0.3  # so long that the figure may rightly be absent
    complete(other, preempted)
    gputrace.shutdown()
    [recomputation] = [each for each in spans_of_kind(tmp_path, "iteration") if each.size == 40]
    assert recomputation.prefill_tasks == 1 or was_held_up


def test_an_iteration_that_no_other_follows_is_written_without_a_flush(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", flush_interval="20ms")
    task = request()
    step([task])
    step([task], sizes=[40])
    wait_until(lambda: any(b"prefill" in file.read_bytes() for file in tmp_path.iterdir()))
    wait_until(lambda: len(spans_of_kind(tmp_path, "iteration")) == 2)
    task.complete()
