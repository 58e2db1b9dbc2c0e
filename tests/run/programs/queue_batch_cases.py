"""Which of the items that a consumer took belong to a call."""

import queue
import threading
from concurrent.futures import Future

from consumers import Request, consumed, embed, filled, rerank

import gputrace

from support.hooked_cases import tasks_of

MS = 1_000_000


def case_a_list_of_items_is_a_batch_by_identity():
    inbox = filled(map(Request, range(3)))
    records = consumed(lambda: embed([inbox.get() for _ in range(3)]))
    assert [(task.batch_size, task.queue_inferred) for task in tasks_of(records)] == [(3, None)] * 3
    assert [record.kind for record in records].count("batch") == 1


def case_items_that_are_not_arguments_are_inferred():
    inbox = filled([{"n": n} for n in range(4)])
    records = consumed(lambda: (embed(sum(inbox.get()["n"] for _ in range(4)) + 0.5), rerank()))
    assert [task.queue_inferred for task in tasks_of(records, model="embed")] == [True] * 4
    assert [task.queue_ns for task in tasks_of(records, model="rerank")] == [None]


def case_a_with_block_takes_the_wait_too():
    inbox = filled(map(Request, range(2)))

    def consume():
        batch = [inbox.get(), inbox.get()]
        with gputrace.trace(model="block") as task:
            task.set(rows=len(batch))

    assert [(t.action, t.attributes["rows"]) for t in tasks_of(consumed(consume))] == [("consume", 2)] * 2


def case_sentinels_are_not_tasks():
    for sentinel in (None, "STOP", object(), StopIteration):
        inbox = filled([Request(1), Request(2), sentinel])
        records = consumed(lambda inbox=inbox: ([inbox.get() for _ in range(3)], embed()))
        assert len(tasks_of(records)) == 2, sentinel


def case_items_that_led_to_no_work_are_not_tasks():
    kept = [Request(n) for n in range(6)]

    def answered(request, inbox):
        request.future.set_result("from the cache")

    ways = ((kept, answered), (map(Request, range(6)), lambda *_: None), (range(6), lambda _, q: q.task_done()))
    for items, skip in ways:
        inbox = filled(items)

        def consume(inbox=inbox, skip=skip):
            for number in range(6):
                item = inbox.get()
                embed() if number % 3 == 2 else skip(item, inbox)

        assert [task.batch_size for task in tasks_of(consumed(consume))] == [None, None], skip


def batch_sizes(items, work):
    """Of the tasks of a consumer that takes all the items and then does this."""
    inbox = filled(items)
    return [task.batch_size for task in tasks_of(consumed(lambda: work([inbox.get() for _ in items])))]


def case_a_sentinel_of_the_same_type_as_the_requests_is_no_task():
    for items in (["a", "b", "STOP"], [1, 2, -1], [(1, "a"), (2, "b"), (None, None)]):
        assert batch_sizes(items, lambda batch: embed()) == [2, 2], items
    assert batch_sizes(["go", "stop"], lambda batch: embed([word.upper() for word in batch])) == [2, 2]


def case_plain_items_among_others_are_tasks_unless_the_rows_say_otherwise():
    assert batch_sizes([1, "two", (3,), {"n": 4}], lambda batch: embed()) == [4] * 4
    assert batch_sizes([(1,), "two"], lambda batch: embed([[item] for item in batch])) == [2, 2]
    assert batch_sizes(["tick", (1,), (2,)], lambda batch: embed([0.5, 1.5])) == [2, 2]


def case_a_small_number_that_is_an_argument_by_chance_does_not_split_a_batch():
    assert batch_sizes(range(4), lambda batch: embed([n + 1 for n in batch])) == [4] * 4
    assert batch_sizes(range(4), lambda batch: embed([n + 0.5 for n in batch], 3)) == [4] * 4
    assert batch_sizes(range(4), lambda batch: [embed(n) for n in batch]) == [None] * 4


def case_a_text_inside_a_models_name_does_not_split_a_batch():
    assert batch_sizes([(1, "bed"), (2, "chair")], lambda batch: embed()) == [2, 2]


def case_a_batch_may_have_thousands_of_items():
    assert batch_sizes(range(1500), embed) == [1500] * 1500


def case_items_that_were_read_and_freed_are_still_the_batch():
    inbox = filled(Request(n, future=None) for n in range(3))

    def consume():
        total = 0.5
        for _ in range(3):
            request = inbox.get()
            total += request.number
        embed(total)

    assert [task.batch_size for task in tasks_of(consumed(consume))] == [3] * 3


def case_a_batch_may_come_from_two_queues():
    inboxes = filled([{"n": 1}]), filled([{"n": 2}])
    assert len(tasks_of(consumed(lambda: embed(len([inbox.get() for inbox in inboxes]))))) == 2


def case_equal_items_are_served_oldest_first():
    inbox = filled(["same"] * 3)
    tasks = tasks_of(consumed(lambda: [embed(item) for item in [inbox.get() for _ in range(3)]]))
    assert sorted(tasks, key=lambda task: task.start_ns) == sorted(tasks, key=lambda task: task.exec_start_ns)


def case_a_batch_collected_with_timeouts_is_whole():
    inbox = filled([(0, Future())])

    def consume():
        batch = [inbox.get()]
        threading.Timer(0.3, inbox.put, [(1, Future())]).start()
        while len(batch) < 2:
            try:
                batch.append(inbox.get(timeout=0.05))
            except queue.Empty:
                continue
        embed()

    first, second = tasks_of(consumed(consume))
    assert first.prepare_ns >= 300 * MS and first.batch_size == second.batch_size == 2


def case_a_batch_split_by_model_gives_each_model_its_own():
    for convert in (lambda request: request, lambda request: request.number + 0.5):
        inbox = filled([Request(n, "rerank" if n % 3 == 0 else "embed") for n in range(7)])

        def consume(inbox=inbox, convert=convert):
            batch = [inbox.get() for _ in range(7)]
            for model in (embed, rerank):
                model([convert(request) for request in batch if request.model == model.__name__])

        records = consumed(consume)
        assert [len(tasks_of(records, model=model)) for model in ("embed", "rerank")] == [4, 3]
        assert all(task.queue_ns for task in tasks_of(records))


def case_items_taken_together_and_run_one_by_one_are_not_a_batch():
    inbox = filled([(Request(n), Future()) for n in range(3)])
    records = consumed(lambda: [embed([request]) for request, _ in [inbox.get() for _ in range(3)]])
    assert [(task.batch_size, bool(task.queue_ns)) for task in tasks_of(records)] == [(None, True)] * 3


def case_a_consumer_that_divides_its_batches_is_learnt_from_the_first():
    inbox = filled(range(1000, 1008))

    def consume():
        for model in (embed, rerank):
            taken = [inbox.get() + 0.5 for _ in range(4)]
            model(taken[:2]), model(taken[2:])

    assert [task.batch_size for task in tasks_of(consumed(consume), model="rerank")] == [2] * 4
