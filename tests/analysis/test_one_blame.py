"""A span's `blocker_*` and the report's `blocked_by` agree with each other, and with the recorded stamps.

Each case is a small program in which one task, of the model `waiter`, waits behind others.
"""

import asyncio
import multiprocessing
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import gputrace

from support import simulated_cuda

CASES = {}


def case(blocked_ns, **settings):
    """`blocked_ns` is given the stamps by model, and returns the time that the waiter spent behind each."""

    def register(program):
        CASES[program.__name__] = program, blocked_ns, settings
        return program

    return register


def pause():
    """Long enough for a wait to be blamed. No order depends on it."""
    time.sleep(0.01)


def work(model, **labels):
    with gputrace.trace(model=model, **labels):
        pause()


def execute(task):
    with task.exec():
        pause()


def on_thread(name, function, *arguments, **labels):
    thread = threading.Thread(target=function, name=name, args=arguments, kwargs=labels)
    thread.start()
    thread.join()


def start(pool, model, /, **labels):
    """Begin an exec in a pool, and return a function that ends it."""
    began, release = threading.Event(), threading.Event()

    def hold():
        with gputrace.trace(model=model, **labels):
            began.set()
            release.wait()

    done = pool.submit(hold)
    began.wait()
    return lambda: (pause(), release.set(), done.result())


def fill(pool, workers):
    for end in [start(pool, "other") for _ in range(workers)]:
        end()


def wait_behind_one(pool):
    end = start(pool, "a")
    waiter = gputrace.enqueue(model="waiter")
    end()
    pool.submit(execute, waiter).result()


def behind_a(t):
    return {"a": t["a"].end - t["waiter"].enqueued}


@case(behind_a)
def a_pool_that_grows_later():
    with ThreadPoolExecutor(1, "pool") as pool:
        wait_behind_one(pool)
        with ThreadPoolExecutor(3, "more") as more:
            for end in [start(more, "other", pool="pool") for _ in range(3)]:
                end()


@case(behind_a)
def a_pool_whose_workers_have_gone():
    with ThreadPoolExecutor(4, "pool") as pool:
        fill(pool, 4)
    with ThreadPoolExecutor(1, "pool") as pool:
        wait_behind_one(pool)


@case(behind_a)
def a_worker_that_is_alive_but_takes_nothing_during_the_wait():
    with ThreadPoolExecutor(1, "pool") as pool, ThreadPoolExecutor(1, "idle") as idle:
        idle.submit(work, "other", pool="pool").result()
        wait_behind_one(pool)
        idle.submit(work, "other", pool="pool").result()


def beside_b(t):
    """`a` is alone until `b` begins. The waiter follows `b` on its worker, and `a` outlasts the wait."""
    waiter, b = t["waiter"], t["b"]
    return {"a": b.start - waiter.enqueued + (waiter.start - b.start) / 2, "b": (b.end - b.start) / 2}


def wait_beside_b(flush=False, **labels):
    with ThreadPoolExecutor(1, "first") as first, ThreadPoolExecutor(1, "second") as second:
        end = start(first, "a", **labels)
        waiter = gputrace.enqueue(model="waiter", **labels)
        pause()
        second.submit(work, "b", **labels).result()
        second.submit(execute, waiter).result()
        if flush:
            gputrace.flush()
        end()


@case(beside_b)
def a_worker_that_appears_during_the_wait():
    wait_beside_b(pool="pool")


@case(beside_b)
def an_exec_that_still_runs_when_the_waiter_is_exported():
    wait_beside_b(flush=True, pool="pool")


@case(beside_b)
def threads_side_by_side_under_one_name():
    wait_beside_b(executor="gpu0")


@case(beside_b, sample_rate="waiter=1,*=0", keep_slow="1ms")
def a_sample_with_keep_slow():
    wait_beside_b(pool="pool")


@case(lambda t: {"a": (t["waiter"].start - t["waiter"].enqueued) / 2})
def a_worker_that_is_idle_until_it_takes_the_waiter():
    with ThreadPoolExecutor(1, "first") as first, ThreadPoolExecutor(1, "second") as second:
        second.submit(work, "other", pool="pool").result()
        end = start(first, "a", pool="pool")
        waiter = gputrace.enqueue(model="waiter", pool="pool")
        pause()
        second.submit(execute, waiter).result()
        end()


def whole_execs(t):
    return {model: t[model].end - t[model].start for model in ("a", "b")}


def wait_for_threads(*names):
    waiter = gputrace.enqueue(model="waiter", pool="pool")
    on_thread(names[0], work, "a", pool="pool")
    on_thread(names[1], work, "b", pool="pool")
    on_thread(names[2], execute, waiter)


@case(whole_execs)
def workers_replaced_under_new_names():
    wait_for_threads("first", "second", "third")


@case(whole_execs)
def workers_replaced_under_one_name():
    wait_for_threads("worker", "worker", "worker")


@case(lambda t: {"a": t["a"].end - t["a"].start})
def a_pool_whose_worker_in_another_process_has_gone():
    child = multiprocessing.get_context("fork").Process(target=work, args=("other",), kwargs={"pool": "pool@1"})
    child.start()
    child.join()
    waiter = gputrace.enqueue(model="waiter", pool="pool@1")
    work("a", pool="pool@1")
    execute(waiter)


@case(lambda t: {"a": t["waiter"].start - t["waiter"].enqueued})
def a_task_inside_the_exec_that_enqueued_it():
    with gputrace.trace(model="a"):
        waiter = gputrace.enqueue(model="waiter")
        pause()
        execute(waiter)
        gputrace.flush()


