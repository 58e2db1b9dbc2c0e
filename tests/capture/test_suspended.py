"""Coroutines and generators."""

import asyncio
import contextlib
import inspect
import time
import weakref

import pytest

import gputrace


@gputrace.trace(model="m")
async def coroutine(seconds):
    task = gputrace.current_task()
    await asyncio.sleep(seconds)
    assert gputrace.current_task() is task
    task.set(seen=True)
    return "done"


@gputrace.trace(model="m")
def generator(seconds):
    yield 1
    time.sleep(seconds)
    gputrace.current_task().set(seen=True)
    yield 2


@gputrace.trace(model="m")
async def async_generator(seconds):
    try:
        yield 1
        await asyncio.sleep(seconds)
        gputrace.current_task().set(seen=True)
        yield 2
    finally:
        await asyncio.sleep(0)


async def collect(items):
    return [item async for item in items]


def test_each_kind_stays_its_kind_and_is_timed_to_its_end(records):
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(async_generator)
    assert {str(inspect.signature(f)) for f in (coroutine, generator, async_generator)} == {"(seconds)"}
    assert asyncio.run(coroutine(0.051)) == "done"
    assert list(generator(0.051)) == asyncio.run(collect(async_generator(0.051))) == [1, 2]
    assert len(records) == 3
    for task in records:
        assert task.exec_ns >= 50_000_000
        assert (task.result, task.holds_executor, task.attributes) == ("ok", False, {"seen": True})


def test_with_tracing_off_they_give_the_same():
    assert list(generator(0)) == asyncio.run(collect(async_generator(0))) == [1, 2]
    assert asyncio.run(coroutine(0)) == "done"


def test_a_generator_that_is_never_resumed_is_no_task(records):
    generator(0).close()
    assert records == []


def test_a_generator_left_early_ends_once_and_never_parents_its_consumer(records, caplog):
    for _ in generator(0):
        with gputrace.trace(action="between"):
            assert len(records) == 0
        break
    with gputrace.trace(action="after"):
        pass
    assert [(task.action, task.result) for task in records] == [
        ("between", "ok"),
        ("generator", "cancelled"),
        ("after", "ok"),
    ]
    assert {task.parent_span_id for task in records} == {None}
    assert caplog.records == []


@pytest.mark.parametrize("how", ["aclose elsewhere", "dropped", "left for the loop to close"])
def test_an_async_generator_left_early_ends_once(records, caplog, how):
    kept = []

    async def main():
        items = async_generator(0)
        await anext(items)
        with gputrace.trace(action="between"):
            pass
        if how == "aclose elsewhere":
            await asyncio.create_task(items.aclose())
        elif how == "dropped":
            del items
            while len(records) < 2:
                await asyncio.sleep(0)
        else:
            kept.append(items)

    asyncio.run(main())
    assert [(task.action, task.result) for task in records] == [("between", "ok"), ("async_generator", "cancelled")]
    assert records[0].parent_span_id is None
    assert caplog.records == []


def test_send_throw_and_return_are_forwarded(records):
    @gputrace.trace
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        return "result"

    @gputrace.trace
    async def async_echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        raise ValueError

    async def drive(items):
        seen = [await anext(items), await items.asend("x"), await items.athrow(KeyError())]
        with pytest.raises(ValueError):
            await anext(items)
        return seen

    items = echo()
    assert [next(items), items.send("x"), items.throw(KeyError())] == ["ready", "x", "caught"]
    with pytest.raises(StopIteration, match="result"):
        next(items)
    assert asyncio.run(drive(async_echo())) == ["ready", "x", "caught"]
    assert [task.result for task in records] == ["ok", "failed"]


def test_a_block_inside_a_generator_stays_open_across_its_yields(records):
    @gputrace.trace
    def outer():
        with gputrace.trace(action="inner") as inner:
            yield
            assert gputrace.current_task() is inner

    items = outer()
    next(items)
    assert gputrace.current_task().traceparent == ""
    next(items, None)
    inner, parent = records
    assert (inner.parent_span_id, inner.holds_executor) == (parent.span_id, False)


def test_a_suspended_generator_does_not_keep_its_last_item(records):
    class Tensor: ...

    @gputrace.trace
    def items():
        yield Tensor()

    @gputrace.trace
    async def async_items():
        yield Tensor()

    async def main():
        source = async_items()
        alive = weakref.ref(await anext(source))
        assert alive() is None
        await source.aclose()

    source = items()
    alive = weakref.ref(next(source))
    assert alive() is None
    asyncio.run(main())


def test_concurrent_coroutines_do_not_nest_and_cancelling_is_not_failing(records):
    async def main():
        doomed = asyncio.create_task(coroutine(60))
        await asyncio.gather(coroutine(0.001), coroutine(0))
        doomed.cancel()
        await asyncio.wait([doomed])

    asyncio.run(main())
    assert [(task.result, task.parent_span_id) for task in records] == [("ok", None), ("ok", None), ("cancelled", None)]


def test_a_block_holds_its_thread_unless_it_is_in_a_coroutine(records):
    @contextlib.contextmanager
    def wrapped():
        with gputrace.trace():
            yield

    def plain():
        with wrapped():
            pass

    async def main():
        plain()
        with wrapped():
            pass
        with gputrace.enqueue().exec():
            pass

    asyncio.run(main())
    assert [task.holds_executor for task in records] == [True, False, False]


def test_work_that_outlives_its_exec_is_not_its_child(records):
    async def later(go):
        await go.wait()
        with gputrace.trace(action="later"):
            pass

    async def main():
        go = asyncio.Event()
        with gputrace.trace(action="outer"):
            with gputrace.trace(action="short"):
                job = asyncio.create_task(later(go))
            go.set()
            await job

    asyncio.run(main())
    _, late, outer = records
    assert late.parent_span_id == outer.span_id


def test_generators_that_the_collector_closes_do_not_crash_the_interpreter(python):
    python("""
        import gc, random, gputrace
        gputrace.configure()
        gc.set_threshold(37)
        @gputrace.trace
        def tokens():
            yield from (1, 2)
        work, choose = gputrace.trace(lambda: None), random.Random(0).randrange
        for _ in range(8000):
            request = [tokens()]
            request.append(request)
            next(request[0])
            for _ in range(choose(3)):
                work()
    """)
