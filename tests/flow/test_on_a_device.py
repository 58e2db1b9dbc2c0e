import textwrap

import pytest

from support import simulated_cuda
from support.paths import ROOT

START = """
import concurrent.futures, contextlib, threading, time
import gputrace, gputrace.testing
from gputrace.flow import Executor, push_next
from support import simulated_cuda
from support.device_checks import paused_poller
from support.waiting import wait_until
sim = simulated_cuda.load({kind!r})
records = []
with contextlib.ExitStack() as stack:
    if {tracing!r} != "off":
        gputrace.configure(gpu_timing={tracing!r} == "on" and "all" or "off")
        records = stack.enter_context(gputrace.testing.capture())
    executor = stack.enter_context(Executor(1))
{body}
assert sim.counter("syncs") == 0
"""


@pytest.fixture
def on_device(python):
    def run(source, tracing="on", kind="small"):
        if reason := simulated_cuda.why_unavailable(kind):
            pytest.skip(reason)
        body = textwrap.indent(textwrap.dedent(source), "    ")
        done = python(START.format(kind=kind, tracing=tracing, body=body))
        assert "violation" not in done.stderr
        assert "internal error" not in done.stderr, done.stderr

    return run


@pytest.mark.parametrize("kind", ["small", pytest.param("strict", marks=pytest.mark.full)])
def test_one_worker_keeps_four_streams_busy(on_device, kind):
    on_device(
        """
        kernels = {sim.stream(): [] for _ in range(4)}

        def step(stream):
            kernels[stream].append(stream.launch(0.05))
            if len(kernels[stream]) < 3:
                push_next(step, stream)

        with paused_poller():  # so no work is seen to end
            futures = [executor.options(stream=stream).submit(step, stream) for stream in kernels]
            wait_until(lambda: all(kernels.values()), what="the worker to reach every stream")
        for future in futures:
            future.result()

        assert len(records) == 12 and len({task.stream for task in records}) == 4
        assert all(task.gpu_ns >= 0.049e9 and task.gpu_share_ns >= 0.049e9 and task.async_ns for task in records)
        by_id = {task.span_id: task for task in records}
        assert all(task.start_ns >= by_id[link.span_id].end_ns for task in records for link in task.links)
        """,
        kind=kind,
    )


@pytest.mark.parametrize("tracing", ["on", "off", "untimed"])
def test_the_future_waits_for_the_device_however_the_stream_is_named(on_device, tracing):
    on_device(
        """
        stream, other = sim.stream(), sim.stream(device=1)

        def launch(on=stream):
            return on.launch(0.03)[1]

        decorated = gputrace.trace(model="m", stream=stream)(launch)
        computed = gputrace.trace(stream=lambda on: on)(launch)

        def block():
            with gputrace.trace(stream=stream):
                return launch()

        def enqueued():
            with gputrace.enqueue().exec(stream=stream):
                return launch()

        def batched():
            with gputrace.batch([gputrace.enqueue()], stream=stream):
                return launch()

        def two_streams():
            computed(other), computed(other)
            return max(decorated(), computed(other))

        def carried(first):
            first()
            push_next(launch)

        def failing():
            raise ValueError(decorated())

        def check(future):
            end_ns = future.exception().args[0] if future.exception() else future.result()
            assert time.monotonic_ns() >= end_ns

        check(executor.options(stream=stream).submit(launch))
        check(executor.submit(computed, other))
        for step in (decorated, lambda: decorated(), block, enqueued, batched, two_streams, failing):
            check(executor.submit(step))
        check(executor.submit(carried, block))
        check(executor.submit(gputrace.trace(stream=stream)(carried), int))
        parent = executor.submit(block)
        assert executor.after(parent).submit(time.monotonic_ns).result() >= parent.result()
        """,
        tracing,
    )


@pytest.mark.parametrize("tracing", ["on", "off"])
def test_a_device_fault_reaches_the_future_and_skips_the_rest(on_device, tracing):
    on_device(
        """
        stream, ran = sim.stream(), []

        @gputrace.trace(stream=stream)
        def step():
            stream.launch(60)
            push_next(ran.append, "next")

        chain = executor.submit(step)
        child = executor.after(chain).submit(ran.append, "child")
        executor.submit(sim.inject_error)

        assert "ILLEGAL_ADDRESS" in str(chain.exception(30))
        concurrent.futures.wait([child])
        assert child.cancelled() and not ran
        assert [task.result for task in records if task.action == "step"] == ["failed"] * bool(records)
        """,
        tracing,
    )


def test_neither_a_busy_worker_nor_a_slow_callback_delays_a_future(on_device):
    on_device("""
        stream, release, gate = sim.stream(), threading.Event(), concurrent.futures.Future()
        first, second = [executor.after(gate).options(stream=stream).submit(stream.launch, 0.1) for _ in range(2)]
        first.add_done_callback(lambda _: release.wait(60))
        executor.after(gate).submit(release.wait, 60)
        gate.set_result(None)
        second.result(30)
        release.set()
    """)


def test_turning_tracing_off_does_not_resolve_a_future_early(on_device):
    on_device(
        """
        gputrace.configure(exit_timeout=0)
        stream = sim.stream()
        future = executor.options(stream=stream).submit(stream.launch, 0.5)
        executor.submit(int).result()
        gputrace.shutdown()
        assert future.result()[1] <= time.monotonic_ns()
        """,
        "off",
    )


@pytest.mark.full
@pytest.mark.parametrize("tracing", ["on", "off"])
def test_cupys_current_stream_is_waited_for_and_carried(on_device, tracing):
    on_device(
        """
        on_sim = simulated_cuda.strict_module("cupy_on_sim")
        cupy = on_sim.install(sim)
        stream = cupy.cuda.Stream(non_blocking=True)

        def launch():
            assert cupy.cuda.get_current_stream().ptr == stream.ptr
            return on_sim.launch(sim, 0.03)[1]

        def switching():
            with stream:
                return gputrace.trace(launch)()

        def pushing():
            with stream:
                end_ns = launch()
                push_next(lambda: launch() if time.monotonic_ns() >= end_ns else 1 / 0)

        with stream:
            assert executor.submit(launch).result() <= time.monotonic_ns()
        assert executor.options(stream=stream).submit(launch).result() <= time.monotonic_ns()
        for step in (switching, pushing):
            assert executor.submit(step).result() <= time.monotonic_ns()
        assert executor.submit(lambda: cupy.cuda.get_current_stream().ptr).result() == 0
        """,
        tracing,
        "strict",
    )


@pytest.mark.full
def test_the_example_runs_every_graph_on_four_streams(on_device):
    on_device(
        f"""
        import numpy, runpy

        cupy = simulated_cuda.strict_module("cupy_on_sim").install(sim)
        cupy.asarray, cupy.tanh = lambda x: x[:32, :32], numpy.tanh  # the simulator has no arrays
        runpy.run_path({str(ROOT / "examples" / "flow_graph.py")!r})
        assert [record.result for record in records if record.kind == "group"] == ["ok"] * 16
        layers = [task for task in records if task.action == "layer"]
        assert len(layers) == 16 * 8 and len({{task.stream for task in layers}} - {{None}}) == 4
        """,
        kind="strict",
    )
