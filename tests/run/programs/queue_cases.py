"""The wait in each kind of queue, through consumers of many shapes."""

import asyncio
import copy
import gc
import inspect
import io
import logging.handlers
import queue
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

from consumers import Request, consumed, embed, filled, rerank

import gputrace
from gputrace.testing import capture

from support.hooked_cases import tasks_of

MS = 1_000_000


def case_every_kind_of_queue_gives_back_the_same_item_and_its_wait():
    class Mine(queue.Queue):
        def _get(self):
            return self.queue.pop()

    for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue, queue.SimpleQueue, Mine, asyncio.Queue):
        request = Request(1)
        inbox = filled([request], kind)
        time.sleep(0.01)
        with capture() as records:
            assert embed(inbox.get_nowait())[0] is request
        (task,) = tasks_of(records)
        assert task.queue_ns >= 10 * MS and task.prepare_ns is not None and not task.queue_inferred, (kind, task)


def case_queues_look_and_fail_as_they_did():
    assert inspect.iscoroutinefunction(asyncio.Queue().get) and inspect.iscoroutinefunction(asyncio.Queue.get)
    assert repr(queue.SimpleQueue) == "<class 'queue.SimpleQueue'>" and queue.SimpleQueue[int]
    assert copy.deepcopy(filled([1], asyncio.Queue)).get_nowait() == 1
    full = queue.Queue(1)
    full.put(item="first", timeout=1)
    for call, error in ((lambda: full.put_nowait(2), queue.Full), (queue.SimpleQueue().get_nowait, queue.Empty)):
        try:
            call()
        except error:
            continue
        raise AssertionError(error)


def case_one_object_put_twice_has_two_waits():
    inbox = filled(["same"])
    time.sleep(0.02)
    inbox.put("same")
    first, second = tasks_of(consumed(lambda: [embed(inbox.get()) for _ in range(2)]))
    assert second.start_ns - first.start_ns >= 20 * MS


def case_the_producer_may_be_the_last_stage_of_its_pipeline():
    first, second = queue.Queue(), queue.Queue()

    def produce_and_finish():
        threading.Thread(target=lambda: [second.put([embed(first.get())]) for _ in range(3)]).start()
        for number in range(3):
            first.put(number)
            rerank(len(second.get()))

    assert [bool(task.queue_ns) for task in tasks_of(consumed(produce_and_finish), model="rerank")] == [True] * 3


def case_an_item_that_is_put_back_keeps_its_first_stamp():
    inbox = filled([Request(1)])
    time.sleep(0.02)
    (task,) = tasks_of(consumed(lambda: (inbox.put(inbox.get()), embed(inbox.get()))))
    assert task.queue_ns >= 20 * MS


def case_each_stage_of_a_pipeline_has_its_own_wait_and_results_are_no_tasks():
    first, second, results = filled(map(Request, range(5))), queue.Queue(), queue.Queue()

    def stage(source, model, sink):
        for _ in range(5):
            request = source.get()
            model(request.number + 0.5)
            sink.put(request)

    with capture() as records:
        threading.Thread(target=stage, args=(first, embed, second)).start()
        threading.Thread(target=stage, args=(second, rerank, results)).start()
        consumer = threading.Thread(target=lambda: [results.get() for _ in range(5)])
        consumer.start()
        consumer.join()
    assert sorted(task.model for task in tasks_of(records) if task.queue_ns) == ["embed"] * 5 + ["rerank"] * 5
    assert len(records) == 10


def case_results_that_come_back_are_not_the_next_work_of_whoever_asked():
    inbox, results = queue.Queue(), queue.Queue()

    def ask():
        threading.Thread(target=lambda: [results.put([embed(inbox.get())]) for _ in range(3)]).start()
        for number in range(3):
            inbox.put(Request(number))
        rerank(len([results.get() for _ in range(3)]))

    assert [task.queue_ns for task in tasks_of(consumed(ask), model="rerank")] == [None]


def case_a_pool_of_connections_is_neither_a_wait_nor_a_batch():
    connections = filled([io.BytesIO(), io.BytesIO()])
    inbox = filled(map(Request, range(4)))

    def consume():
        for _ in range(4):
            request, connection = inbox.get(), connections.get()
            embed(request.number + 0.5)
            connections.put(connection)
        for _ in range(4):
            connection = connections.get()
            rerank(connection)
            connections.put(connection)

    records = consumed(consume)
    assert [bool(task.queue_ns) for task in tasks_of(records, model="embed")] == [True] * 4
    assert [task.queue_ns for task in tasks_of(records, model="rerank")] == [None] * 4


