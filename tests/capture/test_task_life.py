import asyncio
import copy
import pickle
import queue
import socket
import threading
import time
from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gputrace

MS = 1_000_000


def phase_sum(task):
    return sum(getattr(task, f"{phase}_ns") or 0 for phase in ("queue", "prepare", "exec", "async"))


def test_the_four_host_phases_add_up_exactly(records):
    task = gputrace.enqueue(model="embed", action="infer")
    time.sleep(0.001)
    task.dequeue()
    time.sleep(0.002)
    with task.exec(hold=True):
        time.sleep(0.003)
        task.mark("first token")
    assert records == []
    assert gputrace.stats()["pending"] == 1
    with task.async_complete():
        time.sleep(0.004)
    (done,) = records
    assert (done.queue_ns >= MS, done.prepare_ns >= 2 * MS, done.exec_ns >= 3 * MS, done.async_ns >= 4 * MS) == (1,) * 4
    assert done.total_ns == phase_sum(done)
    ((name, at_ns),) = done.marks
    assert name == "first token"
    assert done.exec_start_ns + 3 * MS <= at_ns <= done.exec_start_ns + done.exec_ns


def test_entering_the_exec_implies_the_dequeue(records):
    with gputrace.enqueue().exec():
        pass
    assert records[0].queue_ns > 0
    assert (records[0].prepare_ns, records[0].async_ns) == (None, None)


def test_a_refused_put_fails_the_task_unless_it_was_dequeued(records):
    with pytest.raises(queue.Full), gputrace.enqueue(action="refused"):
        raise queue.Full
    with pytest.raises(TimeoutError), gputrace.enqueue(action="taken") as task:
        task.dequeue()
        raise TimeoutError
    with task.exec():
        pass
    refused, taken = records
    assert (refused.result, refused.error_type, refused.exec_ns) == ("failed", "queue.Full", None)
    assert refused.total_ns == refused.queue_ns
    assert taken.result == "ok"


def test_a_task_does_not_end_while_its_exec_is_open_and_the_first_failure_wins(records):
    task = gputrace.enqueue()
    with pytest.raises(KeyError), task.exec(hold=True):
        other = threading.Thread(target=task.fail, args=(ValueError("first"),))
        other.start(), other.join()
        task.cancel()
        assert records == []
        raise KeyError
    assert [(done.result, done.error_message) for done in records] == [("failed", "first")]


def test_fail_describes_the_saved_error_alone(records):
    def origin():
        raise ValueError("saved")

    try:
        origin()
    except ValueError as error:
        saved = error
    gputrace.enqueue().fail(saved)
    try:
        raise KeyError("other")
    except KeyError:
        gputrace.enqueue().fail(saved)
    assert len(records) == 2
    for done in records:
        assert (done.error_type, done.error_message) == ("ValueError", "saved")
        assert "in origin" in done.error_stack
        assert "KeyError" not in done.error_stack


def test_misuse_logs_once_and_changes_nothing(records, warnings_logged):
    task = gputrace.enqueue(model="m", action="a")
    with task.exec():
        pass
    before = copy.deepcopy(records[0])
    for _ in range(3):
        with task.exec():
            ran = True
    assert len(warnings_logged()) == 1
    task.set(late=1), task.mark("late"), task.fail(ValueError()), task.dequeue()
    assert ran
    assert records == [before]


def test_a_second_exec_inside_the_first_does_not_end_it(records):
    task = gputrace.enqueue()
    block = task.exec()
    with block:
        with block, task.exec():
            pass
        assert records == []
    assert len(records) == 1


def test_a_reply_before_the_exec_ends_is_not_lost(records):
    task = gputrace.enqueue()
    with task.exec(hold=True), task.async_complete():
        pass
    assert (records[0].result, records[0].async_ns) == ("ok", 0)


def test_a_task_that_nobody_can_end_is_abandoned(records):
    gputrace.enqueue(action="dropped")
    with gputrace.trace(action="held", hold=True):
        pass
    assert [(done.action, done.result) for done in records] == [("dropped", "abandoned"), ("held", "abandoned")]


def test_beyond_buffer_size_the_oldest_open_task_is_abandoned(records):
    gputrace.configure(buffer_size=10)
    tasks = [gputrace.enqueue(action_id=n) for n in range(12)]
    assert [(done.action_id, done.result) for done in records] == [("0", "abandoned"), ("1", "abandoned")]
    assert gputrace.stats()["pending"] == len(tasks) - 2


@pytest.mark.parametrize(
    ("settle", "result"),
    [
        (lambda future: future.set_result(1), "ok"),
        (lambda future: future.set_exception(ValueError()), "failed"),
        (Future.cancel, "cancelled"),
    ],
)
def test_complete_when_follows_a_future(records, settle, result):
    future = Future()
    with gputrace.trace() as task:
        task.complete_when(future)
    del task
    time.sleep(0.002)
    assert records == []
    settle(future)
    assert records[0].result == result
    assert records[0].async_ns >= 2 * MS


