"""Captures, faults, hung kernels, resets and forks leave the program as it would be untraced."""

import pytest

import gputrace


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
        stream = sim.stream()
        functions = ["cuEventCreate", "cuStreamGetId", "cuEventRecord", "cuStreamIsCapturing"]
        with timed_tasks() as records:
            for function in functions:
                sim.inject_error(2, function=function)
                run_task(stream, model="unlucky")
            sim.inject_error(2, function="cuStreamCreate")
            run_task(stream, model="fine")
        assert [(task.result, task.gpu_ns is None) for task in records] == [("ok", True)] * 4 + [("ok", False)]
        assert gputrace.stats()["untimed"] == 4
        """,
        warnings=1,
    )


def test_a_hung_kernel_is_capped_and_holds_up_no_other_stream(simulated):
    simulated(
        """
        hung, other = sim.stream(), sim.stream()
        hung.launch(3600)
        gputrace.configure(export="file:traces", exit_timeout=0.5, stuck_after="off", sample_rate={"other": 1, "*": 0})
        for _ in range(10_000):
            with gputrace.trace(model="hung", stream=hung):
                pass
        assert gputrace.stats()["untimed"] == 10_000 - 8192 and sim.counter("live_events") < 17_000
        run_task(other, model="other")
        wait_until(lambda: gputrace.stats()["exported"])
        assert not gputrace.flush(0.01) and gputrace.stats()["pending"] == 8192
        import logging
        logging.disable()  # a slow machine may not account for them all within exit_timeout, and says so
        gputrace.shutdown()
        assert gputrace.stats()["untimed"] == 10_000
        assert [(task.model, task.gpu_ns > 0) for task in gputrace.load("traces")] == [("other", True)]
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
    tasks = {record.model: record for record in gputrace.load(tmp_path / "traces")}
    assert tasks["slow"].gpu_ns >= 49.9e6 and tasks["hung"].gpu_ns is None


def test_pending_work_is_read_by_flush_where_no_thread_can_start(simulated):
    simulated(
        """
        stream, captured = sim.stream(), sim.stream()
        with timed_tasks() as records:
            assert gputrace.flush(30)
            threading.stack_size(1 << 46)
            run_task(stream, 0.02), run_task(stream, 0.01)
            with captured.capture():
                assert gputrace.flush(30)
        assert [task.gpu_ns >= least for task, least in zip(records, (19.9e6, 9.9e6))] == [True, True]
    """,
        warnings=1,
    )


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
    tasks = sorted((task.model, task.gpu_ns is not None) for task in gputrace.load(tmp_path / "traces"))
    assert tasks == [("child", False), ("open", True), ("pending", True)]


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
        stream = sim.stream()
        with timed_tasks() as records:
            run_task(stream, 0.001, model="before")
            run_task(sim.default_stream(), 0.001, model="before")
            assert gputrace.flush(30)
            with gputrace.trace(model="open", stream=stream):
                sim.reset_device()
            run_task(sim.stream(), model="after")
            run_task(sim.default_stream(), model="after")
        assert len(records) == 5 and {task.result for task in records} == {"ok"}
        assert sorted(task.model for task in records if task.gpu_ns) == ["after", "after", "before", "before"]
        assert gputrace.stats()["untimed"] == 1
        """,
        warnings=1,
    )


@pytest.mark.full
def test_a_task_that_is_pending_at_a_reset_ends_untimed(strict):
    strict(
        """
        from gputrace.flow import Executor

        stream = sim.stream()
        with timed_tasks() as records, Executor(1) as executor:
            future = executor.options(stream=stream, model="step").submit(stream.launch, 600)
            executor.submit(int).result()
            run_task(stream, 600, model="pending")
            with paused_poller():  # no check makes a poll safe during a reset
                sim.reset_device()
            assert "could not be seen" in str(future.exception(30))
        assert [(task.result, task.gpu_ns) for task in records if task.model == "pending"] == [("ok", None)]
        """,
        warnings=1,
    )


@pytest.mark.full
def test_execs_that_begin_a_capture_give_their_events_back(strict):
    strict("""
        stream = sim.stream()
        with timed_tasks():
            for _ in range(20):
                queries = sim.counter("cuEventQuery")
                for _ in range(50):
                    capture = stream.capture()
                    with gputrace.trace(model="m", stream=stream):
                        capture.__enter__()
                    capture.__exit__(None, None, None)
                wait_until(lambda: sim.counter("cuEventQuery") > queries, what="a poll")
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
