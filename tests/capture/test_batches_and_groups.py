import time

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider

import gputrace


def test_members_keep_their_traces_and_carry_the_batchs_timings(records):
    tasks = [gputrace.enqueue(model="embed", action="infer", size=n) for n in (1, 2, 3)]
    with gputrace.batch(tasks) as running:
        assert gputrace.current_task() is running
        running.set(padded=8)
        time.sleep(0.001)
    batch, *members = records
    assert (batch.kind, batch.name, batch.size, batch.batch_size, batch.weight) == ("batch", "infer embed", 6, 3, None)
    assert len({record.trace_id for record in records}) == 4
    assert batch.links == tuple((member.trace_id, member.span_id, "member") for member in members)
    for size, member in enumerate(members, 1):
        assert member.links == ((batch.trace_id, batch.span_id, "batch"),)
        assert (member.exec_start_ns, member.exec_ns, member.async_ns) == (batch.start_ns, batch.exec_ns, None)
        assert (member.size, member.batch_size, member.attributes) == (size, 3, {"padded": 8})


def test_a_batchs_error_fails_every_member_but_a_members_own_comes_first(records):
    tasks = [gputrace.enqueue(), gputrace.enqueue()]
    with pytest.raises(MemoryError), gputrace.batch(tasks, hold=True):
        tasks[0].fail(ValueError())
        raise MemoryError
    assert [record.error_type for record in records] == ["MemoryError", "ValueError", "MemoryError"]


def test_held_members_end_one_by_one(records):
    tasks = [gputrace.enqueue(action_id=n) for n in range(2)]
    with gputrace.batch(tasks, hold=True):
        pass
    with tasks[1].async_complete():
        pass
    assert [(record.kind, record.action_id) for record in records] == [("batch", None), ("task", "1")]
    assert gputrace.stats()["pending"] == 1


def test_a_batch_leaves_out_what_cannot_run(records):
    cancelled, task = gputrace.enqueue(), gputrace.enqueue()
    cancelled.cancel()
    with gputrace.batch([]), gputrace.batch(item for item in (cancelled, task, task, None, "request")):
        pass
    assert [(record.kind, record.batch_size) for record in records] == [("task", None), ("batch", 1), ("task", 1)]


def test_a_group_ends_with_its_last_task(records):
    with gputrace.group(model="resnet", action="infer", action_id=17):
        first = gputrace.enqueue(action="copy_in")
        second = gputrace.enqueue(action="run", after=[first])
    with first.exec():
        follow_up = gputrace.enqueue(action="copy_out")
    with second.exec():
        pass
    assert len(records) == 2
    with follow_up.exec():
        pass
    copy_in, run, copy_out, group = records
    assert (group.kind, group.result, group.end_ns, group.exec_ns) == ("group", "ok", copy_out.end_ns, None)
    assert (copy_in.parent_span_id, run.parent_span_id) == (group.span_id, group.span_id)
    assert run.links == ((group.trace_id, copy_in.span_id, "after"),)
    assert {(record.trace_id, record.action_id) for record in records} == {(group.trace_id, "17")}


def test_a_group_fails_with_its_own_task_but_not_with_an_error_that_was_handled(records):
    with gputrace.group(action="handled"), gputrace.trace():
        gputrace.enqueue().fail(ValueError())
    with gputrace.group(action="failing"):
        gputrace.enqueue().fail(ValueError())
    assert {r.action: r.result for r in records if r.kind == "group"} == {"handled": "ok", "failing": "failed"}


@pytest.fixture
def tracer():
    return TracerProvider(shutdown_on_exit=False).get_tracer("app")


def span_id(span):
    return f"{span.get_span_context().span_id:016x}"


def test_the_parent_is_whichever_task_or_span_is_innermost(records, tracer):
    with tracer.start_as_current_span("request") as request, gputrace.trace(action="outer") as outer:
        assert trace.get_current_span() is request
        with gputrace.trace(action="direct"):
            pass
        with outer.as_current(), tracer.start_as_current_span("query") as query, gputrace.trace(action="under"):
            pass
    direct, under, parent = records
    assert (parent.parent_span_id, direct.parent_span_id) == (span_id(request), parent.span_id)
    assert (f"{query.parent.span_id:016x}", under.parent_span_id) == (parent.span_id, span_id(query))
    assert {record.trace_id for record in records} == {f"{request.get_span_context().trace_id:032x}"}


def test_a_parent_may_be_a_task_a_context_or_a_header(records, tracer, warnings_logged):
    task, span = gputrace.enqueue(), tracer.start_span("request")
    header = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    for parent in (task, trace.set_span_in_context(span), header, "garbage", "", context.Context(), 5):
        with gputrace.trace(parent=parent):
            pass
    expected = [task.traceparent.split("-")[2], span_id(span), "b" * 16, None, None, None, None]
    assert [record.parent_span_id for record in records] == expected
    assert len(warnings_logged()) == 1
