"""Device times are true, and cost the program no wait."""

import pytest

from support.device_checks import close

ACCURACY = """
    streams = [sim.stream(device=0), sim.stream(device=1)]
    with timed_tasks() as records:
        bounds = {}
        for number in range(ROUNDS):
            for stream in streams:
                model = f"{stream.device}/{number}"
                bounds[model] = run_bounded_task(stream, 0.004 * (number % 3), 0.005, model=model)
            time.sleep(PAUSE)
    for device in ("cuda:0", "cuda:1"):
        tasks = [record for record in records if record.device == device]
        assert len(tasks) == ROUNDS
        wrong = [times for task in tasks if (times := wrong_times(task, bounds[task.model]))]
        assert not any("gpu_ns" in times for times in wrong), wrong
        # The others rest on the fit of the two clocks, which a pause inside a record spoils until the next one.
        assert len(wrong) <= ROUNDS / 5, wrong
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


def test_a_task_ends_with_the_device(simulated):
    simulated("""
        stream = sim.stream()
        with timed_tasks() as records:
            run_task(stream, model="fits the clock")
            assert gputrace.flush(30)
            bounds = run_bounded_task(stream, 0.1, 0.2)
        _, task = records
        assert not wrong_times(task, bounds) and task.gpu_share_ns == task.gpu_ns, (task, bounds)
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
            _, backlog_end = stream.launch(0.2)  # the rest is queued behind this, so it has no gaps
            with gputrace.trace(model="outer", stream=stream):
                stream.launch(0.001)
                run_task(stream, 0.002, model="inner")
                stream.launch(0.004)
            first, second = steps("first", 0.001, 0.004), steps("second", 0.002, 0.008)
            next(first), next(second), list(first), list(second)
            margin_ms = 0.5 + max(time.monotonic_ns() - backlog_end, 0) / 1e6  # unless the host was that late
        times = {task.model: (task.gpu_ns / 1e6, task.gpu_share_ns / 1e6) for task in records}
        for model, truths in {"outer": (7, 5), "inner": (2, 2), "first": (7, 1), "second": (14, 14)}.items():
            assert all(-0.5 < value - truth < margin_ms for value, truth in zip(times[model], truths)), times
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
            with paused_poller():
                calls = simulated_cuda.total_calls(sim)
                run_task(stream)
                assert simulated_cuda.total_calls(sim) - calls == 7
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


def test_execs_of_different_threads_that_overlap_on_a_stream_are_marked(simulated, cli):
    simulated("""
        stream, other = sim.stream(), sim.stream()
        gputrace.configure(export="file:traces")
        with timed_tasks() as records:
            with gputrace.trace(model="copy", stream=stream):
                stream.launch(0.004)
                on_thread(lambda: run_task(stream, 0.02, model="compute"))
                on_thread(lambda: run_task(other, model="own stream"))
            for _ in range(20):
                on_thread(lambda: run_task(stream, model="in turn"))
            with gputrace.trace(model="outer", stream=stream):
                run_task(stream, model="nested")
        assert {task.model: task.gpu_overlapped for task in records if task.gpu_overlapped is not None} == {
            "copy": True, "compute": True
        }
    """)
    said = " ".join(cli("report", "traces").stdout.split())
    assert "The device time of 2 tasks (compute/run_task, copy/<module>) is a guess" in said
    assert "is a guess" not in " ".join(cli("report", "traces", "--model", "nested").stdout.split())


def test_a_task_behind_untraced_work_in_one_hardware_queue_has_its_wait(simulated):
    simulated("""
        sim.share_one_queue()
        stream, other = sim.stream(), sim.stream()
        with gputrace.testing.capture() as records:
            before = time.monotonic_ns()
            _, backlog_end = other.launch(0.3)
            entered, start, end = run_task(stream, 0.05)
            other.launch(600)  # the clock's own events are behind this
            late_ns = max(time.monotonic_ns() - backlog_end, 0)
            polled = entered  # the wait is known only from the polls, so it reaches at least to the last of those
            while (now := time.monotonic_ns()) < backlog_end:
                pushes = sim.counter("cuCtxPushCurrent")  # a poll makes up to four
                wait_until(lambda: sim.counter("cuCtxPushCurrent") > pushes + 8 or time.monotonic_ns() > backlog_end)
                polled = now if time.monotonic_ns() < backlog_end else polled
            [task] = wait_until(lambda: list(records))
        bounds = {"gpu_ns": (50e6, 50e6 + late_ns), "gpu_wait_ns": (polled - entered, start - before)}
        assert not wrong_times(task, bounds), (task, bounds)
    """)


def test_the_measure_of_closeness_fails_on_a_minority_of_wrong_times():
    truths = [5_000_000] * 21
    assert close([truth + 100_000 for truth in truths], truths)
    assert not close([truths[0] + 10**9, *truths[1:]], truths)
    assert not close([truth + 1_000_000 * (at % 3 == 0) for at, truth in enumerate(truths)], truths)
