"""Work that is reported while it is still open."""

import asyncio
import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gputrace

from support.scraping import scrape
from support.servers import free_ports
from support.stuck_scenes import Scene, function_of, summary
from support.waiting import wait_until


def with_functions(rows):
    return [(*brief, function_of(row)) for brief, row in zip(summary(rows), rows, strict=True)]


def fields(*names):
    return lambda rows: [tuple(row[name] for name in names) for row in rows]


def test_a_hung_call_is_reported_with_its_line_whatever_the_sample_rate_and_withdrawn_when_it_ends(scene):
    port = free_ports(1)[0]
    scene.configure(sample_rate=0, instrument="futures", metrics=f"prometheus:{port}")
    load = gputrace.trace(model="loader")(lambda: scene.hang())
    waiting = [gputrace.enqueue(model="embed") for _ in range(19)]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(load)
        try:
            expected = [("loader", "exec", 1, "host", "hang"), ("embed", "queue", 19, None, None)]
            stuck, _ = scene.expect(expected, with_functions)
            gauge = wait_until(lambda: (page := scrape(port)).sum("stuck_tasks", model="loader") and page)
        finally:
            scene.over.set()
    assert stuck["where"] == f"stuck_scenes.py:{Scene.hang.__code__.co_firstlineno + 1} in hang"
    assert any(frame.startswith(__file__) and "<lambda>" in frame for frame in stuck["stack"])
    assert stuck["age_ns"] >= stuck["silence_ns"] >= 100_000_000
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
            expected = [("task", "embed", 1, "host"), ("item", None, 5, None), ("task", "embed", 7, None)]
            scene.expect(expected, fields("kind", "model", "count", "stuck_on"))
            wait_until(lambda: scrape(port).sum("queue_depth", model="embed") == 7)
        finally:
            scene.over.set()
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
    assert len(reports) <= 4 + (time.monotonic() - began) // 15
    assert {(each.trace_id, each.parent_span_id) for each in reports} == {(task.trace_id, task.span_id)}
    assert withdrawal.open_count == 0


def test_those_that_wait_for_the_lock_of_a_hung_call_are_only_counted(scene):
    scene.configure()
    lock = threading.Lock()

    @gputrace.trace(model="cache")
    def update():
        with lock:
            scene.hang()

    for _ in range(4):
        scene.start(update)
    scene.expect([("cache", "exec", 1, "host", "hang"), ("cache", "queue", 3, None, "update")], with_functions)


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
            scene.expect([("host", "outer")], lambda rows: [(row["stuck_on"], function_of(row)) for row in rows[:1]])
        finally:
            wait_until(lambda: inner)[0].cancel()


@pytest.mark.parametrize("phase", ["queue", "prepare", "async"])
def test_a_task_that_nothing_runs_or_completes_is_stuck_in_that_phase(scene, phase):
    scene.configure()
    task = gputrace.enqueue(model="lost")
    if phase != "queue":
        task.dequeue()
    if phase == "async":
        with task.exec(hold=True):
            pass
    scene.expect([("lost", phase, 1, "host")])


def test_a_hung_batch_counts_its_members(scene):
    scene.configure()
    with gputrace.batch([gputrace.enqueue(model="embed") for _ in range(8)]):
        scene.expect([("embed", "exec", 8, "host")])


def test_generations_wait_behind_a_hung_iteration(scene):
    scene.configure()
    with gputrace.iteration([gputrace.enqueue(model="llm") for _ in range(3)]):
        scene.expect([("iteration", 1, "host"), ("task", 3, None)], fields("kind", "count", "stuck_on"))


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

    def stuck_and_models(rows):
        return summary([row for row in rows if row["stuck_on"]]), {row["model"] for row in rows}

    async def main():
        generation = gputrace.enqueue(model="llm")
        reported = asyncio.to_thread(scene.expect, ([("fetch", "exec", 1, "host")], {"fetch"}), stuck_and_models)
        tasks = [asyncio.create_task(fetch(None)), asyncio.create_task(reported)]
        while not tasks[1].done():
            tasks.append(asyncio.create_task(fetch(0.11)))
            with gputrace.iteration([generation]):
                generation.token()
            await asyncio.sleep(0.02)
        tasks[1].result()

    asyncio.run(main())


def test_coroutines_on_a_blocked_loop_wait_behind_the_one_that_blocks_it(scene):
    scene.configure()

    @gputrace.trace(model="fetch")
    async def fetch(blocks):
        scene.hang() if blocks else await asyncio.sleep(0.001)

    async def main():
        await asyncio.gather(*map(fetch, [False, False, True]))

    scene.start(lambda: asyncio.run(main()))
    scene.expect([("fetch", "exec", 1, "host"), ("fetch", "queue", 2, None)])


@pytest.mark.parametrize("is_engine", [False, True])
def test_work_whose_worker_hangs_between_tasks_has_that_line(scene, is_engine):
    scene.configure()

    def work():
        first = gputrace.enqueue(model="m")
        with gputrace.iteration([first]) if is_engine else first.exec():
            _second = is_engine or gputrace.enqueue(model="m")
        scene.hang()

    scene.start(work)
    [row] = scene.expect([("m", "exec" if is_engine else "queue", 1, "host", "hang")], with_functions)
    assert any(frame.endswith(" in work") for frame in row["stack"])


def test_a_pool_task_whose_reply_never_comes_is_stuck_once_it_keeps_others_waiting(scene):
    scene.configure(instrument="futures")
    replies = queue.Queue()

    def ask():
        return replies.get()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask), pool.submit(int)
        try:
            scene.expect([("ask", "host"), ("int", None)], fields("action", "stuck_on"))
        finally:
            replies.put(None)


def test_a_step_is_stuck_in_its_own_code(scene):
    scene.configure()

    def train():
        with gputrace.step(model="net"):
            scene.hang()

    scene.start(train)
    [row] = scene.expect([("net", "exec", 1, "host", "hang")], with_functions)
    assert (row["kind"], row["action"]) == ("step", "train")
