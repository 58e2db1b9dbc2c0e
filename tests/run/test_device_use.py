"""Under `gputrace run`, device time goes to the task that used the device, on the device that it used."""

import textwrap

import pytest

from support import simulated_cuda

pytestmark = pytest.mark.full

_START = """
import collections, functools, pickle, threading, time
from concurrent.futures import ThreadPoolExecutor
import gputrace
from support import device_checks, simulated_cuda
sim = simulated_cuda.load("strict")

def sleep():
    time.sleep(0.02)

def in_turn(*functions):
    with ThreadPoolExecutor(1) as pool:
        for function in functions:
            pool.submit(function).result()
            sim.default_stream().synchronize()
"""
_CUPY = """
on_sim = simulated_cuda.strict_module("cupy_on_sim")
cupy = on_sim.install(sim)
"""
_TORCH = """
torch, launch, tensor_on = device_checks.torch_on_simulator(sim)

class Net(torch.nn.Module):
    def __init__(self, device, weight=None):
        super().__init__()
        self.on, self.layer = device, torch.nn.Module()
        self.layer._parameters["weight"] = weight

    def forward(self, *inputs, **named):
        if self.on is not None:
            launch(0.05, self.on)
"""


@pytest.fixture
def tasks_of(traced):
    def run(framework, source, *flags):
        pytest.importorskip(framework)
        if reason := simulated_cuda.why_unavailable("strict"):
            pytest.skip(reason)
        done = traced(_START + {"cupy": _CUPY, "torch": _TORCH}[framework] + textwrap.dedent(source), *flags)
        assert "violation" not in done.said and "internal error" not in done.said, done.said
        run.said = done.said
        return sorted(done.tasks, key=lambda task: task.start_ns)

    return run


def timed(tasks):
    """The actions that have device time. Each must have at least its kernel's."""
    assert all(task.gpu_ns is None or task.gpu_ns >= 49.9e6 for task in tasks), tasks
    return [task.action for task in tasks if task.gpu_ns is not None]


def test_a_pool_task_that_waits_takes_no_time_from_the_work_beside_it(tasks_of):
    tasks = tasks_of(
        "cupy",
        """
        with ThreadPoolExecutor(1) as pool:
            with gputrace.trace(model="work"):
                on_sim.launch(sim, 0.01)
                other = threading.Thread(target=lambda: pool.submit(sleep).result())
                other.start(), other.join()
                on_sim.launch(sim, 0.04)
        """,
    )
    work, sleeper = tasks
    assert (work.gpu_share_ns, work.gpu_overlapped) == (work.gpu_ns, None) and work.gpu_ns >= 50e6
    assert (sleeper.action, sleeper.gpu_ns, sleeper.device) == ("sleep", None, None)


def test_cupy_work_in_a_pool_keeps_its_timing_and_waiting_gets_none(tasks_of):
    tasks = tasks_of(
        "cupy",
        """
        stream, default = cupy.cuda.Stream(non_blocking=True), sim.default_stream()
        memory = lambda size: cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, size, None, 0), 0)
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool(memory).malloc)

        def allocates():
            cupy.cuda.alloc(512)
            default.launch(0.05)

        def enters_a_stream():
            cupy.cuda.alloc(512)
            time.sleep(0.4)
            with stream:
                on_sim.launch(sim, 0.05)

        def asks_for_the_stream():
            on_sim.launch(sim, 0.05)

        def only_asks():
            cupy.cuda.get_current_stream()

        in_turn(only_asks, sleep)
        in_turn(allocates, sleep, enters_a_stream, sleep, asks_for_the_stream, sleep, allocates)
        assert pickle.loads(pickle.dumps(cupy.cuda.get_current_stream)) is cupy.cuda.get_current_stream
        assert not cupy.cuda.memory_hook.get_memory_hooks()
        """,
    )
    assert timed(tasks) == ["allocates", "enters_a_stream", "asks_for_the_stream", "allocates"]
    on_default, on_own = (next(t for t in tasks if t.action == name) for name in ("allocates", "enters_a_stream"))
    # The time before the stream was entered is neither a wait for it nor a share of it.
    assert on_own.stream != on_default.stream and on_own.gpu_wait_ns < 0.39e9 <= on_own.gpu_ns - on_own.gpu_share_ns


