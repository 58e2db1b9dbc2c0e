"""Captures, faults, hung kernels, resets and forks leave the program as it would be untraced."""

import pytest

from gputrace.readers.recording import Recording


def test_a_capture_gets_no_event_and_survives_pending_tasks(simulated):
    simulated("""
        stream, busy = sim.stream(non_blocking=False), sim.stream()
        with timed_tasks() as records:
            run_task(busy, 0.05, model="pending")
            with stream.capture():
                run_task(stream, model="captured")
                with gputrace.trace(model="legacy", stream=0):
                    pass
                assert gputrace.flush(30)
            capture = stream.capture()
            with gputrace.trace(model="begins a capture", stream=stream):
                capture.__enter__()
            capture.__exit__(None, None, None)
            run_task(stream, model="after")
        assert len(records) == 5 and {task.model for task in records if task.gpu_ns} == {"pending", "after"}
    """)


def test_a_fault_fails_the_pending_tasks_of_its_device_only(simulated):
    done = simulated(
        """
        faulty, healthy = sim.stream(), sim.stream(device=1)
        with timed_tasks() as records:
            run_task(faulty, 600, model="pending")
            run_task(healthy, 0.02, model="healthy")
            with gputrace.trace(model="open", stream=faulty):
                sim.inject_error(700)
            assert gputrace.flush(30)
            recorded = sim.counter("cuEventRecord")
            with gputrace.trace(model="later", stream=faulty):
                pass
            assert sim.counter("cuEventRecord") == recorded
        results = {task.model: (task.result, task.gpu_ns is not None) for task in records}
        assert results == {
            "pending": ("failed", False), "open": ("failed", False), "healthy": ("ok", True), "later": ("ok", False)
        }, results
        assert all("CUDA_ERROR_ILLEGAL_ADDRESS" in task.error_message for task in records if task.result == "failed")
        """,
        warnings=1,
    )
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in done.stderr


def test_a_failure_of_ours_costs_one_task_its_device_time(simulated):
    simulated(
        """
        from gputrace.capture import device

        stream = sim.stream()
        functions = ["cuEventCreate", "cuStreamGetId", "cuEventRecord", "cuStreamIsCapturing"]
        with timed_tasks() as records:
            for function in functions:
                sim.inject_error(2, function=function)
                run_task(stream, model="unlucky")
            sim.inject_error(2, function="cuStreamCreate")
            run_task(stream, model="fine")
        assert [(task.result, task.gpu_ns is None) for task in records] == [("ok", True)] * 4 + [("ok", False)]
        assert device.untimed() == 4
        """,
        warnings=2,
    )


def test_completion_is_found_without_events_for_those_who_wait(simulated):
    simulated(
        """
        from gputrace.capture import device

        stream, noticed = sim.stream(), []
        sim.inject_error(2, function="cuEventCreate", times=1000)
        timing = device.begin(stream, False)
        _, end = stream.launch(0.05)
        device.end(timing, lambda outcome: noticed.append((outcome, time.monotonic_ns() >= end)), prompt=True)
        assert wait_until(lambda: noticed) == [(None, True)] and device.untimed() == 1
        """,
        warnings=1,
    )


def test_a_hung_kernel_is_capped_and_holds_up_no_other_stream(simulated):
    simulated(
        """
        from gputrace.capture import device

        hung, other, outcomes = sim.stream(), sim.stream(), []
        hung.launch(3600)
        for _ in range(10_000):
            device.end(device.begin(hung, False), outcomes.append)
        assert len(outcomes) == device.untimed() == 10_000 - 8192 and sim.counter("live_events") < 17_000
        device.end(device.begin(other, False), outcomes.append)
        assert wait_until(lambda: outcomes[-1]).gpu_ns >= 0
        assert not device.settle(time.monotonic() + 0.01)
        device.give_up()
        assert len(outcomes) == 10_001 and device.untimed() == 10_000
        """,
        warnings=1,
    )


def test_exit_waits_for_the_device_but_not_for_a_hung_kernel(simulated, tmp_path):
    simulated(
        """
        import logging
        logging.disable()
        gputrace.configure(export="file:traces", exit_timeout="1s")
        run_task(sim.stream(), 0.05, model="slow")
        run_task(sim.stream(), 3600, model="hung")
        sys.exit(3)
        """,
        status=3,
    )
    tasks = {record.model: record for record in Recording([tmp_path / "traces"])}
    assert tasks["slow"].gpu_ns >= 49.9e6 and tasks["hung"].gpu_ns is None


