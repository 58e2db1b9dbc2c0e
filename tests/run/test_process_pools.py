"""`ProcessPoolExecutor` under `gputrace run`."""

import pytest


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.full) for m in ("forkserver", "spawn"))]
)
def test_each_call_is_one_task_of_the_process_that_ran_it(traced, method):
    done = traced(f"""
        import multiprocessing, os, gputrace
        from concurrent.futures import ProcessPoolExecutor

        def square(x): return x * x

        @gputrace.trace(model="net")
        def decorated(x): return x

        if __name__ == "__main__":
            with ProcessPoolExecutor(2, multiprocessing.get_context({method!r})) as pool:
                with gputrace.trace(model="before") as before:
                    pass
                with before.as_current():
                    print(pool.submit(square, 3).result(), pool.submit(decorated, 4).result())
                print(list(pool.map(square, [1, 2])), list(pool.map(decorated, [5, 6], chunksize=2)))
                print(type(pool.submit(square, None).exception()), pool.submit(square, lambda: 0).exception() is None)
    """)
    assert done.stdout == "9 4\n[1, 4] [5, 6]\n<class 'TypeError'> False\n"
    before, *tasks = done.tasks
    squares, nets = ([task for task in tasks if task.action == name] for name in ("square", "decorated"))
    assert [task.result for task in squares] == ["ok"] * 3 + ["failed"] * 2 and len(nets) == 3 and len(tasks) == 8
    for task in (squares[0], nets[0]):
        assert task.parent_span_id == before.span_id and task.queue_ns and "@" in task.pool
        assert task.resource["process.pid"] != before.resource["process.pid"]


@pytest.mark.full
def test_a_call_whose_process_died_is_failed(traced):
    done = traced("""
        import os
        from concurrent.futures import ProcessPoolExecutor
        def crash(): os.kill(os.getpid(), 9)
        with ProcessPoolExecutor(1) as pool:
            pool.submit(crash).exception()
    """)
    (task,) = done.tasks
    assert (task.action, task.result) == ("crash", "failed") and task.error_type.endswith("BrokenProcessPool")
