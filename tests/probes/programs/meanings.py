"""Block threads and coroutines in many ways, and check what their stacks are taken to mean."""

import asyncio
import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import os
import queue
import threading
import time
import types
from pathlib import Path

from gputrace.probes import frames, stacks

never = threading.Event()


def sample(function, *arguments):
    """The stack of a thread, once it is asleep in the function."""
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    seen = []
    while len(seen) < 3 or len(set(seen[-3:])) > 1:
        time.sleep(0.001)
        # A thread that waits for the GIL is asleep too, but each release of the GIL adds to its context switches.
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
        switches = [line for line in status.splitlines() if "ctxt_switches" in line]
        stack = stacks.of_threads([thread.ident])[thread.ident]
        seen.append((stack, *switches) if "S (sleeping)" in status else object())
    return stack


def check_lock(waiter, holder, texts, is_exclusive):
    lock = frames.awaited_lock(waiter)
    assert lock and lock[:2] == (texts, is_exclusive), (lock, texts, is_exclusive, waiter)
    assert frames.holds(holder, lock) and not frames.holds(waiter, lock), (lock, holder)
    assert frames.awaited_lock(holder) is None and not frames.waits_for_other(waiter), lock


class Service:
    def __init__(self, lock):
        self.lock, self.locks = lock, {"a": lock}

    def plain(self):
        with contextlib.nullcontext(), self.lock as _:
            try:
                raise ValueError
            except ValueError:
                with open(os.devnull):
                    never.wait()

    def keyed(self, key="a"):
        with self.locks[key]:
            never.wait()

    def bare(self):
        self.lock.acquire()
        never.wait()
        self.lock.release()

    @contextlib.contextmanager
    def guarded(self, label):
        with self.lock:
            yield

    def managed(self):
        with self.guarded(label="x"):
            never.wait()

    def left(self):
        with self.lock:
            pass
        self.lock.acquire()
        self.lock.release()
        never.wait()

    async def plain_async(self):
        async with self.lock:
            await asyncio.sleep(1000)

    async def bare_async(self):
        await self.lock.acquire()
        await asyncio.sleep(1000)

    @contextlib.asynccontextmanager
    async def guarded_async(self):
        async with self.lock:
            yield

    async def managed_async(self):
        async with self.guarded_async():
            await asyncio.sleep(1000)


def locks_of_threads():
    kinds = {threading.Lock: True, threading.RLock: True, threading.Condition: True, multiprocessing.Lock: None}
    for make, is_exclusive in (kinds | {threading.Semaphore: False, threading.BoundedSemaphore: False}).items():
        for method, texts, exclusive in (
            (Service.plain, ("self.lock",), is_exclusive),
            (Service.keyed, ("self.locks[key]",), is_exclusive),
            (Service.managed, ("self.lock", "self.guarded(label='x')"), is_exclusive),
            (Service.bare, ("self.lock",), None if is_exclusive else is_exclusive),
        ):
            service = Service(make())
            holder = sample(method, service)
            check_lock(sample(method, service), holder, texts, exclusive)
    assert not frames.holds(sample(Service(threading.Lock()).left), frames.Lock(("self.lock",), True))

    gpu = threading.Lock()

    def use():
        with gpu:
            never.wait()

    holder = sample(use)
    check_lock(sample(use), holder, ("gpu",), True)

    def use_imported():  # a method of an imported name has bytecode of its own
        types.shared_lock.acquire()
        never.wait()

    types.shared_lock = threading.Lock()
    holder = sample(use_imported)
    check_lock(sample(use_imported), holder, ("types.shared_lock",), True)


