import asyncio
import contextlib
import queue
import threading
import tracemalloc
import weakref
from collections import deque
from dataclasses import dataclass

import pytest

import gputrace

from support.raw_spans import raw_spans


@dataclass
class Request:
    id: int
    model: str = "embed"


def make_server(hold=True):
    phases = gputrace.phases(model=lambda r: r.model, action="infer", key=lambda r: r.id, size=lambda r: 2, hold=hold)

    class Server:
        inbox = queue.Queue(maxsize=3)

        @phases.enqueue
        def submit(self, request):
            self.inbox.put_nowait(request)

        @phases.dequeue
        def take(self):
            return None if self.inbox.empty() else self.inbox.get()

        @phases.exec(request="requests")
        def run(self, net, requests):
            return net()

        @phases.async_complete
        def reply(self, request): ...

    return Server()


def test_four_decorators_make_one_task(records):
    server = make_server()
    server.submit(Request(1))
    request = server.take()
    assert server.take() is None
    assert server.run(lambda: "output", request) == "output"
    assert records == []
    server.reply(Request(1))
    (task,) = records
    assert (task.name, task.result, task.batch_size) == ("infer embed", "ok", None)
    assert min(task.queue_ns, task.prepare_ns, task.exec_ns, task.async_ns) > 0


def test_a_list_makes_a_batch_and_none_makes_nothing(records):
    server = make_server(hold=False)
    server.submit([Request(1), Request(2)])
    server.run(int, requests=server.take())
    server.run(int, None), server.run(int, []), server.reply(Request(1))
    assert [(r.kind, r.name, r.size) for r in records] == [
        ("batch", "infer embed", 4),
        *[("task", "infer embed", 2)] * 2,
    ]


def test_an_unknown_key_starts_a_task_there(records):
    server = make_server()
    server.run(int, Request(1)), server.reply(Request(1))
    server.reply(Request(2))
    ran, replied = records
    assert (ran.queue_ns, ran.exec_ns > 0, ran.async_ns > 0) == (None, True, True)
    assert (replied.queue_ns, replied.exec_ns, replied.async_ns) == (None, None, replied.total_ns)


def test_enqueueing_a_key_again_abandons_the_older_task(records):
    server = make_server()
    server.submit(Request(1, "old")), server.submit(Request(1, "new")), server.submit(Request(2))
    with pytest.raises(queue.Full):
        server.submit(Request(3, "refused"))
    assert [(task.model, task.result) for task in records] == [("old", "abandoned"), ("refused", "failed")]


def test_replying_to_a_failed_request_makes_no_second_task(records, warnings_logged):
    server = make_server()
    server.submit(Request(1))
    with pytest.raises(ZeroDivisionError):
        server.run(lambda: 1 / 0, server.take())
    server.reply(Request(1))
    assert [task.result for task in records] == ["failed"]
    assert warnings_logged() == []


def test_coroutines_and_generators_can_be_phases(records):
    phases, inbox = gputrace.phases(model="m"), []

    @phases.enqueue
    async def submit(request):
        inbox.append(request)

    @phases.dequeue
    def take_all():
        yield from inbox

    @phases.exec(request=lambda pair: pair[1])
    async def run(pair): ...

    async def main():
        await submit(Request(1)), await submit(Request(2))
        for request in take_all():
            await run(("net", request))

    asyncio.run(main())
    assert [(t.name, t.queue_ns > 0, t.prepare_ns > 0) for t in records] == [("run m", True, True)] * 2


def test_a_key_that_raises_leaves_the_call_untraced(records, warnings_logged):
    server = make_server()
    server.submit("sentinel")
    assert server.take() == "sentinel"
    assert records == []
    assert warnings_logged() == ["gputrace: key raised AttributeError for a str, which is left untraced"]


def test_a_wrong_parameter_name_is_logged_and_a_built_in_is_fine(records, warnings_logged):
    phases, inbox = gputrace.phases(), deque()
    phases.enqueue(inbox.append)(Request(1))
    assert phases.exec(request="reqs")(lambda requests: "ran")([inbox[0]]) == "ran"
    assert "no parameter named reqs" in warnings_logged()[0]
    phases.exec(lambda self: None)(inbox[0])
    assert [task.queue_ns > 0 for task in records] == [True]


def test_a_second_exec_of_a_held_key_changes_nothing(records, warnings_logged):
    server = make_server()
    server.run(int, Request(1)), server.run(int, Request(1)), server.reply(Request(1))
    assert [task.result for task in records] == ["ok"]
    assert len(warnings_logged()) == 1


@pytest.mark.parametrize("count", [5_000, pytest.param(40_000, marks=pytest.mark.full)])
def test_requests_that_never_run_are_all_accounted_for_in_flat_memory(tmp_path, count):
    gputrace.configure(export=f"file:{tmp_path}", buffer_size=1000)
    submit = gputrace.phases(key=lambda number: number).enqueue(lambda number: None)
    tracemalloc.start()
    for number in range(count):
        submit(number)
    gputrace.flush()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert gputrace.stats()["pending"] == 1000
    gputrace.shutdown()
    assert held < 12e6
    tasks = raw_spans(tmp_path)
    assert {task["result"] for task in tasks} == {"abandoned"}
    assert len(tasks) + sum(loss["dropped"] for loss in raw_spans(tmp_path, "loss")) == count


def test_held_requests_that_failed_are_let_go(records):
    @gputrace.phases(key=lambda request: request, hold=True).exec
    def run(request):
        raise ValueError

    request = threading.Event()
    alive = weakref.ref(request)
    with contextlib.suppress(ValueError):
        run(request)
    del request
    assert (alive(), records[0].result) == (None, "failed")
