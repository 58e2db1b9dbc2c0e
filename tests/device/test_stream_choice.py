"""Which stream is timed, and when none is."""

import pytest

from support.paths import ROOT


def test_every_way_to_name_a_stream_reaches_the_same_one(simulated):
    simulated("""
        import numpy

        stream, other = sim.stream(), sim.stream()
        names = [stream, stream.ptr, numpy.uint64(stream.ptr), types.SimpleNamespace(ptr=stream.ptr),
                 types.SimpleNamespace(cuda_stream=stream.ptr), other, 0, 1, 2]
        with timed_tasks() as records:
            for number, name in enumerate(names):
                with gputrace.trace(model=str(number), stream=name):
                    pass
        found = [task.stream for task in sorted(records, key=lambda task: task.model)]
        assert None not in found and [found.index(name) for name in found] == [0, 0, 0, 0, 0, 5, 6, 6, 8], found
    """)


def test_what_is_not_a_stream_warns_once_and_never_reaches_the_driver(simulated):
    done = simulated(
        """
        class Broken:
            def __cuda_stream__(self):
                raise ValueError

        wrong = ["cuda:0", 7, -1, 1 << 70, 1.0, True, Broken(), types.SimpleNamespace(ptr=None)]
        with timed_tasks() as records:
            for value in wrong:
                with gputrace.trace(model="m", stream=value):
                    pass
        assert [(task.result, task.gpu_ns) for task in records] == [("ok", None)] * len(wrong)
        assert simulated_cuda.total_calls(sim) == 0
        """,
        warnings=1,
    )
    assert "not a CUDA stream" in done.stderr


def test_the_frameworks_current_stream_is_used_unless_that_is_a_guess(simulated):
    simulated("""
        import asyncio

        legacy, one, two = sim.default_stream(), sim.stream(), sim.stream()

        @gputrace.trace(model="coroutine")
        async def coroutine():
            one.launch(0.001)

        with timed_tasks() as records:
            run_task_by_default(one, model="no framework")
            torch = fake_torch(None)
            run_task_by_default(one, model="torch without CUDA")
            torch.stream = one
            run_task_by_default(one, model="torch")
            asyncio.run(coroutine())
            cupy = fake_cupy(legacy)
            run_task_by_default(one, model="unused CuPy")
            cupy.stream = two
            run_task_by_default(one, model="disagreement")
            cupy.stream = one
            run_task_by_default(one, model="agreement")
            torch.stream, cupy.stream = None, legacy
            run_task_by_default(legacy, model="legacy")
            run_task(sim.stream(non_blocking=False), model="blocking")
            run_task_by_default(legacy, model="legacy beside blocking")
            run_task(legacy, model="legacy by name")
        timed = {task.model for task in records if task.gpu_ns is not None and task.gpu_ns >= 999_000}
        assert timed == {"torch", "unused CuPy", "agreement", "legacy", "blocking", "legacy by name"}, timed
        assert sum(task.gpu_ns is None for task in records) == 5
    """)


def test_default_streams_are_told_apart_by_device_and_thread(simulated):
    simulated("""
        sim.stream(device=1)
        per_thread = sim.default_stream(per_thread=True)

        @gputrace.trace(model="moved", stream=per_thread)
        def generator():
            yield

        with timed_tasks() as records:
            run_task(sim.default_stream(device=1), model="other device")
            run_task(per_thread, model="here")
            on_thread(lambda: run_task(per_thread, model="there"))
            moved = generator()
            next(moved)
            on_thread(lambda: list(moved))
        tasks = {task.model: task for task in records}
        assert tasks["other device"].device == "cuda:1" and tasks["other device"].gpu_ns >= 999_000
        assert tasks["here"].gpu_ns >= 999_000 and tasks["there"].gpu_ns >= 999_000
        assert tasks["here"].stream != tasks["there"].stream
        assert tasks["moved"].gpu_ns is None
    """)


def test_a_thread_that_changes_device_is_followed_on_the_default_stream(simulated):
    simulated("""
        sim.use(1)
        fake_cupy(sim.default_stream())
        with timed_tasks() as records:
            for device in (0, 1, 1, 0, 1):
                sim.use(device)
                run_task_by_default(sim.default_stream(device), model=f"cuda:{device}")
        assert len(records) == 5 and all(task.device == task.model and task.gpu_ns >= 999_000 for task in records)
    """)


def test_a_default_stream_that_has_no_device_on_a_new_thread_is_timed(simulated):
    simulated("""
        class Default:  # as cuda.core's are
            def __cuda_stream__(self):
                return 0, 1

            @property
            def device(self):
                raise RuntimeError("CUDA_ERROR_INVALID_CONTEXT")

            launch = sim.default_stream().launch

        with timed_tasks() as records:
            on_thread(run_task, Default())
        assert records[0].device == "cuda:0" and records[0].gpu_ns >= 999_000
    """)


