import asyncio
import concurrent.futures
import functools
import gc
import threading
import weakref
from concurrent.futures import CancelledError, Future

import pytest

import gputrace
from gputrace.flow import Executor, push_next

from support.waiting import wait_until


def test_it_is_a_standard_executor(on_or_off):
    async def from_asyncio(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, pow, 2, 5)

    with Executor(max_workers=3) as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        assert list(executor.map(pow, [2, 3], [3, 2])) == [8, 9]
        assert executor.submit(dict, fn=1, model=2, stream=3).result() == {"fn": 1, "model": 2, "stream": 3}
        assert isinstance(executor.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        assert isinstance(executor.submit(exit, 3).exception(), SystemExit)
        assert asyncio.run(from_asyncio(executor)) == 32
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_wrong_arguments_are_named(executor):
    with pytest.raises(ValueError, match="max_workers"):
        Executor(0)
    with pytest.raises(TypeError, match=r"not a list\. Unpack it"):
        executor.after([Future()])
    with pytest.raises(RuntimeError, match="only inside"):
        push_next(print)
    assert "takes a function" in str(executor.submit(push_next, None).exception())


def test_all_the_workers_run_at_once(on_or_off):
    everyone = threading.Barrier(4)
    with Executor(4) as executor:
        assert sorted(executor.map(everyone.wait, [30] * 4)) == [0, 1, 2, 3]


def test_a_task_has_its_queue_its_worker_and_its_labels(records):
    def infer():
        gputrace.current_task().set(rows=3)

    with Executor(1, thread_name_prefix="gpu") as executor:
        executor.options(model="m", size=7).options(action_id=5).submit(infer)

    [task] = records
    assert (task.name, task.executor, task.pool, task.size, task.action_id) == ("infer m", "gpu_0", "gpu", 7, "5")
    assert task.attributes == {"rows": 3}
    assert task.queue_ns + task.exec_ns == task.total_ns


class Model:
    name = "resnet"

    @gputrace.trace(model=lambda self, rows: self.name, size=lambda self, rows: len(rows))
    def infer(self, rows):
        return len(rows)


def test_a_decorated_function_is_one_task_with_its_labels_and_a_queue(records, executor):
    @gputrace.trace(model="resnet", action="infer", size=2)
    def fixed():
        return 2

    futures = [
        executor.submit(fixed),
        executor.submit(Model().infer, [1, 2]),
        executor.submit(functools.partial(Model().infer, rows=[1, 2])),
    ]
    futures.append(executor.after(*futures).submit(Model().infer, [1, 2]))

    assert [future.result() for future in futures] == [2] * 4
    assert [(task.name, task.size, task.queue_ns is not None) for task in records] == [("infer resnet", 2, True)] * 4


def test_a_decorator_around_ours_still_runs(records, executor):
    def doubled(function):
        return functools.wraps(function)(lambda: 2 * function())

    assert executor.submit(doubled(gputrace.trace(model="m")(lambda: 4))).result() == 8


def test_a_label_may_read_the_result_of_a_parent(records, executor):
    parent = Future()
    child = executor.after(parent).submit(gputrace.trace(size=lambda rows: len(rows.result(0)))(id), parent)
    parent.set_result("abc")
    child.result()

    assert [task.size for task in records] == [3]


def test_the_future_waits_for_complete_when(on_or_off, executor):
    copy, failing, entered = Future(), Future(), threading.Semaphore(0)

    def step(awaited):
        gputrace.current_task().complete_when(awaited)
        entered.release()
        return "launched"

    futures = [executor.submit(step, copy), executor.submit(step, failing)]
    assert all(entered.acquire(timeout=30) for _ in futures)
    assert not concurrent.futures.wait(futures, timeout=0.05).done
    copy.set_result(None)
    failing.set_exception(OSError("lost"))

    assert futures[0].result() == "launched"
    assert isinstance(futures[1].exception(), OSError)


def test_shutdown_drains_chains_and_graphs_that_grow(on_or_off):
    ran, gate = [], Future()

    def grow(executor):
        push_next(ran.append, "pushed")
        executor.submit(ran.append, "submitted")

    executor = Executor(1)
    executor.after(gate).submit(grow, executor)
    executor.shutdown(wait=False)
    gate.set_result(None)
    executor.shutdown()

    assert sorted(ran) == ["pushed", "submitted"]


def test_shutdown_can_cancel_all_that_has_not_started(records):
    started, release = threading.Event(), threading.Event()

    def forever():
        started.set()
        release.wait(30)
        push_next(forever)

    executor = Executor(1)
    chain = executor.submit(forever)
    waiting = [executor.submit(int), executor.after(chain).submit(int), executor.after(Future()).submit(int)]
    assert started.wait(30)
    executor.shutdown(wait=False, cancel_futures=True)
    assert concurrent.futures.wait(waiting, timeout=0).done == set(waiting)
    release.set()
    executor.shutdown()

    assert all(future.cancelled() for future in waiting)
    with pytest.raises(CancelledError):
        chain.result()
    assert sorted(task.result for task in records) == ["cancelled"] * 4 + ["ok"]


def test_a_callback_may_submit_wait_and_shut_down(on_or_off):
    executor, gate, copy, answers = Executor(1), Future(), Future(), []

    def callback(_):
        answers.append(executor.submit(int, "7").result(30))
        executor.shutdown()
        answers.append("returned")

    def step():
        gputrace.current_task().complete_when(copy)

    executor.after(gate).submit(step).add_done_callback(callback)
    gate.set_result(None)
    executor.submit(int).result()
    copy.set_result(None)

    wait_until(lambda: answers == [7, "returned"])


def test_an_executor_that_is_dropped_finishes_and_its_threads_end():
    gate = Future()
    future = Executor(1).after(gate).submit(threading.current_thread)
    gate.set_result(None)

    worker = future.result()
    wait_until(lambda: not worker.is_alive())


def test_a_parent_keeps_neither_the_arguments_nor_the_results_of_its_children(on_or_off, executor):
    gc.disable()
    try:
        gate, tensor = Future(), Model()
        alive = weakref.ref(tensor)
        child = executor.after(gate).submit(lambda x: x, tensor)
        gate.set_result(None)
        child.result()
        del tensor, child
        wait_until(lambda: alive() is None)
    finally:
        gc.enable()


def test_exit_finishes_chains_but_does_not_wait_for_a_future_that_nobody_will_complete(python):
    done = python("""
        import time
        from concurrent.futures import Future, ThreadPoolExecutor
        from gputrace.flow import Executor, push_next

        def count(n):
            time.sleep(0.02)
            push_next(count, n + 1) if n < 3 else print("counted", flush=True)

        pool, executor = ThreadPoolExecutor(), Executor(1)
        executor.after(pool.submit(time.sleep, 0.1)).submit(count, 0)
        executor.after(Future()).submit(print, "never")
    """)

    assert (done.stdout, done.stderr) == ("counted\n", "")
