"""Work that stays open for long, and must not be reported as stuck."""

import ctypes
import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gputrace

from support.stuck_scenes import summary
from support.waiting import wait_until


def test_only_the_hung_call_is_stuck_among_long_work_that_makes_progress(scene):
    scene.configure("1s", instrument="futures,queues")

    def steps():
        while not scene.over.wait(0.02):
            yield

    def marks():
        with gputrace.trace(model="marks") as task:
            for _ in steps():
                for _ in range(50):  # soon beyond the marks that a task keeps
                    task.mark("row")

    def tokens():
        with gputrace.trace(model="tokens") as task:
            for _ in steps():
                task.token()

    def engine():
        task = gputrace.enqueue(model="prefill")
        for _ in steps():
            with gputrace.iteration([task]):
                pass
        task.complete()

    def nested(scope):
        with scope:
            for _ in steps():
                with gputrace.trace(model="inner"):
                    pass

    def coordinator():
        with gputrace.trace(model="coordinator") as task, ThreadPoolExecutor(1) as pool:
            for _ in steps():
                pool.submit(gputrace.trace(model="part", parent=task)(lambda: None)).result()

    def consume(work):
        for item in iter(work.get, None):
            gputrace.trace(model="item")(len)(item)
            time.sleep(0.03)

    def produce(work):
        for _ in steps():
            gputrace.current_task().mark("put")
            work.put([1])
        work.put(None)

    def generator():
        list(gputrace.trace(model="generator")(steps)())

    for work in marks, tokens, engine, coordinator, generator:
        scene.start(work)
    for scope in gputrace.trace(model="outer"), gputrace.group(model="group"), gputrace.step(model="step"):
        scene.start(lambda scope=scope: nested(scope))
    items = queue.Queue()
    with ThreadPoolExecutor(3) as consumers:
        consumers.submit(items.get)
        consumers.submit(consume, work := queue.Queue())
        consumers.submit(produce, work)
        scene.start(gputrace.trace(model="hung")(scene.hang))
        try:
            wait_until(lambda: time.sleep(0.1) or len({record.end_ns for record in scene.open_spans()}) >= 2)
        finally:
            stuck = scene.ever_stuck()
            scene.over.set()
            items.put(None)
    assert stuck == {"hung"}


def test_work_is_not_stuck_because_the_whole_process_was_held_up_even_beside_a_hung_call(scene):
    scene.configure("1s")
    scene.start(gputrace.trace(model="hung")(scene.hang))
    with gputrace.trace(model="moving") as task:
        wait_until(lambda: task.mark("alive") or scene.ever_stuck())
        ctypes.PyDLL(None).usleep(1_200_000)  # with the GIL held, as in a long collection
        time.sleep(0.02)  # so that the writer looks before this thread's next mark
        task.mark("alive")
    gputrace.shutdown()

    assert scene.ever_stuck() == {"hung"}


def test_work_that_always_takes_long_is_stuck_only_the_first_time_or_when_it_takes_far_longer(scene):
    scene.configure("60ms")
    ends_ns = []
    for _ in range(3):
        with gputrace.trace(model="render", action="draw"):
            time.sleep(0.25)
            wait_until(scene.ever_stuck)
        ends_ns.append(time.time_ns())
    scene.start(gputrace.trace(model="render", action="draw")(scene.hang))
    [later, *_] = wait_until(lambda: [it for it in scene.open_spans() if it.stuck_on and it.start_ns > ends_ns[0]])
    assert later.total_ns > 500_000_000


def test_only_the_hung_call_is_stuck_among_background_loops_and_lines_that_move(scene):
    scene.configure("1s", instrument="futures")
    batches, lock = queue.Queue(1), threading.Lock()

    def heartbeat():
        while not scene.over.wait(0.02):
            pass

    def produce():
        for batch in range(2):
            batches.put(batch)

    def generate():
        with gputrace.group(model="request"), lock, gputrace.trace(model="generate") as task:
            while not scene.over.wait(0.02):
                task.token()

    def engine():
        running, preempted = gputrace.enqueue(model="llm"), gputrace.enqueue(model="llm")
        with gputrace.iteration([running, preempted]):
            pass
        while not scene.over.wait(0.02):
            with gputrace.iteration([running]):
                running.token()

    for work in generate, generate, engine:
        scene.start(work)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(heartbeat), pool.submit(produce)
        time.sleep(0.2)  # so that they have been silent for longer than the hung call
        scene.start(gputrace.trace(model="hung")(scene.hang))
        try:
            wait_until(lambda: "hung" in scene.ever_stuck())
        finally:
            stuck = scene.ever_stuck()
            scene.over.set()
            batches.get()
    assert stuck == {"hung"}


