"""A decorated callable is, to other code, what it was."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import pickle
import typing
from unittest import mock

import pytest

import gputrace

Rows = list[int]


def rich(a: int, /, b: Rows = (1,), *rest, c: float = 2.0, **more) -> int: ...
async def quoted(rows: "Rows", k: "int" = 5, *, name=None) -> "Rows": ...
def quoted_with_object(rows: "Rows" = Ellipsis): ...


@gputrace.trace
@functools.lru_cache
def cached(x, y=1):
    """Remember it."""
    return x + y


@pytest.mark.parametrize("function", [rich, quoted, quoted_with_object])
def test_the_signature_and_the_hints_are_the_functions(function):
    traced = gputrace.trace(function)
    assert inspect.isfunction(traced) and inspect.iscoroutinefunction(traced) == (function is quoted)
    assert (traced.__defaults__, traced.__kwdefaults__) == (function.__defaults__, function.__kwdefaults__)
    assert typing.get_type_hints(traced) == typing.get_type_hints(function)
    assert inspect.signature(traced) == inspect.signature(function)
    assert inspect.signature(traced, eval_str=True) == inspect.signature(function, eval_str=True)
    assert eval("Rows", traced.__globals__) is Rows  # as FastAPI once did


def test_tools_that_do_not_unwrap_see_the_arguments():
    assert inspect.getfullargspec(gputrace.trace(rich)) == inspect.getfullargspec(rich)
    assert inspect.getcallargs(gputrace.trace(rich), 1, c=3) == inspect.getcallargs(rich, 1, c=3)
    assert inspect.getcallargs(gputrace.trace(quoted), [1]) == {"rows": [1], "k": 5, "name": None}
    assert inspect.getfullargspec(cached).args == ["x", "y"]
    with pytest.raises(TypeError):
        mock.create_autospec(gputrace.trace(rich))(unknown=1)


def test_another_wrapper_of_a_bound_method_does_not_gain_self():
    class Net:
        @gputrace.trace
        def predict(self, x): ...

    assert inspect.getfullargspec(Net().predict).args == ["self", "x"]
    assert str(inspect.signature(functools.wraps(Net().predict)(lambda *args: None))) == "(x)"


def test_a_cached_function_keeps_its_methods_and_its_name(records):
    cached.cache_clear()
    assert (cached(1), cached(1), cached.cache_info().hits) == (2, 2, 1)
    assert (cached.__name__, cached.__qualname__, cached.__doc__) == ("cached", "cached", "Remember it.")
    assert pickle.loads(pickle.dumps(cached)) is copy.deepcopy(cached) is copy.copy(cached) is cached
    assert [task.function for task in records] == [f"{__name__}.cached"] * 2


@pytest.mark.full
def test_a_callable_object_of_the_main_module_is_pickled_by_name_or_by_value(python):
    pytest.importorskip("cloudpickle")
    python("""
        import functools, pickle, cloudpickle, gputrace
        class Counted:
            def __init__(self, function):
                functools.update_wrapper(self, function).calls = 0
            def __call__(self, x):
                self.calls += 1
                return self.__wrapped__(x)
        @gputrace.trace
        @Counted
        def double(x): return 2 * x
        assert pickle.loads(pickle.dumps(double)) is double
        received = pickle.loads(cloudpickle.dumps(double))
        with gputrace.testing.capture() as records:
            assert (received(2), received.calls, double.calls) == (4, 1, 0)
        assert [task.action for task in records] == ["double"]
    """)


def test_the_attributes_of_a_callable_object_are_live(records):
    class Counter:
        calls, step = 0, 1

        async def __call__(self):
            self.calls += self.step

    counter = Counter()
    traced = gputrace.trace(counter)
    with mock.patch.object(traced, "step", 5):
        asyncio.run(traced())
    assert (traced.calls, counter.calls, counter.step) == (5, 5, 1) and "calls" in dir(traced)
    assert inspect.iscoroutinefunction(traced) and [task.action for task in records] == ["Counter"]


def test_descriptors_work_on_either_side_of_the_decorator(records):
    class Net:
        @gputrace.trace
        @property
        def above(self):
            return 1

        @gputrace.trace(action="set")
        @above.setter
        def above(self, value): ...

        @property
        @gputrace.trace
        def below(self):
            return 2

        @gputrace.trace
        @functools.cached_property
        def once(self):
            return 3

        @gputrace.trace
        @functools.cache  # noqa: B019
        def method(self, x):
            return x

        unbound = gputrace.trace(functools.partial(max, 5))

    net = Net()
    net.above = 0
    assert (net.above, net.below, net.once, net.once, net.method(4), Net.unbound(0)) == (1, 2, 3, 3, 4, 5)
    assert Net.unbound.args == (5,) and net.method.cache_info().misses == 1
    assert [task.action for task in records] == ["set", "above", "below", "once", "method", "max"]


@gputrace.trace(size=lambda rows: len(rows))
class Index:
    def __init__(self, rows):
        self.rows = rows


def test_a_class_stays_itself_and_each_construction_is_a_task(records):
    class Child(Index): ...

    assert type(Index("ab")) is Index and Child("a").rows == "a" and str(inspect.signature(Index)) == "(rows)"
    assert [(task.action, task.size) for task in records] == [("Index", 2), ("Index", 1)]
    assert type(pickle.loads(pickle.dumps(Index("")))) is Index


def test_classes_without_an_init_of_their_own_are_constructed_as_before(records, warnings_logged):
    @gputrace.trace
    class Name(str): ...

    class Table(dict): ...

    @dataclasses.dataclass
    @gputrace.trace
    class Point:
        x: int

    for _ in range(2):
        assert gputrace.trace(Table)(a=1) == {"a": 1}
    assert (Name("n"), Point(1).x, gputrace.trace(int)("3")) == ("n", 1, 3)
    assert [task.action for task in records] == ["Table", "Table", "Name", "int"]
    assert warnings_logged() == ["gputrace: Point is not traced: it has fields, but no __init__ of its own"]


def passing(function):
    return lambda *args: function(*args)


inner = gputrace.trace(action="inner")(lambda: None)


def test_a_returned_coroutine_is_timed_to_its_end_and_is_no_parent_meanwhile(records):
    @gputrace.trace(action="outer")
    @passing
    async def work(gate):
        await gate.wait()
        inner()
        raise ValueError

    async def main():
        pending = asyncio.create_task(work(gate := asyncio.Event()))
        inner()
        gate.set()
        await pending

    with pytest.raises(ValueError):
        asyncio.run(main())
    beside, child, outer = records
    assert (beside.parent_span_id, child.parent_span_id) == (None, outer.span_id)
    assert (outer.result, outer.holds_executor, beside.holds_executor) == ("failed", False, True)


def test_returned_generators_are_timed_to_their_ends(records):
    @gputrace.trace(action="sync")
    @passing
    def steps():
        inner()
        return (yield 1)

    @gputrace.trace(action="async")
    @passing
    async def stream():
        yield 1
        raise ValueError

    async def drain():
        return [item async for item in stream()]

    items = steps()
    assert inspect.isgenerator(items) and items.__name__ == "steps" and next(items) == 1
    with pytest.raises(StopIteration, match="sent"):
        items.send("sent")
    with pytest.raises(ValueError):
        asyncio.run(drain())
    assert [(task.action, task.result) for task in records] == [("inner", "ok"), ("sync", "ok"), ("async", "failed")]
    assert records[0].parent_span_id == records[1].span_id


def test_a_returned_coroutine_that_never_runs_is_cancelled_and_warned_of_as_before(records, recwarn):
    work = gputrace.trace(passing(asyncio.sleep))
    work(0).close()
    assert not recwarn
    work(0)
    assert [str(warning.message) for warning in recwarn] == ["coroutine 'sleep' was never awaited"]
    recwarn.clear()  # the warning holds the coroutine
    assert [task.result for task in records] == ["cancelled"] * 2


def test_a_generator_that_is_shared_or_started_is_only_a_result(records):
    def echo():
        while True:
            yield (yield)

    @gputrace.trace
    def primed():
        next(generator := echo())
        return generator

    shared = echo()
    assert gputrace.trace(lambda: shared)() is shared and primed().send(1) == 1
    gputrace.trace(lambda: (x for x in "ab"))()
    assert [task.result for task in records] == ["ok"] * 3


def test_phases_follow_a_returned_coroutine(records):
    phases = gputrace.phases(key=str, hold=True)
    take = phases.dequeue(lambda: asyncio.sleep(0, "request"))
    run = phases.exec(lambda request: asyncio.sleep(0))
    phases.enqueue(lambda request: None)("request")
    coroutine = run(asyncio.run(take()))
    assert gputrace.current_task().traceparent == ""
    asyncio.run(coroutine)
    phases.async_complete(lambda request: None)("request")
    assert [(task.result, task.prepare_ns is not None) for task in records] == [("ok", True)]


@pytest.fixture
@gputrace.trace
def resource(tmp_path):
    with contextlib.chdir(tmp_path):
        yield tmp_path


@gputrace.trace
def test_a_fixture_and_a_test_may_be_decorated(resource):
    assert resource.is_dir()


def test_a_click_command_is_decorated_on_either_side(records):
    import click.testing

    @gputrace.trace(action="above")
    @click.command()
    @click.argument("name")
    @gputrace.trace(action="below")
    def greet(name):
        click.echo(name)

    assert click.testing.CliRunner().invoke(greet, ["you"]).output == "you\n"
    assert [task.action for task in records] == ["below"]
