import contextvars
from itertools import pairwise

import pytest

import gputrace
from gputrace.flow import previous_result, push_next


def test_the_last_pushed_runs_first_and_the_last_step_gives_the_result(on_or_off, executor):
    order = []

    def note(name, *pushes):
        order.append((name, previous_result()))
        for push in pushes:
            push_next(note, *push)
        return name

    future = executor.submit(note, "first", ["fourth"], ["second", ["third"]])

    assert future.result() == "fourth"
    assert order == [("first", None), ("second", "first"), ("third", "second"), ("fourth", "third")]


def test_a_step_can_loop_for_longer_than_the_stack_is_deep(on_or_off, executor):
    def count(n):
        if n < 2000:
            push_next(count, n=n + 1)
        return n

    assert executor.submit(count, 0).result() == 2000


def test_a_step_can_retry_before_the_rest_of_its_chain(on_or_off, executor):
    def attempt(memory):
        try:
            if memory < 4:
                raise MemoryError
        except MemoryError:
            push_next(attempt, memory * 2)
        return memory

    def start():
        push_next(lambda: f"needed {previous_result()}")
        push_next(attempt, 1)

    assert executor.submit(start).result() == "needed 4"


def test_an_exception_reaches_the_future_and_skips_the_rest(records, executor):
    ran, error = [], ValueError("bad input")

    def fail():
        push_next(ran.append, "pushed by the failing step")
        raise error

    def start():
        push_next(ran.append, "pushed earlier")
        push_next(fail)

    with gputrace.group():
        assert executor.submit(start).exception() is error

    assert not ran
    outcomes = [(task.name, task.result) for task in records]
    assert outcomes == [("start", "ok"), ("fail", "failed"), *[("append", "cancelled")] * 2, ("group", "failed")]


def test_context_variables_carry_along_a_chain_and_no_further(on_or_off, executor):
    tenant = contextvars.ContextVar("tenant", default="nobody")

    def first():
        tenant.set(tenant.get() + " then first")
        push_next(tenant.get)

    def submit():
        tenant.set("submitter")
        return executor.submit(first).result(), tenant.get()

    assert contextvars.Context().run(submit) == ("submitter then first", "submitter")
    assert list(executor.map(lambda _: tenant.get(), range(4))) == ["nobody"] * 4


@pytest.mark.parametrize("in_group", [False, True])
def test_a_chain_is_one_trace_of_linked_steps_that_share_a_model(records, executor, in_group):
    @gputrace.trace(model="m", action_id=9)
    def upload():
        push_next(int)
        with gputrace.trace(action="nested"):
            push_next(str)

    if in_group:
        with gputrace.group():
            executor.submit(upload)
    else:
        executor.submit(upload)
    executor.shutdown()

    steps = [task for task in records if task.queue_ns is not None]
    assert [(task.name, task.action_id) for task in steps] == [("upload m", "9"), ("str m", "9"), ("int m", "9")]
    assert len({task.trace_id for task in records}) == 1
    root = records[-1] if in_group else steps[0]
    for earlier, later in pairwise(steps):
        assert later.links == ((earlier.trace_id, earlier.span_id, "after"),)
        assert later.parent_span_id == root.span_id
        assert later.start_ns >= earlier.end_ns


def test_turning_tracing_on_or_off_does_not_disturb_a_chain(executor, tmp_path):
    def switch(n):
        gputrace.shutdown() if n % 2 else gputrace.configure(export=f"file:{tmp_path}", flush_on_sigterm=False)
        if n < 3:
            push_next(switch, n + 1)
        return n

    assert executor.submit(switch, 0).result() == 3