def test_pytorchs_stream_for_any_device_is_a_stream_if_it_is_cudas(simulated):
    simulated(
        """
        stream, torch = sim.stream(device=1), fake_torch(None)
        torch.cuda.Stream = lambda stream_id, **_: types.SimpleNamespace(cuda_stream={35: stream.ptr}[stream_id])

        with timed_tasks() as records:
            for kind in ("cuda", "cpu"):
                place = types.SimpleNamespace(type=kind)
                generic = types.SimpleNamespace(stream_id=35, device_index=1, device_type=1, device=place)
                with gputrace.trace(model=kind, stream=generic):
                    stream.launch(0.001)
        assert {task.model: task.device for task in records} == {"cuda": "cuda:1", "cpu": None}
        """,
        warnings=1,
    )


def test_a_mig_instance_has_its_own_uuid(small):
    small("""
        os.environ["SIMULATED_MIG"] = "7"
        with timed_tasks() as records:
            run_task(sim.stream())
        assert records[0].device_uuid == "MIG-00000000-0000-0000-0000-000000000701"
    """)


def test_a_green_contexts_streams_are_timed_without_entering_it(small):
    small("""
        with timed_tasks() as records:
            run_task(sim.green_stream(), model="named")
            run_task(sim.default_stream(), model="primary")
            sim.use_green()
            for _ in range(2):
                run_task(sim.default_stream(), model="default")
            run_task(sim.green_stream(), model="another")
        assert len(records) == 5 and all(task.gpu_ns >= 999_000 and task.device == "cuda:0" for task in records)
        assert len({task.stream for task in records}) == 4
    """)


def test_cuda_is_left_for_the_program_to_start(simulated):
    simulated(
        """
        cupy = fake_cupy(sim.default_stream())
        with timed_tasks() as records:
            with gputrace.trace(model="starts CUDA"):
                assert cupy.asked == 0
                sim.use(0)
            run_task_by_default(cupy.stream, model="next")
            run_task_by_default(cupy.stream, model="next")
            with gputrace.trace(model="unused device", stream=sim.default_stream(device=1)):
                pass
        assert {(task.model, task.device) for task in records} == {
            ("starts CUDA", None), ("next", "cuda:0"), ("unused device", None)
        }
        """,
        init=False,
    )


def test_without_a_driver_host_phases_work_and_nothing_is_loaded_or_said(python):
    done = python("""
        import gputrace
        from support.device_checks import fake_cupy, timed_tasks

        cupy = fake_cupy(None)
        with timed_tasks() as records:
            for stream in (None, 0, False) * 50:
                with gputrace.trace(model="m", stream=stream):
                    pass
        assert [(task.gpu_ns, task.device) for task in records] == [(None, None)] * 150
        assert cupy.asked == 0 and "libcuda" not in open("/proc/self/maps").read()
    """)
    assert done.stderr == ""


@pytest.mark.full
def test_a_reused_handle_is_another_stream(strict):
    strict("""
        with timed_tasks() as records:
            handles = set()
            for _ in range(3000):
                stream = sim.stream()
                handles.add(stream.ptr)
                run_task(stream, 1e-6)
                stream.destroy()
        assert len(handles) < 10 and len({task.stream for task in records} - {None}) == 3000
    """)


@pytest.mark.full
def test_real_cupy_streams_and_captures(strict):
    pytest.importorskip("cupy")
    strict(
        """
        from gputrace.flow import Executor

        on_sim = simulated_cuda.strict_module("cupy_on_sim")
        cupy = on_sim.install(sim)

        @gputrace.trace(model=lambda name: name)
        def work(name):
            on_sim.launch(sim, 0.01)

        with timed_tasks() as records:
            work("starts CUDA")
            work("null")
            thread = threading.Thread(target=work, args=["new thread"])
            thread.start()
            thread.join()
            with cupy.cuda.Device(1):
                far = cupy.cuda.Stream(non_blocking=True)
            with Executor(1) as executor:
                executor.options(stream=far).submit(work, "far").result()
            with cupy.cuda.Stream() as stream:
                work("blocking")
                stream.begin_capture()
                work("captured")
                time.sleep(0.03)
                stream.end_capture()
            work("null beside blocking")
        timed = {task.model: task.device for task in records if task.gpu_ns and task.gpu_ns > 9.99e6}
        assert timed == {"null": "cuda:0", "new thread": "cuda:0", "far": "cuda:1", "blocking": "cuda:0"}, timed
        assert sum(task.gpu_ns is None for task in records) == 3
        """,
        init=False,
    )


@pytest.mark.full
def test_the_cupy_example_is_timed_on_its_two_streams(strict):
    pytest.importorskip("cupy")
    strict(f"""
        import numpy, runpy

        cupy = simulated_cuda.strict_module("cupy_on_sim").install(sim)
        cupy.asarray, cupy.tanh = lambda x: x[:, :32][:32], numpy.tanh  # the simulator has no arrays
        with timed_tasks() as records:
            runpy.run_path({str(ROOT / "examples" / "cupy_pipeline.py")!r})
        tasks = [(task.action, task.stream) for task in records if task.gpu_ns is not None and task.kind == "task"]
        assert len(tasks) == 48 and len(set(tasks)) == len({{stream for _, stream in tasks}}) == 2
    """)