def test_pytorch_work_in_a_pool_keeps_its_timing_and_waiting_gets_none(tasks_of):
    tasks = tasks_of(
        "torch",
        """
        weights, stream, nets = tensor_on(0), sim.stream(), iter([Net(0), Net(None, torch.ones(1))])

        def calls_a_module():
            next(nets)()

        def calls_a_module_on_the_cpu():
            next(nets)()

        def sets_a_stream():
            torch.cuda.set_stream(stream)
            launch(0.05)
            torch.cuda.set_stream(None)

        def uses_a_global():
            launch(0.05), weights

        def through_a_helper():
            uses_a_global()

        def is_given_a_tensor(batch):
            launch(0.05)

        def names_the_device():
            launch(0.05), dict(device="cuda")

        def holds_a_tensor_and_waits():
            sleep(), weights

        class Base:
            __slots__ = ("table",)

            def step(self):
                launch(0.05), self.table

        class Service(Base):
            def __init__(self):
                self.table, self.words, self.device = tensor_on(0), {}, "cuda"

            def looks_up(self):
                self.step()

            def tokenises(self):
                sleep(), self.words, self.device == "cuda", torch.cuda.is_available()

        engine = type(time)("engine")
        engine.tables = collections.OrderedDict(first=collections.namedtuple("Pair", "a b")(1, weights))

        def uses_another_module():
            launch(0.05), engine.tables

        def moves_a_tensor(x=None):
            launch(0.05), x and x.cuda()

        in_turn(holds_a_tensor_and_waits)
        in_turn(
            calls_a_module, sleep, calls_a_module_on_the_cpu, sets_a_stream, uses_a_global, through_a_helper,
            functools.partial(is_given_a_tensor, {"x": weights}), names_the_device, Service().looks_up,
            Service().tokenises, uses_another_module, moves_a_tensor, sleep,
        )
        """,
    )
    assert timed(tasks) == [
        *("calls_a_module", "forward", "sets_a_stream", "uses_a_global", "through_a_helper", "is_given_a_tensor"),
        *("names_the_device", "looks_up", "uses_another_module", "moves_a_tensor"),
    ]
    parent, module = (task for task in tasks if task.gpu_ns and task.action in ("calls_a_module", "forward"))
    assert module.gpu_share_ns == module.gpu_ns and parent.gpu_share_ns <= parent.gpu_ns - module.gpu_ns + 1000


def test_a_pool_task_on_two_streams_has_the_times_of_the_one_that_finishes_last(tasks_of):
    tasks = tasks_of(
        "torch",
        """
        weights, side = tensor_on(0), sim.stream()

        def on_side(seconds):
            torch.cuda.set_stream(side), launch(seconds), torch.cuda.set_stream(None)

        def prefetches():
            on_side(0.001), launch(0.05), weights

        def copies_out():
            launch(0.6), on_side(0.001), weights

        def works_beside_another():
            on_side(0.05), weights

        in_turn(prefetches, copies_out)
        sim.default_stream().launch(1)
        in_turn(works_beside_another)
        """,
    )
    assert timed(tasks) == ["prefetches", "copies_out", "works_beside_another"]
    assert tasks[0].stream == tasks[1].stream != tasks[2].stream and tasks[2].total_ns < 0.9e9


def test_a_pools_blocking_stream_leaves_the_default_one_timed_and_waited_for(tasks_of):
    tasks = tasks_of(
        "cupy",
        """
        from gputrace.flow import Executor

        def blocking():
            with cupy.cuda.Stream():
                on_sim.launch(sim, 0.05)

        in_turn(blocking)
        with Executor(1) as executor:
            assert executor.submit(on_sim.launch, sim, 0.05).result()[1] <= time.monotonic_ns()
        """,
    )
    assert timed(tasks) == ["blocking", "launch"]


def test_a_module_or_a_target_is_timed_on_the_device_of_its_tensors(tasks_of):
    tasks = tasks_of(
        "torch",
        """
        def target(x):
            launch(0.05, 1)

        sim.stream(device=1)
        Net(1)(tensor_on(1))
        Net(1)(inputs={"mask": torch.ones(1), "ids": tensor_on(1)})
        Net(1, tensor_on(1))(torch.ones(4))
        Net(1, tensor_on(1))(tensor_on(0))
        target(tensor_on(1))
        Net(0)(tensor_on(0))
        """,
        *("--trace", "__main__:target"),
    )
    assert len(timed(tasks)) == 6 and [task.device for task in tasks] == ["cuda:1"] * 5 + ["cuda:0"]


def test_a_decorated_call_whose_tensors_are_on_another_device_is_named_once(tasks_of):
    tasks_of(
        "torch",
        """
        @gputrace.trace(model="m")
        def astray(x): pass

        @gputrace.trace(model="m", size=len)
        def labelled(x): pass

        @gputrace.trace(model="m", stream=sim.stream(device=1))
        def right(x): pass

        for _ in range(3):
            astray(tensor_on(0)), astray(tensor_on(1)), labelled([tensor_on(1)]), right(tensor_on(1))
        """,
    )
    assert tasks_of.said.count("was given tensors on cuda:1, but is timed on a stream of cuda:0") == 2
    assert "astray was given" in tasks_of.said and "labelled was given" in tasks_of.said