def test_pending_work_is_settled_where_no_thread_can_start(simulated):
    simulated("""
        from gputrace.capture import device

        stream, captured, outcomes = sim.stream(), sim.stream(), []
        threading.stack_size(1 << 46)
        for seconds in (0.02, 0.01):
            timing = device.begin(stream, False)
            stream.launch(seconds)
            device.end(timing, lambda outcome: outcomes.append((outcome.end_ns, threading.get_ident())))
        with captured.capture():
            assert device.settle(time.monotonic() + 30)
        assert outcomes == sorted(outcomes) and [thread for _, thread in outcomes] == [threading.get_ident()] * 2
    """)


def test_a_child_forked_with_tasks_pending_makes_no_driver_call(simulated, tmp_path):
    simulated("""
        import atexit, warnings

        warnings.simplefilter("ignore", DeprecationWarning)
        calls = []
        os.register_at_fork(after_in_child=lambda: calls.append(simulated_cuda.total_calls(sim)))
        atexit.register(lambda: calls and os._exit(simulated_cuda.total_calls(sim) != calls[0]))
        stream = sim.stream()
        gputrace.configure(export="file:traces")
        run_task(stream, 0.1, model="pending")
        with gputrace.trace(model="open", stream=stream):
            child = os.fork()
        if not child:
            with gputrace.trace(model="child", stream=stream):
                pass
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    """)
    tasks = sorted((task.model, task.gpu_ns is not None) for task in Recording([tmp_path / "traces"]))
    assert tasks == [("child", False), ("open", True), ("pending", True)]


def test_turning_tracing_off_does_not_release_those_who_wait_for_the_device(simulated):
    simulated("""
        from gputrace.capture import device

        stream, noticed = sim.stream(), []
        gputrace.configure(export="file:traces", exit_timeout=0.05)
        timing = device.begin(stream, False)
        _, end = stream.launch(0.3)
        device.end(timing, lambda _: noticed.append(time.monotonic_ns()), prompt=True)
        gputrace.shutdown()
        assert wait_until(lambda: noticed)[0] >= end
    """)


def test_a_child_forked_before_cuda_started_is_timed(simulated):
    simulated(
        """
        import warnings

        warnings.simplefilter("ignore", DeprecationWarning)
        fake_cupy(sim.default_stream())
        with timed_tasks(), gputrace.trace(model="host"):
            pass
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            sim.use(0)
            with timed_tasks() as records:
                run_task_by_default(sim.default_stream())
            assert records[0].gpu_ns >= 999_000
        """,
        init=False,
    )


@pytest.mark.full
def test_after_a_reset_no_dead_handle_is_touched_and_timing_resumes(strict):
    strict(
        """
        from gputrace.capture import device

        stream = sim.stream()
        sys.setswitchinterval(60)  # with PyDLL below, the reset cannot fall in the middle of a poll
        with timed_tasks() as records:
            run_task(stream, 0.001, model="before")
            assert gputrace.flush(30)
            import ctypes
            sim._library.simAsFramework = ctypes.PyDLL("libcuda.so.1").simAsFramework
            sim._library.simAsFramework.argtypes = [ctypes.c_void_p] * 5
            run_task(stream, 600, model="pending")
            with gputrace.trace(model="open", stream=stream):
                sim.reset_device()
            run_task(sim.stream(), model="after")
            run_task(sim.default_stream(), model="after")
        assert len(records) == 5 and {task.result for task in records} == {"ok"}
        assert sorted(task.model for task in records if task.gpu_ns) == ["after", "after", "before"]
        assert device.untimed() == 2
        """,
        warnings=1,
    )


@pytest.mark.full
def test_execs_that_begin_a_capture_give_their_events_back(strict):
    strict("""
        stream = sim.stream()
        with timed_tasks():
            for _ in range(1000):
                capture = stream.capture()
                with gputrace.trace(model="m", stream=stream):
                    capture.__enter__()
                capture.__exit__(None, None, None)
                time.sleep(0.001)
        assert sim.counter("live_events") <= 512
    """)


def test_a_driver_that_is_shutting_down_is_left_in_silence(simulated):
    simulated("""
        stream = sim.stream()
        with timed_tasks() as records:
            run_task(stream, 600)
            sim.inject_error(4)
            with gputrace.trace(model="m", stream=stream):
                pass
        assert [(task.result, task.gpu_ns) for task in records] == [("ok", None)] * 2
    """)