def dequeued(*models):
    """The waiter, and then tasks that are dequeued and prepared while it waits."""
    tasks = [gputrace.enqueue(model=model) for model in ("waiter", *models)]
    for task in tasks[1:]:
        task.dequeue()
        pause()
    return tasks


def from_dequeue(t):
    return {"a": t["a"].end - t["a"].dequeued}


@case(from_dequeue)
def a_prepare():
    for task in reversed(dequeued("a")):
        execute(task)


@case(from_dequeue)
def a_dequeue_on_another_thread():
    for task in reversed(dequeued("a")):
        on_thread("worker", execute, task)


@case(lambda t: from_dequeue(t) | {"b": t["b"].end - t["a"].end})
def tasks_dequeued_together_and_run_one_by_one():
    waiter, *others = dequeued("a", "b")
    for task in (*others, waiter):
        execute(task)


@case(lambda t: {"both": from_dequeue(t)["a"]})
def the_prepare_of_a_batch():
    waiter, *members = dequeued("a", "b")
    with gputrace.batch(members, model="both"):
        pause()
    execute(waiter)


@case(lambda t: {"a": from_dequeue(t)["a"] / 3, "b": from_dequeue(t)["a"] * 2 / 3})
def a_batch_with_no_labels():
    waiter, *members = dequeued("a", "b", "b")
    with gputrace.batch(members):
        pause()
    execute(waiter)


@case(lambda t: {})
def the_prepare_of_a_coroutine_and_of_a_generator():
    async def coroutine():
        with first.exec():
            await asyncio.sleep(0.01)

    def generator():
        with second.exec():
            yield pause()

    waiter, first, second = dequeued("a", "b")
    asyncio.run(coroutine())
    list(generator())
    execute(waiter)


ON_A_STREAM = """
    import gputrace
    from support import simulated_cuda

    stream = simulated_cuda.load("small").stream()
    gputrace.configure(export="file:traces")
    with gputrace.trace(model="a", stream=stream), gputrace.trace(model="nested", stream=stream):
        stream.launch(1)
    with gputrace.trace(model="waiter", stream=stream):
        stream.launch(0.001)
    assert gputrace.flush(30)
"""


def stamps(task):
    start, gpu_start = task.exec_start_ns, task.exec_start_ns + (task.gpu_wait_ns or 0)
    return SimpleNamespace(
        enqueued=task.start_ns,
        dequeued=start - (task.prepare_ns or 0),
        start=start,
        end=start + task.exec_ns,
        gpu_start=gpu_start,
        gpu_end=gpu_start + (task.gpu_ns or 0),
    )


def check(gputrace_command, directory, blocked_ns):
    tasks = {task.model: task for task in reversed(gputrace.load(directory))}
    waiter, expected = tasks["waiter"], blocked_ns({model: stamps(task) for model, task in tasks.items()})
    (group,) = gputrace_command("report", directory, "--json", "--model", "waiter")["groups"]
    waited_ns = (waiter.queue_ns or 0) + (waiter.gpu_wait_ns or 0)
    reported = {cause["model"]: cause["share"] * waited_ns for cause in group["tail"]["blocked_by"]}
    assert reported == pytest.approx(expected, abs=2)
    assert (waiter.blocker_ns or 0) == pytest.approx(max(expected.values(), default=0), abs=2)
    assert (waiter.blocker_ns or 0) == pytest.approx(reported.get(waiter.blocker_model, 0), abs=2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_span_and_the_report_blame_alike(gputrace_command, tmp_path, name):
    program, blocked_ns, settings = CASES[name]
    gputrace.configure(export=f"file:{tmp_path}", **settings)
    program()
    gputrace.shutdown()
    check(gputrace_command, tmp_path, blocked_ns)


def test_both_blame_the_outermost_exec_on_a_stream(gputrace_command, python, tmp_path):
    if reason := simulated_cuda.why_unavailable():
        pytest.skip(reason)

    def overlap_ns(t):
        since, until = max(t["a"].gpu_start, t["waiter"].start), t["waiter"].gpu_start
        outer, nested = (min(t[model].gpu_end, until) for model in ("a", "nested"))
        # The device's clock drifts, so the nested exec may seem to outlast its outer one.
        return {"a": outer - since} | ({"nested": nested - outer} if nested > outer else {})

    python(ON_A_STREAM)
    check(gputrace_command, tmp_path / "traces", overlap_ns)


@pytest.mark.full
def test_blame_keeps_nothing_for_pools_that_have_gone(tmp_path):
    def run_pools(numbers):
        for number in numbers:
            waiter = gputrace.enqueue(model="waiter", pool=f"pool {number}")
            for _ in range(2048):
                with gputrace.trace(model="a", pool=f"pool {number}"):
                    pass
            work("b", pool=f"pool {number}")
            with waiter.exec():
                pass
            gputrace.flush()
        return tracemalloc.get_traced_memory()[0]

    gputrace.configure(export=f"file:{tmp_path}", sample_rate="waiter=1,*=0")
    tracemalloc.start()
    try:
        early, late = run_pools(range(16)), run_pools(range(16, 48))
    finally:
        tracemalloc.stop()
    gputrace.shutdown()
    assert late - early < 5_000_000
    assert [task.blocker_model in ("a", "b") for task in gputrace.load(tmp_path)] == [True] * 48