def test_a_backlog_for_a_pool_of_processes_is_not_stuck_and_is_counted_behind_a_hung_worker(python):
    source = """
        import concurrent.futures, glob, json, multiprocessing, os, time, gputrace
        from gputrace.readers.recording import Recording
        from support.waiting import wait_until

        def hang():
            time.sleep(600)

        gputrace.configure(export="file:out", stuck_after="600ms", flush_interval="40ms", instrument="futures")
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        calls = [pool.submit(time.sleep, 0.02) for _ in range(50)] + [pool.submit(hang)]
        [pool.submit(int) for _ in range(20)]
        calls[-2].result()
        wait_until(lambda: any("stuck_on" in open(path).read() for path in glob.glob("out/*")))
        has_both = lambda rows: [row["action"] for row in rows] == ["hang", "int"] and rows
        rows = wait_until(lambda: has_both(gputrace.report("out").to_dict()["open"]))
        print(json.dumps([rows, list({it.action for it in Recording(["out"]) if it.stuck_on})]), flush=True)
        for process in *multiprocessing.active_children(), multiprocessing.current_process():
            os.kill(process.pid, 9)
    """
    rows, ever_stuck = json.loads(python(source, status=-9).stdout)
    assert ever_stuck == ["hang"]
    assert [(row["action"], row["stuck_on"]) for row in rows] == [("hang", "host"), ("int", None)]
    assert rows[1]["count"] >= 17  # the rest are in the pool's pipe


@pytest.mark.full
def test_a_training_loop_is_stuck_only_while_its_thread_is_still_in_it(python):
    pytest.importorskip("torch")
    source = """
        import json, os, queue, threading, time, torch, gputrace
        from gputrace.readers.recording import Recording
        from support.waiting import wait_until

        gputrace.configure(export="file:out", stuck_after="1s", flush_interval="40ms", instrument="auto")
        never, trained = threading.Event(), threading.Semaphore(0)

        def train(batches=None):
            model = torch.nn.Linear(2, 1)
            optimiser = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(4):
                if step == 3:
                    trained.release()
                    batches and batches.get()
                model(torch.ones(2)).sum().backward()
                optimiser.step()
            return model

        def then_serves():
            train()(torch.ones(2))
            while True:
                never.wait(1)

        def takes_jobs():
            jobs = queue.Queue()
            jobs.put(None)
            while True:
                train(jobs.get())

        def between_epochs():
            for _ in range(2):
                train()
                never.wait()

        for work in then_serves, takes_jobs, between_epochs, lambda: train(queue.Queue()):
            threading.Thread(target=work, daemon=True).start()
            trained.acquire()
        since_ns = time.time_ns()
        late = lambda: [it for it in Recording(["out"]) if it.stuck_on and it.end_ns > since_ns]
        places = lambda: {it.open_where.split()[-1] for it in late()}
        gputrace.flush()
        print(json.dumps(sorted(wait_until(lambda: {"train", "between_epochs"} <= places() and places()))), flush=True)
        os._exit(0)
    """
    assert json.loads(python(source).stdout) == ["between_epochs", "train"]


def test_with_stuck_after_off_nothing_is_reported_until_it_is_turned_on(scene):
    scene.configure("off")
    with gputrace.trace(model="slow"):
        time.sleep(0.3)
        turned_on_ns = time.time_ns()
        scene.configure("50ms")
        assert wait_until(scene.open_spans)[0].end_ns > turned_on_ns


def test_a_stream_that_finishes_nothing_is_told_from_one_that_is_only_far_behind(python):
    source = """
        import json, os, threading, gputrace
        from support import simulated_cuda
        from support.waiting import wait_until

        def open_rows():
            gputrace.flush(0.01)
            return gputrace.report("out").to_dict()["open"]

        stream = simulated_cuda.load().stream()
        gputrace.configure(export="file:out", stuck_after="400ms", flush_interval="40ms")
        for model, seconds in [("behind", 0.02)] * 40 + [("hung", 600), ("next", 0.001), ("next", 0.001)]:
            with gputrace.trace(model=model, stream=stream):
                stream.launch(seconds)
        threading.Thread(target=gputrace.trace(model="waits", stream=False)(lambda: stream.synchronize())).start()
        wait_until(lambda: gputrace.stats()["exported"] == 40)
        has_all = lambda rows: [row["model"] for row in rows] == ["hung", "waits", "next"] and rows
        print(json.dumps(wait_until(lambda: has_all(open_rows()))), flush=True)
        os.kill(os.getpid(), 9)
    """
    rows = json.loads(python(source, status=-9).stdout)
    assert summary(rows) == [
        ("hung", "gpu", 1, "device"),
        ("waits", "exec", 1, "device"),
        ("next", "gpu_wait", 2, None),
    ]