def case_several_consumers_of_a_queue_are_a_pool():
    inbox, both = filled(map(Request, range(4))), threading.Barrier(2)

    def consume():
        inbox.get(), both.wait(), embed(inbox.get())

    pools = [task.pool for task in tasks_of(consumed(consume, threads=2))]
    assert len(pools) == 2 and pools[0] and pools[0] == pools[1]
    assert tasks_of(consumed(lambda: embed(filled([1]).get())))[0].pool is None


def case_a_worker_loop_in_a_pool_leaves_the_blame_to_its_work():
    inbox = filled([Request(1), Request(2)])
    slow = gputrace.trace(model="slow")(lambda request: time.sleep(0.2))
    with capture() as records, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (slow(inbox.get()), embed(inbox.get()))).result()
    (waiter,) = tasks_of(records, model="embed")
    assert (waiter.blocker_model, waiter.parent_span_id) == ("slow", None)
    assert tasks_of(records, model=None)[0].holds_executor is False


def case_a_program_that_traces_its_own_queue_is_not_counted_twice():
    phases = gputrace.phases(model="own", key=lambda request: request.number)
    inbox = queue.Queue()

    def consume():
        inbox.put((gputrace.enqueue(model="own"), 1))
        with inbox.get()[0].exec():
            pass
        phases.enqueue(lambda request: inbox.put(request))(Request(1))
        phases.exec(lambda request: None)(inbox.get())
        embed()

    records = consumed(consume)
    assert len(tasks_of(records, model="own")) == 2 and tasks_of(records, model="embed")[0].queue_ns is None


def case_the_producers_span_is_the_parent():
    inbox = queue.Queue()
    with capture() as outer, gputrace.trace(model="handler"):
        inbox.put(Request(1))
        (task,) = tasks_of(consumed(lambda: embed(inbox.get())))
    assert task.parent_span_id == tasks_of(outer, model="handler")[0].span_id


def case_asyncio_consumers_keep_their_own_items_through_wait_for_and_to_thread():
    def infer(rows):
        return rows

    async def batcher(inbox, size, run):
        batch = [await inbox.get()]
        while len(batch) < size:
            batch.append(await asyncio.wait_for(inbox.get(), 30))
        await run([request.number + 0.5 for request in batch])

    async def direct(rows):
        embed(rows)

    async def main():
        inboxes = asyncio.Queue(), asyncio.Queue()
        threaded = batcher(inboxes[1], 2, lambda rows: asyncio.to_thread(infer, rows))
        both = asyncio.gather(batcher(inboxes[0], 3, direct), threaded)
        for number in range(5):
            await inboxes[number % 2].put(Request(number))
            await asyncio.sleep(0)
        await both

    with capture() as records:
        asyncio.run(main())
    assert [task.batch_size for task in tasks_of(records, action="embed")] == [3] * 3
    assert [(task.batch_size, task.pool) for task in tasks_of(records, action="infer")] == [(2, None)] * 2


def case_an_item_handed_to_a_new_asyncio_task_is_found_there():
    @gputrace.trace
    async def handle(request):
        await asyncio.sleep(0)

    async def main():
        inbox = filled(map(Request, range(3)), asyncio.Queue)
        await asyncio.gather(*[asyncio.create_task(handle(await inbox.get())) for _ in range(3)])

    with capture() as records:
        asyncio.run(main())
    assert [(bool(task.queue_ns), task.batch_size) for task in tasks_of(records)] == [(True, None)] * 3


def case_nothing_of_the_programs_is_kept_alive():
    request = Request(1)
    inbox = filled([(request, request.future)])
    watched = [weakref.ref(thing) for thing in (request, request.future, inbox)]
    consumed(inbox.get)
    del request, inbox
    assert [thing() for thing in watched] == [None] * 3


def case_queues_that_lead_to_no_work_record_nothing_and_hold_no_memory():
    inbox, logger = queue.Queue(), logging.Logger("quiet")
    logger.addHandler(logging.handlers.QueueHandler(inbox))
    cleared, kept, growth = queue.Queue(), [(n,) for n in range(12_000)], []

    def churn(items):
        for item in items:
            inbox.put(item), inbox.get()
            cleared.put(item), cleared.queue.clear()
        for _ in range(200):
            logger.error("line"), inbox.get()
            filled([1]).get()

    def consume():
        churn(kept[:5000])
        tracemalloc.start()
        churn(kept[5000:])
        gc.collect()
        growth.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()

    assert not consumed(consume) and growth[0] < 300_000, growth
