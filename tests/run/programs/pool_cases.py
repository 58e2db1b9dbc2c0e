"""Thread pools, used directly and through asyncio."""

import _queue
import asyncio
import contextvars
import functools
import multiprocessing
import queue
import select
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import gputrace
from gputrace.testing import capture

from support.hooked_cases import tasks_of


def square(number, *, plus=0):
    return number * number + plus


def case_a_call_has_its_functions_name_its_wait_and_its_pool():
    started, release = threading.Event(), threading.Event()

    def hold():
        started.set(), release.wait()

    with capture() as records, ThreadPoolExecutor(1, "workers") as pool:
        pool.submit(hold), started.wait()
        future = pool.submit(functools.partial(square, 3), plus=1)
        time.sleep(0.1)
        release.set()
        assert future.result() == 10 and list(pool.map(square, [1, 2])) == [1, 4]
    task = tasks_of(records, action="square")[0]
    assert (task.pool, task.executor, task.blocker_action) == ("workers", "workers_0", "hold")
    assert task.queue_ns >= 100e6 and len(records) == 4 and not task.queue_inferred


def case_failure_cancellation_and_refusal_each_end_the_task():
    with capture() as records:
        with ThreadPoolExecutor(1) as pool:
            assert isinstance(pool.submit(square, None).exception(), TypeError)
            release = threading.Event()
            pool.submit(release.wait)
            assert pool.submit(square, 1).cancel()
            release.set()
        try:
            pool.submit(square, 1)
        except RuntimeError as error:
            assert "after shutdown" in str(error)
    ends = [(task.result, task.error_type, task.exec_ns is None) for task in tasks_of(records, action="square")]
    assert ends == [("failed", "TypeError", False), ("cancelled", None, True), ("failed", "RuntimeError", True)], ends


def case_asyncio_calls_keep_their_name_their_context_and_their_parent():
    variable = contextvars.ContextVar("variable")

    def read(*, suffix):
        gputrace.current_task().set(seen=True)
        return variable.get() + suffix

    async def main():
        variable.set("a")
        with gputrace.group(model="request"):
            assert await asyncio.to_thread(read, suffix="b") == "ab"
            assert await asyncio.get_running_loop().run_in_executor(None, square, 2) == 4

    with capture() as records:
        asyncio.run(main())
    (group,) = [record for record in records if record.kind == "group"]
    assert [(t.action, t.parent_span_id) for t in tasks_of(records)] == [(a, group.span_id) for a in ("read", "square")]
    assert tasks_of(records)[0].attributes == {"seen": True}


def case_an_object_whose_call_is_traced_is_one_task():
    class Model:
        __call__ = gputrace.trace(model="net")(lambda self, x: x)

    with capture() as records, ThreadPoolExecutor(1) as pool:
        assert pool.submit(Model(), 3).result() == 3
    assert [(task.model, bool(task.queue_ns)) for task in records] == [("net", True)]


def case_a_decorated_function_is_one_task_with_the_pools_wait():
    traced = gputrace.trace(model="net")(square)
    with capture() as records, ThreadPoolExecutor(1, "workers") as pool:
        pool.submit(traced, 2).result()
    assert [(task.model, bool(task.queue_ns), task.pool) for task in records] == [("net", True, "workers")]


def case_a_decorated_function_that_is_cancelled_in_the_queue_is_recorded():
    traced, release = gputrace.trace(model="net")(square), threading.Event()
    with capture() as records, ThreadPoolExecutor(1) as pool:
        pool.submit(release.wait)
        assert pool.submit(traced, 2).cancel()
        release.set()
    assert [(task.model, task.result) for task in tasks_of(records, action="square")] == [("net", "cancelled")]


def case_inside_a_decorated_exec_nothing_is_added_but_the_parent_is_carried():
    inner, release = gputrace.trace(model="inner")(square), threading.Event()
    with capture() as records, ThreadPoolExecutor(1) as pool:
        with gputrace.trace(model="outer"):
            pool.submit(lambda: (release.wait(), inner(2)))
        release.set()
    outer, child = tasks_of(records)
    assert (child.model, child.parent_span_id) == ("inner", outer.span_id)


def case_a_finished_future_keeps_no_argument_alive():
    argument = threading.Event()
    watched = weakref.ref(argument)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(id, argument)
    del argument
    assert future.done() and watched() is None


def case_a_function_that_only_waits_is_not_a_task():
    class Cache(queue.Queue):
        def get(self):
            return square(2)

    inbox, event, (near, far) = queue.SimpleQueue(), threading.Event(), multiprocessing.Pipe()
    server = types.SimpleNamespace(inbox=queue.Queue())
    with multiprocessing.get_context("fork").Manager() as manager, near, far:
        empty = (inbox, server.inbox, _queue.SimpleQueue(), multiprocessing.Queue(), manager.Queue())
        with capture() as records, ThreadPoolExecutor(1) as pool:
            polls = [pool.submit(each.get, timeout=0) for each in empty]
            polls += [pool.submit(lambda: server.inbox.get(timeout=0)), pool.submit(lambda: inbox.get(False))]
            assert all(type(poll.exception()) is queue.Empty for poll in polls)
            for wait in (near.poll, functools.partial(select.select, [], [], [])):
                pool.submit(wait, 0).result()
            assert asyncio.run(asyncio.to_thread(near.poll, timeout=0)) is False
            pool.submit(Cache().get), pool.submit(lambda: square(event.wait(0))), pool.submit(time.sleep, 0)
            pool.submit({}.get, 1)
    assert (actions := [task.action for task in records]) == ["get", "<lambda>", "sleep", "get"], actions


def case_an_item_that_a_poll_took_is_not_given_to_its_threads_next_task():
    inbox, model = queue.Queue(), gputrace.trace(model="net")(square)
    inbox.put("request")
    with capture() as records, ThreadPoolExecutor(1) as pool:
        assert pool.submit(inbox.get).result() == "request"
        pool.submit(lambda: model(2))
    assert tasks_of(records, model="net")[0].queue_ns is None


def case_control_flow_is_no_failure_unless_the_function_is_decorated():
    def throw(error):
        raise error

    steering = [StopIteration(), StopAsyncIteration(), queue.Empty(), queue.Full(), SystemExit(0), SystemExit()]
    failing = [SystemExit(1), SystemExit("why"), type("Empty", (Exception,), {})()]
    with capture() as records, ThreadPoolExecutor(1) as pool:
        for error in steering + failing:
            assert pool.submit(throw, error).exception() is error
        pool.submit(gputrace.trace(throw), queue.Empty())
    assert [task.result for task in tasks_of(records)] == ["ok"] * len(steering) + ["failed"] * (len(failing) + 1)