def other_waits_of_threads():
    for make in (queue.Queue, queue.SimpleQueue, multiprocessing.Queue, multiprocessing.SimpleQueue):
        items = make()
        for _ in range(2):  # the second consumer of a process's queue waits for its lock
            stack = sample(lambda items=items: items.get())
            assert frames.waits_for_item(stack) and frames.waits_for_other(stack), make
            assert frames.awaited_lock(stack) is None, make
    future, event = concurrent.futures.Future(), multiprocessing.Event()
    for wait in (never.wait, future.result, threading.current_thread().join, event.wait):
        stack = sample(wait)
        assert frames.waits_for_other(stack) and not frames.waits_for_item(stack), wait
        assert frames.awaited_lock(stack) is None and frames.place(stack) is None, wait
    assert frames.function(sample(never.wait)) == "threading.Condition.wait"

    class Blocking:
        __enter__, __exit__ = queue.SimpleQueue.__mro__[-2]().get, print

    def enter(block):
        with block:
            pass

    for stack in (sample(enter, Blocking()), sample(lambda: time.sleep(1000))):
        assert frames.awaited_lock(stack) is None and not frames.waits_for_other(stack)
        assert not frames.is_idle_loop(stack)
    line = enter.__code__.co_firstlineno + 1
    assert frames.place(sample(enter, Blocking())) == (enter.__qualname__, f"meanings.py:{line} in enter")


def depth():
    def descend(levels):
        return descend(levels - 1) if levels else time.sleep(1000)

    assert [code.co_name for code, _ in sample(descend, 200)] == ["descend"] * 64
    assert stacks.of_threads([1]) == {}


def loops():
    def serve(make):
        make().run_until_complete(asyncio.sleep(1000 if make else 1, result=[f"{make}"]))

    async def block():
        time.sleep(1000)

    for library in ("asyncio", "uvloop"):
        if importlib.util.find_spec(library):
            module = importlib.import_module(library)
            assert frames.is_idle_loop(sample(serve, module.new_event_loop))
            assert frames.is_idle_loop(sample(module.run, asyncio.sleep(1000)))
            assert not frames.is_idle_loop(sample(module.run, block()))


async def suspended(coroutine):
    tasks.append(asyncio.ensure_future(coroutine))
    for _ in range(10):
        await asyncio.sleep(0)
    return stacks.of_coroutine(coroutine)


async def coroutines():
    kinds = {asyncio.Lock: True, asyncio.Condition: True, asyncio.Semaphore: False}
    if importlib.util.find_spec("anyio"):
        import anyio

        kinds |= {anyio.Lock: True, lambda: anyio.Semaphore(1): False, lambda: anyio.CapacityLimiter(1): False}
    for make, is_exclusive in kinds.items():
        for method, texts in (
            (Service.plain_async, ("self.lock",)),
            (Service.bare_async, ("self.lock",)),
            (Service.managed_async, ("self.lock", "self.guarded_async()")),
        ):
            service = Service(make())
            holder = await suspended(method(service))
            check_lock(await suspended(method(service)), holder, texts, is_exclusive)

    async def wait(awaitable):
        await awaitable

    for awaitable in (asyncio.Event().wait(), asyncio.Queue().get(), asyncio.Future()):
        stack = await suspended(wait(awaitable))
        assert frames.waits_for_other(stack) and frames.awaited_lock(stack) is None, awaitable
    assert not frames.waits_for_other(await suspended(wait(asyncio.sleep(1000))))

    class Wrapped:
        def __await__(self):
            return asyncio.sleep(1000).__await__()

    @types.coroutine
    def legacy():
        yield from wait(Wrapped())

    async def inner():
        try:
            yield
        finally:
            await legacy()

    async def closing():
        await anext(generator := inner())
        yield await generator.aclose()

    async def outer():
        yield await anext(closing(), None)

    async def consume():
        async for _ in outer():
            pass

    names = [code.co_name for code, _ in await suspended(consume())]
    assert names == ["sleep", "wait", "legacy", "inner", "closing", "outer", "consume"], names

    async def descend(levels):
        await (descend(levels - 1) if levels else asyncio.sleep(1000))

    assert [code.co_name for code, _ in await suspended(descend(100))] == ["sleep"] + ["descend"] * 63
    assert await suspended(asyncio.sleep(0)) == stacks.of_coroutine(object()) == ()
    assert stacks.of_coroutine(asyncio.current_task().get_coro()) == ()


tasks = []
locks_of_threads()
other_waits_of_threads()
depth()
loops()
asyncio.new_event_loop().run_until_complete(coroutines())
print("checked", flush=True)
os._exit(0)
