"""Deep nesting, and calls near the recursion limit."""

import contextlib
import functools
import pickle
import sys
import warnings

import pytest

import gputrace

DEPTH = 1500


def nest(stack):
    """Enter groups, tasks and batches inside each other."""
    for _ in range(DEPTH // 3):
        stack.enter_context(gputrace.group())
        stack.enter_context(gputrace.trace())
        stack.enter_context(gputrace.batch([gputrace.enqueue()]))


@pytest.mark.parametrize(
    ("end", "result"),
    [(lambda task: task.fail(ValueError()), "failed"), (gputrace.Task.cancel, "cancelled"), (pickle.dumps, "ok")],
)
def test_a_task_that_outlives_any_number_of_groups_ends_them_all(records, end, result):
    with contextlib.ExitStack() as stack:
        for _ in range(DEPTH):
            stack.enter_context(gputrace.group())
        task = gputrace.enqueue()
    assert records == []
    end(task)
    assert [record.result for record in records if record.kind == "group"] == [result] * DEPTH


def test_a_chain_of_every_kind_ends_when_its_last_task_is_collected(records):
    with contextlib.ExitStack() as stack:
        nest(stack)
        task = gputrace.enqueue(action="last")
    del task
    assert len(records) == DEPTH // 3 * 4 + 1 and gputrace.stats()["pending"] == 0


def test_a_deep_chain_that_is_open_at_shutdown_is_abandoned(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}")
    with contextlib.ExitStack() as stack:
        nest(stack)
        gputrace.shutdown()
    assert [task.result for task in gputrace.load(tmp_path)] == ["abandoned"] * (DEPTH // 3 * 2)


def with_room(frames, work):
    """Call `work` with room for only so many frames. A `RecursionError` becomes the result."""

    def room():
        try:
            return room() + 1
        except RecursionError:
            return 0

    def descend(levels):
        return descend(levels - 1) if levels else work()

    try:
        return descend(room() - frames)
    except (RecursionError, KeyError) as error:
        return type(error)


def answer(fails=False):
    return {}[0] if fails else 42


@gputrace.trace
async def later(fails):
    return {}[0] if fails else 42


@gputrace.trace
def steps(fails):
    yield {}[0] if fails else 42


def finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value


def in_block(block, fails):
    with block:
        return {}[0] if fails else 42


LABELS = {"model": lambda fails: "m", "size": 1, "action_id": 7, "attributes": {"shape": [[1], {"a": 2}]}}


@gputrace.trace
def returning(fails):
    return later.__wrapped__(fails)


def executed(fails):
    with gputrace.enqueue(size=1).exec():
        return {}[0] if fails else 42


def batched(fails):
    with gputrace.batch([gputrace.enqueue()]):
        return {}[0] if fails else 42


CALLS = {
    "plain": gputrace.trace(answer),
    "labels": gputrace.trace(**LABELS)(answer),
    "cached": gputrace.trace(functools.lru_cache(0)(answer)),
    "phases": gputrace.phases(key=bool).exec(answer),
    "coroutine": lambda fails: finish(later(fails)),
    "returned": lambda fails: finish(returning(fails)),
    "generator": lambda fails: [*steps(fails)].pop(),
    "block": functools.partial(in_block, gputrace.trace(model="m")),
    "group": functools.partial(in_block, gputrace.group(model="m")),
    "exec": executed,
    "batch": batched,
}


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("kind", CALLS)
def test_a_call_near_the_recursion_limit_gives_its_own_outcome(warnings_logged, kind, fails, in_group):
    call, outcome = functools.partial(CALLS[kind], fails), KeyError if fails else 42
    with warnings.catch_warnings(action="ignore"):  # with too little room, a coroutine is never awaited
        needed = next(frames for frames in range(20) if with_room(frames, call) == outcome)  # with tracing off
    with gputrace.testing.capture() as records:
        for spare in range(24):
            with gputrace.group(action="around") if in_group else contextlib.nullcontext():
                assert with_room(needed + spare, call) == outcome, spare
                assert gputrace.current_task().traceparent == ""
        assert gputrace.stats()["pending"] == 0
    assert sum(record.action == "around" for record in records) == 24 * in_group
    # A task that had room to be enqueued, but not to be executed, is abandoned.
    results = {record.result for record in records if record.action != "around" and record.exec_ns is not None}
    if kind == "returned" and fails:  # with no room to follow what a call returns, its task is that call alone
        results.discard("ok")
    assert results == (set() if kind == "group" else {"failed" if fails else "ok"})
    assert warnings_logged() == []


def test_endless_recursion_fails_each_task_and_leaves_none_open(records):
    @gputrace.trace
    def endless():
        endless()

    with pytest.raises(RecursionError):
        endless()
    assert len(records) > sys.getrecursionlimit() // 3 and {task.result for task in records} == {"failed"}
    assert gputrace.stats()["pending"] == 0
