"""Random programs, from a seed, that use each way to make a task, inside one another."""

import asyncio
import contextlib
import pickle
import queue
import random
from concurrent.futures import Future

import gputrace

MODELS = ["a", "b", None, 7]
PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Request:
    def __init__(self, *parts):
        self.parts, self.first = parts, parts and parts[0]


class Workload:
    def __init__(self, seed, streams=()):
        self.random, self.streams, self.depth = random.Random(seed), [False, None, *streams], 0
        self.inboxes = [queue.Queue(), queue.LifoQueue(), queue.SimpleQueue()]
        self.ways = [getattr(self, name) for name in vars(Workload) if name.startswith("by_")]

    def step(self):
        with contextlib.suppress(KeyError, asyncio.CancelledError):
            self.random.choice(self.ways)()

    def chance(self, share):
        return self.random.random() < share

    def labels(self, *names):
        choices = {
            "model": MODELS,
            "action": ["run", "", None],
            "executor": [None, None, "e"],
            "pool": [None, None, "p"],
            "size": [None, None, 3, -1],
            "action_id": [None, None, "id", "", 5],
            "attributes": [None, None, {"rows": 2, "tenant": "é"}, {"share": 0.5, "is": True, "thread.id": "x"}],
            "parent": [None] * 5 + [PARENT, gputrace.current_task()],
            "stream": self.streams,
        }
        return {name: self.random.choice(choices[name]) for name in names or choices}

    def enqueue(self):
        return gputrace.enqueue(**self.labels("model", "action", "executor", "pool", "size", "parent"))

    def body(self, *_):
        self.depth += 1
        try:
            while self.depth < 4 and self.chance(0.35):
                self.step()
        finally:
            self.depth -= 1
        if self.chance(0.15):
            gputrace.current_task().set(late=self.random.choice([1, 1 << 70, "text", "", None, [1, 2], float("nan")]))
        if self.chance(0.1):
            raise self.random.choice([KeyError, asyncio.CancelledError])()

    def by_decorator(self):
        gputrace.trace(**self.labels())(self.body)()

    def by_plain_decorator(self):
        gputrace.trace(**self.labels("model", "stream"))(self.body)(1)

    def by_block(self):
        with gputrace.trace(**self.labels(), hold=(hold := self.chance(0.2))) as task:
            self.body()
        if hold and self.chance(0.7):
            with task.async_complete():
                pass

    def by_hand(self):
        task = self.enqueue()
        if self.chance(0.2):
            task = pickle.loads(pickle.dumps(task))
        if self.chance(0.6):
            task.dequeue()
        if self.chance(0.2):
            self.random.choice([task.cancel, lambda: task.fail("refused"), int])()
            return
        future, block = Future(), task.exec(**self.labels("stream"))
        with block, block if self.chance(0.1) else contextlib.nullcontext():
            if self.chance(0.2):
                task.complete_when(future)
            self.body()
        future.set_result(None)

    def by_generator(self):
        @gputrace.trace(**self.labels("model", "stream"))
        def items():
            for _ in range(3):
                with gputrace.enqueue().exec():
                    yield self.body()

        with contextlib.closing(items()) as generator:
            for _ in range(self.random.randrange(5)):
                next(generator, None)

    def by_coroutine(self):
        @gputrace.trace(**self.labels("model", "stream"))
        async def call():
            with self.enqueue().exec():
                self.body()

        with contextlib.suppress(StopIteration):
            call().send(None)

    def by_batch(self):
        with gputrace.batch([self.enqueue() for _ in range(3)], **self.labels("model", "stream")):
            self.body()

    def by_group(self):
        with gputrace.group(**self.labels("model", "action_id")):
            self.body()

    def by_iterations(self):
        tasks = [self.enqueue() for _ in range(3)]
        for _ in range(self.random.choice([1, 3])):
            sizes = self.random.choice([None, [1, 1, 1], [4.0, 1, 1], [1, -1, 1], [1 << 62] * 3, [True] * 3])
            with gputrace.iteration([*tasks[:2], self.random.choice([tasks[2], None])], sizes=sizes, stream=False):
                pass
            for task in tasks * self.random.choice([1, 1, 1, 70]):
                task.token(self.random.choice([1, 1, 1, 2]))
        for task in tasks[:2]:
            task.complete()

    def by_phases(self):
        phases = gputrace.phases(**self.labels("model", "size", "stream"), hold=self.chance(0.3))
        requests = [Request() for _ in range(2)] if self.chance(0.3) else Request()
        steps = phases.enqueue, phases.dequeue, phases.exec, phases.async_complete
        for phase in [step for step in steps if self.chance(0.8)]:
            phase(lambda request: (self.body(), request)[1])(requests)

    def by_queue(self):
        inbox, shared = self.random.choice(self.inboxes), Request("a")
        kinds = [lambda: Request("b", Future()), lambda: shared, lambda: (shared, 1), lambda: {"a": [1]}]
        kinds += [lambda: [shared], lambda: "stop", lambda: 3, lambda: (None,), lambda: b"x", self.enqueue]
        items = [self.random.choice(kinds)() for _ in range(self.random.choice([1, 1, 2, 10]))]
        for item in items:
            inbox.put(item)
        taken = [inbox.get() for _ in items]
        if self.chance(0.2):
            inbox.put(taken[0])
            inbox.get()
        self.kept = getattr(self, "kept", [])[-200:] + taken  # or which addresses recur would decide the outcome
        args = self.random.choice([(taken,), (taken[0],), (0,), (0, taken[0]), ()])
        gputrace.trace(**self.labels("model", "size", "pool", "parent", "stream"))(self.body)(*args)

    def by_single_items(self):
        """A queue of requests, or one that lends its item for each call."""
        inbox, item, lends = queue.SimpleQueue(), Request(), self.chance(0.5)
        for _ in range(4):
            with gputrace.group() if self.chance(0.5) else contextlib.nullcontext():
                inbox.put(item := item if lends else Request())
            self.kept = [*getattr(self, "kept", [])[-200:], inbox.get()]
            gputrace.trace(**self.labels("model", "parent"))(self.body)(*self.random.choice([(item,), (0,), ()]))