def test_complete_when_leaves_asyncio_to_report_an_unseen_error(records, caplog):
    async def main():
        future = asyncio.get_running_loop().create_future()
        with gputrace.trace() as task:
            task.complete_when(future)
        future.set_exception(ValueError())
        await asyncio.sleep(0)

    asyncio.run(main())
    assert records[0].result == "failed"
    assert "never retrieved" in caplog.text


def test_complete_when_polls_arrays_that_say_when_they_are_ready(records):
    class Array:
        ready = False

        def is_ready(self):
            return self.ready

    with gputrace.trace() as task:
        task.complete_when({"logits": [Array()], "steps": 3})
    assert not gputrace.flush(0.02)
    Array.ready = True
    assert gputrace.flush()
    assert records[0].async_ns >= 10 * MS
    assert records[0].gpu_ns is None


def test_a_pickled_task_is_small_and_exported_once_by_whoever_runs_it(records):
    task = gputrace.enqueue(model="m", attributes={"tenant": "a"})
    parcel, header = pickle.dumps(task), task.traceparent
    assert len(parcel) < 400
    assert copy.deepcopy(task) is task
    del task
    assert records == []
    with pickle.loads(parcel).exec():
        pass
    (done,) = records
    assert header == f"00-{done.trace_id}-{done.span_id}-01"
    assert (done.result, done.attributes, done.queue_ns > 0) == ("ok", {"tenant": "a"}, True)


@pytest.mark.parametrize(
    "make",
    [
        gputrace.group,
        gputrace.trace,
        lambda: gputrace.enqueue().exec(),
        lambda: gputrace.batch([gputrace.enqueue()]),
        gputrace.step,
    ],
)
def test_an_object_that_holds_a_block_can_be_copied(records, make):
    block = make()
    copy.copy(block), copy.deepcopy({"unused": block})
    with block:
        copy.copy(block), copy.deepcopy({"open": block})
        assert records == []
    assert {done.result for done in records} == {"ok"} and len({done.kind for done in records}) == len(records)
    assert gputrace.stats()["pending"] == 0


def test_a_task_that_there_is_no_memory_to_enqueue_is_untraced(python):
    pytest.importorskip("_testcapi")
    python("""
        import _testcapi, sys, gputrace
        gputrace.configure()
        sys.setswitchinterval(60)  # so that no other thread gets the allocation that fails
        tasks = [gputrace.enqueue()]
        for failing in range(40):
            _testcapi.set_nomemory(failing, failing + 1)
            task = gputrace.enqueue()
            _testcapi.remove_mem_hooks()
            tasks.append(task)
        assert {bool(task.traceparent) for task in tasks} == {True, False}
    """)


def test_across_hosts_the_queue_is_absent(records, monkeypatch):
    parcel = pickle.dumps(gputrace.enqueue())
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    with pickle.loads(parcel).exec():
        pass
    assert (records[0].queue_ns, records[0].total_ns) == (None, records[0].exec_ns)


def _execute(task, hold, inside):
    with task.exec(hold=hold):
        inside(task)


def _reply(task):
    with task.async_complete():
        pass


SIMPLE = [gputrace.Task.dequeue, gputrace.Task.cancel, _reply, lambda t: t.fail("no"), lambda t: t.set(a=1)]
STEPS = st.sampled_from(SIMPLE) | st.builds(
    lambda hold, inside: lambda task: _execute(task, hold, inside), st.booleans(), st.sampled_from(SIMPLE)
)


@given(st.lists(st.lists(STEPS, max_size=6), min_size=1, max_size=10))
def test_any_order_of_calls_ends_each_task_exactly_once(scripts):
    with gputrace.testing.capture() as records:
        for steps in scripts:
            task = gputrace.enqueue()
            for step in steps:
                step(task)
            del task
        assert gputrace.stats()["pending"] == 0
    assert len({done.span_id for done in records}) == len(records) == len(scripts)
    assert all(done.total_ns == phase_sum(done) >= 0 for done in records)


def test_a_send_that_fails_after_pickling_fails_the_task(records):
    with pytest.raises(BrokenPipeError), gputrace.enqueue() as task:
        pickle.dumps(task)
        raise BrokenPipeError
    copied = pickle.loads(pickle.dumps(gputrace.enqueue()))
    copied.set(a=1), copied.fail("refused")
    assert [(done.result, done.attributes) for done in records] == [("failed", {}), ("failed", {"a": 1})]


def test_a_future_that_is_collected_abandons_its_task(records):
    with gputrace.trace() as task:
        task.complete_when(Future())
    assert [done.result for done in records] == ["abandoned"]
