import asyncio
import contextlib
import dataclasses
import functools
import gc
import inspect
import pickle
import threading
import time
import weakref

import pytest

import gputrace


def test_a_call_is_one_task_with_only_an_exec(records):
    @gputrace.trace(model="resnet", action="infer", model_version=3)
    def infer(x):
        time.sleep(0.002)
        return x + 1

    before = time.time_ns()
    assert infer(1) == 2
    (task,) = records
    assert (task.name, task.model_version, task.result, task.weight) == ("infer resnet", "3", "ok", 1.0)
    assert task.total_ns == task.exec_ns >= 2_000_000
    assert {task.queue_ns, task.prepare_ns, task.async_ns, task.gpu_ns, task.gpu_wait_ns, task.device} == {None}
    assert (task.executor, task.holds_executor) == (threading.current_thread().name, True)
    assert task.thread_id == threading.get_native_id()
    assert task.function.endswith(".infer")
    assert before - 1e9 < task.start_ns < time.time_ns() + 1e9


@gputrace.trace
def bare(x: int, *, scale: float = 2) -> float:
    """Scale it."""
    return x * scale


def test_a_decorated_function_looks_the_same_and_may_predate_tracing():
    assert (bare.__name__, bare.__doc__) == ("bare", "Scale it.")
    assert str(inspect.signature(bare)) == "(x: int, *, scale: float = 2) -> float"
    assert pickle.loads(pickle.dumps(bare)) is bare
    assert bare(1) == 2
    with gputrace.testing.capture() as records:
        assert bare(2, scale=3) == 6
    assert bare(1) == 2
    assert [(task.model, task.action) for task in records] == [(None, "bare")]


def test_methods_of_every_kind_are_traced(records):
    class Net:
        name = "net"

        @gputrace.trace(model=lambda self, x: self.name, size=lambda self, x: len(x))
        def method(self, x):
            return x

        @gputrace.trace
        @classmethod
        def outside(cls):
            return cls.name

        @staticmethod
        @gputrace.trace
        def static():
            return 1

        def __call__(self):
            return 2

    assert (Net().method("abc"), Net.outside(), Net().static()) == ("abc", "net", 1)
    assert gputrace.trace(Net())() == 2
    assert gputrace.trace(functools.partial(max, 1))(3) == 3
    assert [task.action for task in records] == ["method", "outside", "static", "Net", "max"]
    assert (records[0].model, records[0].size) == ("net", 3)


def test_a_label_function_sees_defaults_and_keywords(records):
    @gputrace.trace(size=lambda a, b: len(a) * b, attributes=lambda a, b: {"b": b}, action_id=lambda *_, **__: 17)
    def work(rows, repeat=2): ...

    work(rows="abc")
    assert (records[0].size, records[0].attributes, records[0].action_id) == (6, {"b": 2}, "17")


def test_a_label_function_that_raises_costs_only_its_label(records, warnings_logged):
    @gputrace.trace(model=lambda x: 1 / 0, action="infer")
    def infer(x):
        return x

    assert [infer(1), infer(2)] == [1, 2]
    assert [task.name for task in records] == ["infer", "infer"]
    assert warnings_logged() == ["gputrace: the function for model raised ZeroDivisionError, so model is left out"]


@pytest.mark.parametrize(
    ("error", "result"),
    [
        (ValueError("bad"), "failed"),
        (asyncio.CancelledError(), "cancelled"),
        (KeyboardInterrupt(), "cancelled"),
        (GeneratorExit(), "cancelled"),
    ],
)
def test_an_exception_passes_through_and_sets_the_result(records, error, result):
    @gputrace.trace
    def work():
        raise error

    with pytest.raises(type(error)) as raised:
        work()
    assert raised.value is error
    assert records[0].result == result
    if result == "failed":
        assert (records[0].error_type, records[0].error_message) == ("ValueError", "bad")
        assert "in work" in records[0].error_stack


def test_nested_calls_form_one_trace(records):
    with gputrace.trace(action="outer") as outer:
        assert gputrace.current_task() is outer
        bare(1)
        assert gputrace.current_task() is outer
    bare(1)
    inner, parent, later = records
    assert (inner.trace_id, inner.parent_span_id) == (parent.trace_id, parent.span_id)
    assert later.parent_span_id is None
    assert later.trace_id != parent.trace_id


def test_outside_an_exec_the_current_task_does_nothing(records, warnings_logged):
    task = gputrace.current_task()
    task.set(a=1), task.mark("m"), task.fail(ValueError()), task.cancel(), task.dequeue()
    with task.exec(), task.as_current(), task.async_complete():
        assert task.traceparent == ""
    assert records == []
    assert warnings_logged() == []


