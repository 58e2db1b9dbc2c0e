"""Device times are true, and cost the program no wait."""

import pytest

ACCURACY = """
    streams = [sim.stream(device=0), sim.stream(device=1)]
    with timed_tasks() as records:
        truths = {}
        for number in range(ROUNDS):
            for stream in streams:
                stream.launch(0.004 * (number % 3))
                model = f"{stream.device}/{number}"
                truths[model] = run_task(stream, 0.005, model=model)
            time.sleep(PAUSE)
    for device in ("cuda:0", "cuda:1"):
        tasks = [record for record in records if record.device == device]
        assert len(tasks) == ROUNDS
        entered, starts, ends = zip(*(truths[task.model] for task in tasks))
        assert close([task.gpu_ns for task in tasks], [end - start for start, end in zip(starts, ends)])
        assert close([task.gpu_wait_ns for task in tasks], [start - at for at, start in zip(entered, starts)])
        assert close([task.total_ns for task in tasks], [end - at for at, end in zip(entered, ends)])
    assert len({record.device_uuid for record in records}) == 2
"""


def accuracy(rounds, pause):
    return ACCURACY.replace("ROUNDS", str(rounds)).replace("PAUSE", str(pause))


def test_times_match_the_truth_on_two_devices(simulated):
    simulated(accuracy(rounds=21, pause=0.008))


@pytest.mark.full
@pytest.mark.parametrize("version", [11020, 11040, 12020, 12080])
def test_old_drivers_give_the_same_times(strict, version):
    strict(accuracy(rounds=21, pause=0.008), driver_version=version)


@pytest.mark.full
def test_times_stay_true_while_the_clocks_drift(strict):
    strict(accuracy(rounds=61, pause=0.05), drift_ppm=400)


@pytest.mark.full
def test_drift_during_long_work_is_not_taken_for_a_wait(strict):
    source = """
        streams = [sim.stream(device=0), sim.stream(device=1)]
        with timed_tasks():
            for stream in streams:
                run_task(stream, 0.001)
        with timed_tasks() as records:
            for stream in streams:
                run_task(stream, 2.5)
        assert len(records) == 2 and all(task.gpu_wait_ns < 25e6 for task in records), records
    """
    strict(source, drift_ppm=20_000)  # 50 ms over the work


def test_an_exec_returns_at_once_and_its_task_ends_with_the_device(simulated):
    simulated("""
        stream = sim.stream()
        with timed_tasks() as records:
            stream.launch(0.3)
            _, _, end = run_task(stream, 0.2)
            assert time.monotonic_ns() < end
        [task] = records
        assert abs(task.gpu_ns - 200e6) < 1e6 and task.gpu_share_ns == task.gpu_ns
        assert task.total_ns == task.exec_ns + task.async_ns
        assert abs(task.total_ns - task.gpu_wait_ns - task.gpu_ns) < 1e6
        assert task.result == "ok" and task.device == "cuda:0" and task.device_uuid.startswith("GPU-00")
    """)


def test_each_instant_of_a_stream_belongs_to_the_latest_started_exec(simulated):
    simulated("""
        stream = sim.stream()

        @gputrace.trace(model=lambda name, *_: name, stream=stream)
        def steps(name, *kernels):
            for seconds in kernels:
                yield stream.launch(seconds)

        with timed_tasks() as records:
            run_task(stream, model="warm")
            stream.launch(0.4)  # the rest is queued behind this, so it has no gaps
            with gputrace.trace(model="outer", stream=stream):
                stream.launch(0.001)
                run_task(stream, 0.002, model="inner")
                stream.launch(0.004)
            first, second = steps("first", 0.001, 0.004), steps("second", 0.002, 0.008)
            next(first), next(second), list(first), list(second)
        times = {task.model: (round(task.gpu_ns / 1e6), round(task.gpu_share_ns / 1e6)) for task in records}
        del times["warm"]
        assert times == {"outer": (7, 5), "inner": (2, 2), "first": (7, 1), "second": (14, 14)}, times
    """)


def test_a_timing_that_only_watches_takes_no_share(simulated):
    simulated("""
        from gputrace.capture import device

        stream, outcomes = sim.stream(), []
        with timed_tasks() as records:
            with gputrace.trace(model="m", stream=stream):
                watching = device.begin(stream, False, takes_share=False)
                stream.launch(0.02)
            device.end(watching, outcomes.append)
        assert records[0].gpu_share_ns == records[0].gpu_ns
        assert outcomes[0].share_ns == 0 and outcomes[0].gpu_ns >= 19.99e6
    """)


def test_threads_that_share_a_stream_are_all_timed_and_keep_their_context(simulated):
    simulated("""
        import ctypes
        from concurrent.futures import ThreadPoolExecutor

        stream = sim.stream(device=1)

        def work(_):
            kernels = [run_task(stream, 0.0001) for _ in range(100)]
            context = ctypes.c_void_p()
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
            assert context.value is None
            return kernels[-1][2]

        started = time.monotonic_ns()
        with timed_tasks() as records, ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert len(records) == 400 and {task.device for task in records} == {"cuda:1"}
        assert len({task.stream for task in records}) == 1
        assert sum(task.gpu_share_ns for task in records) <= time.monotonic_ns() - started
    """)


def test_a_warm_task_makes_seven_driver_calls_and_no_event(simulated):
    simulated("""
        stream = sim.stream()
        with timed_tasks() as records:
            run_task(stream)
            assert gputrace.flush(30)
            events = sim.counter("live_events")
            assert min(calls_for_one_task(sim, stream) for _ in range(10)) == 7
        assert all(task.gpu_ns is not None for task in records)
        assert sim.counter("live_events") == events
    """)


@pytest.mark.parametrize("tasks", [3000, pytest.param(100_000, marks=pytest.mark.full)])
def test_events_stay_bounded_and_gpu_timing_off_leaves_the_driver_alone(simulated, tasks):
    simulated(f"""
        stream = sim.stream()
        gputrace.configure(export="file:traces", sample_rate=0.001)
        for number in range({tasks}):
            run_task(stream, 1e-6)
            if number % 1000 == 0:
                assert gputrace.flush(30)
        assert gputrace.flush(30)
        assert sim.counter("cuEventRecord") >= 2 * {tasks} and sim.counter("live_events") <= 2560
        gputrace.configure(gpu_timing="off")
        calls = simulated_cuda.total_calls(sim)
        for _ in range(100):
            run_task(stream)
        assert gputrace.flush(30) and simulated_cuda.total_calls(sim) == calls
    """)


def test_results_that_can_only_be_asked_are_polled(python):
    python("""
        import time
        from gputrace.capture import device
        from support.waiting import wait_until

        ready, outcomes = [], []
        device.when_ready(lambda: bool(ready), outcomes.append)
        device.when_ready(lambda: 1 / 0, outcomes.append)
        wait_until(lambda: outcomes)
        assert not device.settle(time.monotonic() + 0.02)
        ready.append(True)
        assert device.settle(time.monotonic() + 30)
        assert [type(outcome) for outcome in outcomes] == [ZeroDivisionError, type(None)]

        outcomes.clear()
        for _ in range(10_000):
            device.when_ready(lambda: False, outcomes.append)
        assert 0 < len(outcomes) == device.untimed() < 10_000
        device.give_up()
        assert outcomes == [None] * 10_000 and device.settle(0)
    """)
