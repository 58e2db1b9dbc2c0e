"""Work that is reported while it is open, and work that must not be."""

import asyncio
import contextlib
import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gputrace
from gputrace.readers.recording import NothingRecorded, Recording

from support.scraping import scrape
from support.servers import free_ports
from support.waiting import wait_until


class Scene:
    def __init__(self, directory):
        self.directory, self.over, self._threads = directory, threading.Event(), []

    def configure(self, stuck_after="100ms", **settings):
        settings = {"export": f"file:{self.directory}", "flush_interval": "40ms"} | settings
        gputrace.configure(stuck_after=stuck_after, **settings)

    def start(self, work):
        self._threads.append(threading.Thread(target=work))
        self._threads[-1].start()

    def hang(self):
        self.over.wait()

    def end(self):
        self.over.set()
        for thread in self._threads:
            thread.join()

    def open_spans(self):
        with contextlib.suppress(NothingRecorded):
            return [record for record in Recording([self.directory]) if record.kind == "open"]
        return []

    def report(self):
        return gputrace.report(self.directory).to_dict()

    def open_rows(self, count=1):
        """The report's rows, once it has this many."""
        wait_until(self.open_spans)
        return wait_until(lambda: len(rows := self.report()["open"]) >= count and rows)

    def ever_stuck(self):
        return {record.model for record in self.open_spans() if record.stuck_on}


@pytest.fixture
def scene(tmp_path, warnings_logged):
    yield (scene := Scene(tmp_path / "out"))
    scene.end()


def summary(rows):
    return [(row["model"], row["phase"], row["count"], row["stuck_on"]) for row in rows]


def test_a_hung_call_is_reported_with_its_line_whatever_the_sample_rate_and_withdrawn_when_it_ends(scene):
    port = free_ports(1)[0]
    scene.configure(sample_rate=0, instrument="futures", metrics=f"prometheus:{port}")
    load = gputrace.trace(model="loader")(lambda: scene.hang())
    waiting = [gputrace.enqueue(model="embed") for _ in range(19)]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(load)
        try:
            stuck, behind = scene.open_rows(2)
            gauge = wait_until(lambda: (page := scrape(port)).sum("stuck_tasks") and page)
        finally:
            scene.over.set()
    assert summary([stuck, behind]) == [("loader", "exec", 1, "host"), ("embed", "queue", 19, None)]
    assert stuck["where"] == f"test_stuck.py:{Scene.hang.__code__.co_firstlineno + 1} in hang"
    assert any(frame.startswith(__file__) and "<lambda>" in frame for frame in stuck["stack"])
    assert stuck["age_ns"] >= stuck["silence_ns"] >= 100_000_000
    assert behind["where"] is None
    assert gauge.sum("stuck_tasks") == gauge.sum("stuck_tasks", model="loader") == 1

    for task in waiting:
        task.cancel()
    gputrace.shutdown()
    assert scene.report()["open"] == []


def test_what_waits_in_a_pool_or_a_plain_queue_is_counted_though_it_has_no_span_yet(scene):
    port = free_ports(1)[0]
    scene.configure(instrument="auto", metrics=f"prometheus:{port}")
    items, embed = queue.Queue(), gputrace.trace(model="embed")(lambda item: item and scene.hang())

    def consume():
        while (item := items.get()) is not None:
            embed(item[0])

    for item in [[False], [True], *([False] for _ in range(5)), None]:
        items.put(item)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(consume)
        calls = [pool.submit(embed, False) for _ in range(8)]
        calls[0].cancel()
        try:
            stuck, *waiting = scene.open_rows(3)
            wait_until(lambda: scrape(port).sum("queue_depth", model="embed") == 7)
        finally:
            scene.over.set()
    assert (stuck["model"], stuck["stuck_on"]) == ("embed", "host")
    assert [(row["kind"], row["model"], row["count"]) for row in waiting] == [("item", None, 5), ("task", "embed", 7)]
    wait_until(lambda: scrape(port).sum("queue_depth", model="embed") == 0)


