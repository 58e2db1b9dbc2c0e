"""Device times on a real GPU are true."""

import json
import os
import shutil
import sys

import pytest

from support.paths import ROOT

pytestmark = pytest.mark.gpu
with_cupy = pytest.mark.parametrize("framework", ["CuPy"])

CHECK = """
    def check_against_a_sync(backlog_s=0):
        stream = gpu.stream()
        with gpu.using(stream):
            gpu.spin(0.1)  # compiles the kernel, and brings the clock up to speed
            truths, backlogs, returns = [], [], []
            with timed_tasks() as records:
                for _ in range(15):
                    truths.append(gpu.synchronised_ns(stream, 0.01))
                    if backlog_s:
                        backlogs.append(gpu.synchronised_ns(stream, backlog_s))
                        gpu.spin(backlog_s)
                    spin(0.01)
                    stream.synchronize()
                    returns.append(time.time_ns())
        assert close([task.gpu_ns for task in records], truths)
        assert close([task.gpu_wait_ns for task in records], backlogs or [0] * 15)
        early = [returned - task.end_ns for task, returned in zip(records, returns)]
        assert min(early) >= -50_000 and close(early, [0] * 15), early
        errors = [task.gpu_ns - truth for task, truth in zip(records, truths)]
        print(f"backlog {backlog_s} s: gpu less a synchronised time {statistics.median(errors) / 1e3:.0f} us,", end=" ")
        print(f"the end before a synchronise returns {statistics.median(early) / 1e3:.0f} us")
        return records[0]
"""


@pytest.mark.parametrize("native", [1, 0], ids=["native", "python"])
def test_times_match_a_synchronised_measurement_on_each_device(on_gpu, native):
    source = f"""{CHECK}
    tasks = []
    for ordinal in range(gpu.device_count()):
        with gpu.device(ordinal):
            tasks.append(check_against_a_sync())
            check_against_a_sync(backlog_s=0.02)
    assert [task.device for task in tasks] == [f"cuda:{{ordinal}}" for ordinal in range(len(tasks))]
    assert len({{task.device_uuid for task in tasks}}) == len(tasks)
    """
    print(on_gpu(source, env={"GPUTRACE_NATIVE": native}).stdout)


@pytest.mark.slow
@pytest.mark.timeout(900)
@with_cupy
def test_times_still_match_after_minutes_of_drift(on_gpu):
    source = f"""{CHECK}
    until = time.monotonic() + {int(os.environ.get("GPUTRACE_TEST_DRIFT_S", 600))}
    while time.monotonic() < until:
        time.sleep(20)
        check_against_a_sync(backlog_s=0.02)
    """
    print(on_gpu(source, timeout=850).stdout)


@with_cupy
def test_the_device_is_named_as_nvidia_smi_names_it(on_gpu, run):
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no nvidia-smi")
    uuid = on_gpu("""
        gpu.spin(0)
        with timed_tasks() as records:
            spin(0)
        print(records[0].device_uuid)
    """).stdout.strip()
    assert f"(UUID: {uuid})" in run("nvidia-smi", "-L").stdout


def test_an_exec_does_not_wait_for_the_device_and_a_new_threads_first_is_timed(on_gpu):
    on_gpu("""
        with gpu.using(gpu.stream()), timed_tasks() as records:
            gpu.spin(0)
            spin(0.3)
            on_thread(spin, 0.3)
        assert [task.exec_ns < 100e6 < task.gpu_ns for task in records] == [True, True], records
        assert len({task.stream for task in records}) == 2
    """)


@with_cupy
def test_execs_of_two_threads_on_one_stream_are_marked(on_gpu):
    on_gpu("""
        gpu.spin(0)
        with timed_tasks() as records:
            with gputrace.trace(model="first"):
                gpu.spin(0.01)
                on_thread(spin, 0.05)
            on_thread(gputrace.trace(model="alone")(gpu.spin), 0.01)
        assert {task.model: task.gpu_overlapped for task in records} == {"first": True, "spin": True, "alone": None}
    """)


@with_cupy
def test_a_future_is_prompt_and_never_early_with_streams_in_one_hardware_queue(on_gpu):
    source = """
        from gputrace.flow import Executor

        stream, other, lates = gpu.stream(), gpu.stream(), []
        gpu.spin(0)

        def hold_the_queue():
            with other:
                gpu.spin(0.4), gpu.spin(0)

        with timed_tasks() as records, Executor(1) as executor:
            for _ in range(5):
                future = executor.options(stream=stream, model="step").submit(gpu.spin, 0.03)
                executor.options(stream=False).submit(hold_the_queue)
                future.result()
                lates.append(time.time_ns())
                assert stream.done and not other.done
                other.synchronize()
        steps = [task for task in records if task.model == "step"]
        print("futures are late by, in us:", [(at - task.end_ns) // 1000 for at, task in zip(lates, steps)])
        assert close([task.gpu_ns for task in steps[1:]], [statistics.median(task.gpu_ns for task in steps)] * 4)
    """
    print(on_gpu(source, env={"CUDA_DEVICE_MAX_CONNECTIONS": 1}).stdout)


@pytest.mark.parametrize(
    ("example", "actions"), [("cupy_pipeline.py", {"copy_in": 24, "run": 24}), ("flow_graph.py", {"layer": 128})]
)
def test_the_cupy_examples_are_timed(need, cli, example, actions):
    need("CuPy")
    cli("run", "-o", "traces", "--", sys.executable, ROOT / "examples" / example)
    groups = json.loads(cli("report", "traces", "--json").stdout)["groups"]
    assert {g["action"]: g["count"] for g in groups if g["action"] in actions and g["gpu_ns"]} == actions
