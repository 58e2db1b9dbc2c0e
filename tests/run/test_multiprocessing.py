"""`multiprocessing`'s pools and queues under `gputrace run`."""

from collections import Counter

import pytest

from support.recorded import spans_of_kind

METHODS = ["fork", *(pytest.param(method, marks=pytest.mark.full) for method in ("forkserver", "spawn"))]


@pytest.mark.parametrize("method", [*METHODS, pytest.param("threads", marks=pytest.mark.full)])
def test_each_call_or_chunk_is_a_task_though_the_pool_is_terminated(traced, tmp_path, method):
    done = traced(f"""
        import multiprocessing.pool, gputrace

        def square(x): return x * x
        def add(x, y): return x + y

        @gputrace.trace(model="net")
        def decorated(x, y=0): return x + y

        if __name__ == "__main__":
            method = {method!r}
            make = multiprocessing.pool.ThreadPool if method == "threads" else multiprocessing.get_context(method).Pool
            with make(2) as pool, gputrace.group(action="all"):
                print(pool.apply(square, [3]), pool.apply_async(func=decorated, kwds={{"x": 4}}).get())
                print(pool.map(square, range(4), 2), pool.starmap(add, [[1, 2], (3, 4), (5, 6)], 2))
                print(list(pool.imap(square, iter([1, 2]))), sorted(pool.imap_unordered(square, [1, 2, 3], 2)))
                print(pool.map(decorated, [5, 6], 2), pool.starmap(decorated, [(1, 2)]))
                try:
                    pool.map(square, [None])
                except TypeError:
                    print("raised")
    """)
    assert done.stdout == "9 4\n[0, 1, 4, 9] [3, 7, 11]\n[1, 4] [1, 4, 9]\n[5, 6] [3]\nraised\n"
    (group,), tasks = spans_of_kind(tmp_path / "out", "group"), done.tasks
    counts = Counter((task.action, task.result) for task in tasks)
    assert counts == {("square", "ok"): 7, ("square", "failed"): 1, ("add", "ok"): 2, ("decorated", "ok"): 4}
    assert len({task.pool for task in tasks}) == 1 and "Pool-0@" in tasks[0].pool
    for task in tasks:
        assert task.parent_span_id == group.span_id and task.queue_ns
        assert (task.resource["process.pid"] == group.resource["process.pid"]) == (method == "threads")


@pytest.mark.full
def test_a_pool_behaves_as_untraced_when_things_go_wrong(traced, python):
    source = """
        import multiprocessing, os, sys
        def same(x): return x
        def crash(): os.kill(os.getpid(), 9)
        def breaking():
            yield 1
            raise KeyError
        def outcome(call, *args):
            try:
                print(call(*args))
            except Exception as error:
                print(type(error).__name__)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(crash)
            outcome(pool.apply, same, [sys.stdin])
            outcome(pool.apply, same, 1)
            outcome(list, pool.imap(same, breaking()))
            outcome(pool.apply, same, [2])
        outcome(pool.apply, same, [3])
    """
    done = traced(source)
    assert done.stdout == python(source).stdout == "TypeError\nTypeError\nKeyError\n2\nValueError\n"
    assert Counter(task.result for task in done.tasks) == {"ok": 2, "failed": 2}


@pytest.mark.parametrize("method", METHODS)
def test_an_items_wait_in_a_queue_is_the_queue_phase_of_its_consumers_call(traced, tmp_path, method):
    done = traced(f"""
        import multiprocessing, gputrace

        @gputrace.trace(model="net")
        def work(item): return item["x"] * 2

        def serve(queues, results):
            for queue in queues:
                for item in iter(queue.get, None):
                    results.put(work(item))

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            queues, results = [context.Queue(), context.JoinableQueue(), context.SimpleQueue()], context.Queue()
            with gputrace.group(action="all"):
                for queue in queues:
                    queue.put({{"x": 1}}), queue.put(obj={{"x": 2}}), queue.put(None)
            worker = context.Process(target=serve, args=(queues, results))
            worker.start()
            print([results.get() for _ in range(6)])
            worker.join()
    """)
    assert done.stdout == "[2, 4, 2, 4, 2, 4]\n"
    (group,), tasks = spans_of_kind(tmp_path / "out", "group"), done.tasks
    assert Counter(task.pool.partition("-")[0] for task in tasks) == {"Queue": 2, "JoinableQueue": 2, "SimpleQueue": 2}
    for task in tasks:
        assert task.parent_span_id == group.span_id and task.queue_ns and not task.queue_inferred


@pytest.mark.full
def test_the_consumers_of_a_queue_are_one_pool_and_what_each_took_is_a_batch(traced):
    done = traced("""
        import multiprocessing, gputrace

        def serve():
            rows = [queue.get()[0], queue.get()[0]]
            gputrace.trace(sum, model="net")(rows)

        context = multiprocessing.get_context("fork")
        queue = context.Queue()
        for x in range(4):
            queue.put((x + 0.5,))
        for worker in [context.Process(target=serve) for _ in range(2)]:
            worker.start(), worker.join()
    """)
    tasks = done.tasks
    assert [(task.batch_size, task.queue_inferred, bool(task.queue_ns)) for task in tasks] == [(2, True, True)] * 4
    assert len({task.pool for task in tasks}) == 1 and len({task.resource["process.pid"] for task in tasks}) == 2


@pytest.mark.full
@pytest.mark.parametrize("how", ["no bootstrap", "shutdown"])
def test_the_other_end_need_not_be_traced(traced, how):
    done = traced(f"""
        import multiprocessing, os, sys

        def leave():
            if {how!r} == "shutdown":
                sys.modules["gputrace"].shutdown()
            else:
                assert "gputrace" not in sys.modules

        def echo(requests, replies):
            leave()
            replies.put(repr(requests.get()))
            leave()

        if __name__ == "__main__":
            import gputrace
            if {how!r} == "no bootstrap":
                del os.environ["PYTHONPATH"]
            context = multiprocessing.get_context("spawn")
            requests, replies = context.Queue(), context.SimpleQueue()
            requests.put(("x", [1]))
            context.Process(target=echo, args=(requests, replies)).start()
            gputrace.trace(print)(replies.get())
            with context.Pool(1, leave) as pool:
                print(pool.map(abs, [-1, -2]), pool.apply(leave))
    """)
    assert done.stdout == "('x', [1])\n[1, 2] None\n" and "Traceback" not in done.said
    assert [(task.action, task.queue_ns) for task in done.tasks] == [("print", None)]


@pytest.mark.full
def test_a_data_loaders_queues_are_ignored_and_tensors_are_still_shared(traced):
    pytest.importorskip("torch")
    done = traced("""
        import torch, torch.multiprocessing

        def fill(queue):
            queue.get().fill_(7)

        net = torch.nn.Identity()
        print([net(batch).tolist() for batch in torch.utils.data.DataLoader(range(4), 2, num_workers=1)])
        queue, tensor = torch.multiprocessing.Queue(), torch.zeros(1).share_memory_()
        worker = torch.multiprocessing.Process(target=fill, args=(queue,))
        worker.start(), queue.put(tensor), worker.join()
        print(tensor.item())
    """)
    assert done.stdout == "[[0, 1], [2, 3]]\n7.0\n"
    assert [(task.model, task.queue_ns) for task in done.tasks] == [("Identity", None)] * 2
