"""On a real GPU, a traced program goes on as it would untraced."""

import pytest

pytestmark = pytest.mark.gpu
with_cupy = pytest.mark.parametrize("framework", ["CuPy"])
both_paths = pytest.mark.parametrize("native", [1, 0], ids=["native", "python"])


@with_cupy
@both_paths
def test_a_full_launch_queue_stops_no_other_thread_and_loses_no_task(on_gpu, native):
    source = """
        import faulthandler
        faulthandler.dump_traceback_later(30, exit=True)
        stream, called = gpu.stream(), []
        with stream, timed_tasks() as records:
            spin(0)
            gpu.spin(0.5)
            # The queue makes room only once this has run, and it needs the GIL.
            stream.launch_host_func(called.append, None)
            for _ in range(5000):
                with gputrace.trace(model="only events"):
                    pass
            assert called, "the queue never filled"
        assert sum(task.gpu_ns is not None for task in records) == 5001
    """
    on_gpu(source, env={"GPUTRACE_NATIVE": native})


@with_cupy
@both_paths
def test_python_goes_on_while_a_free_holds_the_drivers_lock(on_gpu, native):
    source = """
        busy, traced, runtime = gpu.stream(), gpu.stream(), gpu.cupy.cuda.runtime
        gpu.spin(0)

        def free():
            memory = runtime.malloc(64 << 20)
            with busy:
                gpu.spin(1)
            runtime.free(memory)  # waits for the kernel, and other threads' records wait for it

        def trace_until(done):
            while not done():
                with gputrace.trace(model="m", stream=traced):
                    time.sleep(0.001)

        with timed_tasks() as records, ThreadPoolExecutor(2) as pool:
            freeing = pool.submit(free)
            tracing = pool.submit(trace_until, freeing.done)
            ticks = []
            while not tracing.done():
                ticks.append(time.monotonic())
                time.sleep(0.001)
        pause_s = max(later - earlier for earlier, later in zip(ticks, ticks[1:]))
        blocked_s = max(task.total_ns for task in records) / 1e9
        print(f"a task waited {blocked_s:.3f} s for the driver; Python paused for {pause_s:.4f} s at most")
        assert pause_s < 0.3
    """
    print(on_gpu(source, env={"GPUTRACE_NATIVE": native}).stdout)


def test_a_capture_survives_the_reading_of_pending_tasks(on_gpu):
    on_gpu("""
        busy, captured = gpu.stream(), gpu.stream()
        gpu.spin(0)
        gpu.capture_and_replay(captured, lambda: gpu.spin(0))  # a first capture may load code, which synchronises

        def work():
            spin(0.001)
            assert gputrace.stats()["pending"] == 2
            assert gputrace.flush(30)  # through many polls, and new anchors

        with timed_tasks() as records:
            with gpu.using(busy):
                spin(0.7), spin(0.3)
            gpu.capture_and_replay(captured, work)
        assert [task.gpu_ns is None for task in records] == [True, False, False]
    """)


def test_tracing_starts_no_cuda_so_a_forked_child_can(on_gpu):
    on_gpu("""
        before = real_gpu.active_contexts()
        with timed_tasks(), gputrace.trace(model="host"):
            pass
        assert real_gpu.active_contexts() == before and not before
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            with gpu.using(gpu.stream()), timed_tasks() as records:
                spin(0.01)
            assert records[0].gpu_ns > 3e6 and real_gpu.active_contexts() == [0]
    """)


@pytest.mark.parametrize(
    ("framework", "mishap"),
    [
        ("CuPy", "gputrace.trace(model='fault')(gpu.fault)(); stream.synchronize()"),
        ("PyTorch", "gputrace.trace(model='fault')(gpu.fault)(); stream.synchronize()"),
        # No check makes a poll safe during a reset, so the program flushes first, as the manual tells it to.
        ("CuPy", "spin(0.2); assert gputrace.flush(30); real_gpu.reset_context(); spin(0)"),
        ("CuPy", "spin(4)"),
    ],
    ids=["CuPy fault", "PyTorch fault", "reset", "kernel that outlasts exit_timeout"],
)
def test_a_mishap_leaves_the_programs_error_and_status_intact(on_gpu, mishap):
    source = f"""
        stream = gpu.stream()
        using = gpu.using(stream)
        using.__enter__()
        gpu.spin(0)
        try:
            {mishap}
        except Exception as error:
            print(type(error).__name__, str(error).splitlines()[0], flush=True)
        sys.exit(3)
    """
    untraced = on_gpu(source, status=None)
    traced = on_gpu(source, status=None, env={"GPUTRACE_EXPORT": "file:traces"})
    print(untraced.returncode, untraced.stdout, traced.stderr[-500:])
    assert (traced.returncode, traced.stdout) == (untraced.returncode, untraced.stdout)


@with_cupy
def test_a_fault_fails_its_task_and_its_future(on_gpu):
    on_gpu("""
        from gputrace.flow import Executor

        stream = gpu.stream()
        gpu.spin(0)
        with timed_tasks() as records, Executor(1) as executor:
            assert "ILLEGAL_ADDRESS" in str(executor.options(stream=stream).submit(gpu.fault).exception(30))
        assert [task.result for task in records] == ["failed"]
    """)


@pytest.mark.parametrize("framework", ["PyTorch"])
def test_a_traced_function_still_compiles_whole(on_gpu):
    on_gpu("""
        torch = gpu.torch

        @gputrace.trace(model="inner")
        def inner(x):
            return x.sin() + 1

        x = torch.ones(8, device="cuda")
        outer = gputrace.trace(model="outer")(torch.compile(lambda x: inner(x) * 2, fullgraph=True, backend="eager"))
        with timed_tasks() as records:
            assert torch.equal(outer(x), (x.sin() + 1) * 2)
        assert [(task.model, task.gpu_ns is not None) for task in records] == [("outer", True)]
    """)
