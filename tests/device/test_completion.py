"""Work is seen to be done promptly, and never before it is."""

import pytest

FLOW = """
    from gputrace.flow import Executor

    executor, stream = Executor(1), sim.stream()

    def succeeds_in_time(future):
        return future.result(30)[1] <= time.monotonic_ns()
"""


def test_a_future_does_not_wait_for_the_clock(simulated):
    simulated(f"""{FLOW}
    sim.share_one_queue()
    other = sim.stream()
    with timed_tasks() as records:
        future = executor.options(stream=stream, model="step").submit(stream.launch, 0.05)
        executor.submit(other.launch, 600)  # the clock's own events are behind this
        assert succeeds_in_time(future)
    assert [task.gpu_ns >= 49.9e6 for task in records if task.model == "step"] == [True]
    """)


@pytest.mark.parametrize("function", ["cuEventQuery", "cuEventElapsedTime_v2", "cuCtxPushCurrent_v2", "cuCtxGetId"])
def test_a_passing_error_delays_a_read_and_loses_nothing(simulated, function):
    simulated(f"""{FLOW}
    with timed_tasks() as records:
        future = executor.options(stream=stream, model="step").submit(stream.launch, 0.15)
        executor.submit(int).result()
        sim.inject_error(999, function={function!r}, times=10)
        assert succeeds_in_time(future) and gputrace.flush(30)
        sim.inject_error(999, function={function!r}, times=0)  # some are left if the work was over by then
        run_task(stream, model="later")
    assert sorted(task.model for task in records if task.gpu_ns) == ["later", "step"]
    """)


@pytest.mark.full
def test_a_lasting_error_fails_the_future_and_timing_resumes_after_it(simulated):
    simulated(
        f"""{FLOW}
    with timed_tasks() as records:
        sim.inject_error(999, function="cuEventQuery", times=10**9)
        run_task(stream, model="unread")
        future = executor.options(stream=stream, model="step").submit(stream.launch, 0.01)
        assert "could not be seen" in str(future.exception(30)) and gputrace.flush(30)
        sim.inject_error(999, function="cuEventQuery", times=0)
        run_task(stream, model="later")
    results = {{task.model: (task.result, task.gpu_ns is not None) for task in records}}
    assert results == {{"unread": ("ok", False), "step": ("failed", False), "later": ("ok", True)}}, results
    """,
        warnings=1,
    )


@pytest.mark.parametrize("function", ["cuEventCreate", "cuEventRecord"])
def test_a_future_with_no_event_asks_its_stream(simulated, function):
    simulated(f"""{FLOW}
    sim.inject_error(2, function={function!r}, times=10**9)
    sim.inject_error(999, function="cuStreamQuery", times=5)
    assert succeeds_in_time(executor.options(stream=stream).submit(stream.launch, 0.1))
    per_thread = sim.default_stream(per_thread=True)
    assert "could not be seen" in str(executor.options(stream=per_thread).submit(per_thread.launch, 1).exception(30))
    """)


def test_a_future_whose_stream_cannot_be_found_fails(simulated):
    simulated(f"""{FLOW}
    sim.inject_error(999, function="cuStreamIsCapturing", times=2)
    assert succeeds_in_time(executor.options(stream=stream).submit(stream.launch, 0.1))
    sim.inject_error(999, function="cuStreamIsCapturing", times=10**9)
    assert "could not be seen" in str(executor.options(stream=stream).submit(stream.launch, 1).exception(30))
    """)


def test_a_capture_on_another_stream_does_not_release_a_future_on_the_legacy_one(simulated):
    simulated(f"""{FLOW}
    legacy, capture = sim.default_stream(), sim.stream(non_blocking=False).capture()
    launched, capturing = threading.Event(), threading.Event()

    def step():
        kernel = legacy.launch(0.3)
        launched.set(), capturing.wait()
        return kernel

    future = executor.options(stream=legacy).submit(step)
    launched.wait()
    with capture:
        capturing.set()
        executor.options(stream=False).submit(int).result()
    assert succeeds_in_time(future)
    """)


def test_a_fault_that_does_not_last_leaves_later_futures_waiting(simulated):
    simulated(
        f"""{FLOW}
    fake_cupy(default := sim.default_stream())
    sim.inject_error(700, function="cuEventQuery")
    assert "ILLEGAL_ADDRESS" in str(executor.submit(default.launch, 0.01).exception(30))
    assert succeeds_in_time(executor.submit(default.launch, 0.1))
    """,
        warnings=1,
    )


def test_a_host_step_can_still_run_after_the_device_has_faulted(simulated):
    simulated(
        f"""{FLOW}
    fake_cupy(sim.default_stream())
    sim.inject_error(700)
    assert executor.submit(int).result(30) == 0
    assert "ILLEGAL_ADDRESS" in str(executor.options(stream=stream).submit(int).exception(30))
    """,
        warnings=1,
    )


ARRAYS = """
    import gputrace, gputrace.testing
    from gputrace.flow import Executor
    from support.waiting import wait_until

    class Array:
        ready = False

        def is_ready(self):
            return self.ready
"""


def test_results_that_can_only_be_asked_are_polled_up_to_a_cap(python):
    python(f"""{ARRAYS}
    def wait_for(array, model):
        with gputrace.trace(model=model) as task:
            task.complete_when(array)

    slow, broken = Array(), Array()
    broken.is_ready = lambda: 1 / 0
    with gputrace.testing.capture() as records:
        wait_for(slow, "slow"), wait_for(broken, "broken")
        assert [task.error_type for task in wait_until(lambda: list(records))] == ["ZeroDivisionError"]
        for _ in range(10_000):
            wait_for(slow, "many")
        assert not gputrace.flush(0.02) and gputrace.stats()["untimed"] == 10_001 - 8192
        with Executor(1) as executor:
            future = executor.submit(wait_for, slow, "step")
            executor.submit(int).result()
            assert not future.done()  # no cap applies to a future
            slow.ready = True
    assert len(records) == 10_005
    """)


def test_turning_tracing_off_does_not_release_a_future_that_waits_for_arrays(python):
    python(f"""{ARRAYS}
    gputrace.configure(export="file:traces", exit_timeout=0)
    array = Array()
    with Executor(1) as executor:
        future = executor.submit(lambda: gputrace.current_task().complete_when(array))
        executor.submit(int).result()
        gputrace.shutdown()
        executor.submit(int).result()
        try:
            future.exception(0.05)
        except TimeoutError:
            array.ready = True
    assert array.ready and future.result() is None
    """)


@pytest.mark.full
def test_arrays_are_found_in_any_of_jaxs_pytrees(python):
    pytest.importorskip("jax")
    done = python(
        f"""{ARRAYS}
    import dataclasses, jax

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Output:
        logits: object
        extra: object

    late, real = Array(), jax.jit(lambda x: x @ x)(jax.numpy.ones((64, 64)))
    with gputrace.testing.capture() as records:
        with gputrace.trace(model="m") as task:
            task.complete_when({{"out": Output(real, [Output(None, late)]), 1: 2}})
            task.complete_when(jax.random.key(0))
        assert not gputrace.flush(0.05) and not records
        late.ready = True
    assert records[0].async_ns >= 50e6
    """,
        env={"JAX_PLATFORMS": "cpu"},
    )
    assert "gputrace" not in done.stderr