def test_a_task_that_ends_later_counts_once_and_few_reports_are_sent(scene):
    scene.configure("20ms")
    began = time.monotonic()
    with gputrace.trace(model="slow"):
        wait_until(lambda: len(scene.open_spans()) >= 3 and time.monotonic() > began + 0.5)
    gputrace.shutdown()
    report, [task] = scene.report(), gputrace.load(scene.directory)
    assert (report["tasks"], report["open"]) == (1, [])
    *reports, withdrawal = scene.open_spans()
    assert len(reports) <= 4
    assert {(each.trace_id, each.parent_span_id) for each in reports} == {(task.trace_id, task.span_id)}
    assert withdrawal.open_count == 0


def test_only_the_hung_call_is_stuck_among_long_work_that_makes_progress(scene):
    scene.configure("400ms", instrument="futures,queues")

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
            wait_until(lambda: len({record.end_ns for record in scene.open_spans()}) >= 2)
        finally:
            stuck = scene.ever_stuck()
            scene.over.set()
            items.put(None)
    assert stuck == {"hung"}


def test_work_that_always_takes_long_is_stuck_only_the_first_time_or_when_it_takes_far_longer(scene):
    scene.configure("60ms")
    ends_ns = []
    for _ in range(3):
        with gputrace.trace(model="render", action="draw"):
            time.sleep(0.25)
        ends_ns.append(time.time_ns())
    scene.start(gputrace.trace(model="render", action="draw")(scene.hang))
    [later, *_] = wait_until(lambda: [it for it in scene.open_spans() if it.stuck_on and it.start_ns > ends_ns[0]])
    assert later.start_ns > ends_ns[-1]
    assert later.total_ns > 500_000_000


def test_those_that_wait_for_the_lock_of_a_hung_call_are_only_counted(scene):
    scene.configure()
    lock = threading.Lock()

    @gputrace.trace(model="cache")
    def update():
        with lock:
            scene.hang()

    for _ in range(4):
        scene.start(update)
    rows = wait_until(lambda: sum(row["count"] for row in scene.open_rows()) == 4 and scene.open_rows())
    assert summary(rows) == [("cache", "exec", 1, "host"), ("cache", "queue", 3, None)]
    assert [row["where"].split()[-1] for row in rows] == ["hang", "update"]


def test_a_pool_task_that_waits_for_its_own_worker_is_stuck(scene):
    scene.configure(instrument="futures")
    inner = []

    def outer():
        inner.append(pool.submit(print))
        with contextlib.suppress(BaseException):
            inner[0].result()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(outer)
        try:
            stuck = scene.open_rows()[0]
        finally:
            inner[0].cancel()
    assert (stuck["stuck_on"], stuck["where"].split()[-1]) == ("host", "outer")


@pytest.mark.parametrize("phase", ["queue", "prepare", "async"])
def test_a_task_that_nothing_runs_or_completes_is_stuck_in_that_phase(scene, phase):
    scene.configure()
    task = gputrace.enqueue(model="lost")
    if phase != "queue":
        task.dequeue()
    if phase == "async":
        with task.exec(hold=True):
            pass
    assert summary(scene.open_rows()) == [("lost", phase, 1, "host")]


def test_a_hung_batch_counts_its_members(scene):
    scene.configure()
    with gputrace.batch([gputrace.enqueue(model="embed") for _ in range(8)]):
        assert summary(scene.open_rows()) == [("embed", "exec", 8, "host")]


def test_generations_wait_behind_a_hung_iteration(scene):
    scene.configure()
    with gputrace.iteration([gputrace.enqueue(model="llm") for _ in range(3)]):
        rows = scene.open_rows(2)
    assert [(row["kind"], row["count"], row["stuck_on"]) for row in rows] == [
        ("iteration", 1, "host"),
        ("task", 3, None),
    ]


def test_a_hung_coroutine_has_its_line_though_other_calls_are_elsewhere(scene):
    scene.configure()

    async def hang():
        await asyncio.sleep(60)

    async def fetch(hangs):
        with gputrace.trace(model="fetch") as task:
            while not hangs:
                task.mark("alive")
                await asyncio.sleep(0.005)
            await hang()

    async def main():
        tasks = [asyncio.create_task(fetch(hangs)) for hangs in (False, True)]
        await asyncio.to_thread(
            wait_until, lambda: any((it.open_where or "").endswith(" in hang") for it in scene.open_spans())
        )
        for task in tasks:
            task.cancel()

    asyncio.run(main())