def test_with_tracing_off_every_block_still_runs_and_raises():
    task = gputrace.enqueue(model="m")
    with pytest.raises(ValueError), gputrace.group(), task, gputrace.batch([task]), gputrace.trace() as inner:
        inner.set(a=1)
        pickle.loads(pickle.dumps(task)).dequeue()
        raise ValueError
    assert gputrace.flush()
    assert gputrace.stats()["pending"] == 0


def test_one_trace_object_serves_many_threads_at_once(records):
    block, barrier = gputrace.trace(model="m"), threading.Barrier(4)

    def work(number):
        with block as task:
            barrier.wait()
            task.set(number=number)
            if number % 2:
                raise ValueError

    def guarded(number):
        with contextlib.suppress(ValueError):
            work(number)

    threads = [threading.Thread(target=guarded, args=(n,), name=str(n)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    found = {(task.executor, task.attributes["number"], task.result) for task in records}
    assert found == {("0", 0, "ok"), ("1", 1, "failed"), ("2", 2, "ok"), ("3", 3, "failed")}


def test_no_argument_result_or_frame_is_kept_alive(records):
    class Tensor:
        shape = (2, 3)

    @gputrace.trace(model=lambda x, fail: x, attributes=lambda x, fail: {"x": x, "list": [x]})
    def work(x, fail):
        gputrace.current_task().set(y=x)
        if fail:
            raise ValueError(x)
        return x

    gc.disable()
    try:
        for fail in (False, True):
            tensor = Tensor()
            alive = weakref.ref(tensor)
            with contextlib.suppress(ValueError):
                work(tensor, fail)
            del tensor
            assert alive() is None
    finally:
        gc.enable()
    assert records[1].error_message == "<Tensor[2, 3]>"


def test_tasks_leave_no_reference_cycles(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", sample_rate=0.5, keep_slow="p99")

    @gputrace.trace
    def steps():
        yield gputrace.current_task()

    def garbage_after(rounds):
        gc.collect()
        for _ in range(rounds):
            with gputrace.group(), contextlib.suppress(ValueError), gputrace.trace():
                tasks = [gputrace.enqueue(), gputrace.enqueue()]
                with gputrace.batch(tasks):
                    next(items := steps())
                items.throw(ValueError())
        gputrace.flush()
        return gc.collect()

    gc.disable()
    try:
        garbage_after(10)
        assert garbage_after(2500) < 200
    finally:
        gc.enable()


def test_a_wall_clock_that_steps_back_leaves_durations_right_and_is_followed(records, monkeypatch):
    real, hour = time.time_ns, 3600 * 10**9
    with gputrace.trace():
        monkeypatch.setattr(time, "time_ns", lambda: real() - hour)
        time.sleep(0.002)
    (task,) = records
    assert 2_000_000 <= task.exec_ns == task.end_ns - task.start_ns < hour / 10
    assert abs(task.start_ns - time.time_ns()) < 60e9


def test_the_programs_random_numbers_are_its_own(records):
    import random

    def draws():
        random.seed(1)
        bare(1)
        return random.random()

    assert draws() == draws() == random.Random(1).random()
    assert records[0].trace_id != records[1].trace_id


def test_interrupts_never_leave_a_task_open(python):
    python("""
        import signal, gputrace
        gputrace.configure(sample_rate=0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        work = gputrace.trace(lambda: None)
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002)
                while True:
                    work()
            except KeyboardInterrupt:
                assert gputrace.current_task().traceparent == ""
        assert gputrace.stats()["pending"] == 0
    """)


def test_a_network_given_as_a_label_is_not_run(records):
    class Net:
        def forward(self, x):
            pytest.fail("it was run")

        __call__ = forward

    gputrace.trace(model=Net())(abs)(1)
    assert records[0].model == "<Net>"


def test_a_task_is_recorded_the_same_alone_and_in_a_group(tmp_path):
    def shapes():
        bare(1)
        task = gputrace.enqueue(model="m", pool="p")
        task.dequeue()
        with task.exec():
            task.set(rows=1)
        with gputrace.enqueue(executor="e").exec():
            pass

    gputrace.configure(export=f"file:{tmp_path}")
    shapes()
    with gputrace.testing.capture(), gputrace.group():
        shapes()
    gputrace.shutdown()
    varying = {"trace_id", "span_id", "parent_span_id", "blocker_model", "blocker_action", "blocker_ns"}
    tasks = sorted(gputrace.load(tmp_path), key=lambda task: task.start_ns)
    found = [
        {
            key: type(v) if key.endswith("_ns") else v
            for key, v in dataclasses.asdict(task).items()
            if key not in varying
        }
        for task in tasks
    ]
    assert found[:3] == found[3:]
    assert [task.total_ns for task in tasks] == [task.exec_start_ns + task.exec_ns - task.start_ns for task in tasks]