def test_a_coroutine_that_awaits_for_ever_is_stuck_beside_calls_and_generations_that_move(scene):
    scene.configure("200ms")

    @gputrace.trace(model="fetch")
    async def fetch(seconds):
        await (asyncio.sleep(seconds) if seconds else asyncio.Event().wait())

    async def main():
        generation = gputrace.enqueue(model="llm")
        tasks = [asyncio.create_task(fetch(None)), asyncio.create_task(asyncio.to_thread(scene.open_rows))]
        while not tasks[1].done():
            tasks.append(asyncio.create_task(fetch(0.11)))
            with gputrace.iteration([generation]):
                generation.token()
            await asyncio.sleep(0.02)
        return tasks[1].result()

    assert ("fetch", "exec", 1, "host") in summary(rows := asyncio.run(main()))
    assert {row["model"] for row in rows} == {"fetch"}


def test_coroutines_on_a_blocked_loop_wait_behind_the_one_that_blocks_it(scene):
    scene.configure()

    @gputrace.trace(model="fetch")
    async def fetch(blocks):
        scene.hang() if blocks else await asyncio.sleep(0.001)

    async def main():
        await asyncio.gather(*map(fetch, [False, False, True]))

    scene.start(lambda: asyncio.run(main()))
    assert summary(scene.open_rows(2)) == [("fetch", "exec", 1, "host"), ("fetch", "queue", 2, None)]


@pytest.mark.parametrize("is_engine", [False, True])
def test_work_whose_worker_hangs_between_tasks_has_that_line(scene, is_engine):
    scene.configure()

    def work():
        first = gputrace.enqueue(model="m")
        with gputrace.iteration([first]) if is_engine else first.exec():
            _second = is_engine or gputrace.enqueue(model="m")
        scene.hang()

    scene.start(work)
    [row] = scene.open_rows()
    assert (row["phase"], row["where"].split()[-1]) == ("exec" if is_engine else "queue", "hang")
    assert any(frame.endswith(" in work") for frame in row["stack"])


def test_a_pool_task_whose_reply_never_comes_is_stuck_once_it_keeps_others_waiting(scene):
    scene.configure(instrument="futures")
    replies = queue.Queue()

    def ask():
        return replies.get()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask), pool.submit(int)
        try:
            rows = scene.open_rows(2)
        finally:
            replies.put(None)
    assert [(row["action"], row["stuck_on"]) for row in rows] == [("ask", "host"), ("int", None)]


def test_only_the_hung_call_is_stuck_among_background_loops_and_lines_that_move(scene):
    scene.configure("400ms", instrument="futures")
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
        import concurrent.futures, json, multiprocessing, os, time, gputrace
        from gputrace.readers.recording import Recording
        from support.waiting import wait_until

        def hang():
            time.sleep(60)

        gputrace.configure(export="file:out", stuck_after="300ms", flush_interval="40ms", instrument="futures")
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        calls = [pool.submit(time.sleep, 0.02) for _ in range(30)] + [pool.submit(hang)]
        [pool.submit(int) for _ in range(20)]
        calls[-2].result()
        wait_until(lambda: any(record.kind == "open" for record in Recording(["out"])))
        rows = wait_until(lambda: len(rows := gputrace.report("out").to_dict()["open"]) == 2 and rows)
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


def test_a_step_is_stuck_in_its_own_code(scene):
    scene.configure()

    def train():
        with gputrace.step(model="net"):
            scene.hang()

    scene.start(train)
    [row] = scene.open_rows()
    assert (row["kind"], row["action"], row["where"].split()[-1]) == ("step", "train", "hang")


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
        for model, seconds in [("behind", 0.02)] * 40 + [("hung", 60), ("next", 0.001), ("next", 0.001)]:
            with gputrace.trace(model=model, stream=stream):
                stream.launch(seconds)
        threading.Thread(target=gputrace.trace(model="waits", stream=False)(lambda: stream.synchronize())).start()
        wait_until(lambda: gputrace.stats()["processed"] == 40)
        print(json.dumps(wait_until(lambda: len(rows := open_rows()) == 3 and rows)), flush=True)
        os.kill(os.getpid(), 9)
    """
    rows = json.loads(python(source, status=-9).stdout)
    assert summary(rows) == [
        ("hung", "gpu", 1, "device"),
        ("waits", "exec", 1, "device"),
        ("next", "gpu_wait", 2, None),
    ]
