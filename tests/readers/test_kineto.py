"""PyTorch profiler traces."""

import json

import pytest

from gputrace.errors import InputError

from support.kineto_traces import BASE_NS, EVENTS, event, launch, profile, work


@pytest.fixture
def by_launch(read):
    return {int(task.action_id): task for task in read(profile()).tasks}


def test_each_kernel_and_copy_is_a_task_from_its_launch(by_launch):
    assert sorted(by_launch) == [1, 2, 3, 4, 5, 6]
    task = by_launch[2]
    assert (task.start_ns - BASE_NS, task.queue_ns, task.total_ns) == (125_000, 105_500, 155_750)
    assert (task.exec_ns, task.gpu_ns, task.gpu_share_ns, task.gpu_wait_ns) == (50_250, 50_250, 50_250, None)
    assert (task.executor, task.device, task.stream, task.result) == ("cuda:0 stream 7", "cuda:0", "7", "unknown")
    assert by_launch[3].attributes["kineto.bytes"] == 4096


def test_with_no_launch_or_a_later_one_there_is_no_queue(by_launch):
    assert [(by_launch[n].start_ns - BASE_NS, by_launch[n].queue_ns) for n in (5, 6)] == [
        (400_000, None),
        (500_000, None),
    ]


def test_labels_are_the_innermost_ranges_on_the_launching_thread(by_launch):
    assert [(by_launch[n].model, by_launch[n].action) for n in (1, 2, 3, 4, 5)] == [
        ("forward", "aten::addmm"),
        ("forward", "aten::linear"),
        ("ProfilerStep", "Memcpy HtoD (Pinned -> Device)"),
        ("aten::mm", "gemm"),
        ("(no label)", "Memset (Device)"),
    ]


def test_an_annotation_is_a_group_that_ends_with_its_last_task(read, by_launch):
    step, forward = sorted(read(profile()).of_kind("group"), key=lambda group: group.start_ns)
    assert (step.action_id, forward.parent_span_id, by_launch[1].parent_span_id) == ("3", step.span_id, forward.span_id)
    assert step.end_ns == forward.end_ns == by_launch[2].end_ns
    assert step.trace_id == forward.trace_id == by_launch[1].trace_id


def test_times_since_the_epoch_keep_their_nanoseconds(read):
    text = json.dumps({"traceEvents": [work(1, "TS", 2)]}).replace('"TS"', "1695835572943613.123")
    assert read(text).tasks[0].start_ns == 1695835572943613123


def test_overlapping_kernels_share_their_streams_time(read):
    assert sum(task.gpu_share_ns for task in read(profile([work(1, 0, 10), work(2, 6, 10)])).tasks) == 16_000


def test_rocm_traces_are_read(read):
    call = event("cuda_runtime", "hipMemcpyWithStream", 5, 60, stream="0x0", correlation=1)
    copy = event("gpu_memcpy", "Memcpy HtoD", 20, 3, pid=2, tid=0, device=2, stream=0, correlation=1)
    [task] = read(profile([call, copy])).tasks
    assert (task.executor, task.queue_ns, "kineto.bytes" in task.attributes) == ("cuda:2 stream 0", 15_000, False)


def test_two_ranks_with_equal_times_are_kept_apart(read, tmp_path):
    for rank in (0, 1):
        (tmp_path / f"{rank}.json").write_text(profile([work(1, 0, 1)], distributedInfo={"rank": rank}))
    assert [task.resource["service.instance.id"] for task in read(tmp_path).tasks] == ["rank 0", "rank 1"]


def test_a_name_that_was_not_escaped_is_read_as_it_stands(read):
    found = read(profile().replace("aten::addmm", 'say "hi"'))
    assert (len(found.tasks), found.skipped, found.tasks[0].action) == (6, 0, 'say "hi"')


def test_a_trace_that_is_cut_short_says_so(read):
    text = profile()
    found = read(text[: text.index("Memset")])
    assert (len(found.tasks), found.skipped, "cut short" in found.notes) == (4, 1, True)


def test_a_cpu_only_trace_says_how_to_record_the_device(read):
    with pytest.raises(InputError, match=r"CPU-only.*ProfilerActivity\.CUDA"):
        read(profile([event("cpu_op", "aten::add", 0, 5)]))


def test_the_report_shows_busy_time_as_a_union_and_names_the_blocker(cli, tmp_path):
    (tmp_path / "profile.json").write_text(profile(EVENTS))
    report = json.loads(cli("report", "profile.json", "--json").stdout)
    assert [device["busy_ns"] for device in report["devices"]] == [150_750 + 10_000 + 5_000 + 20_000]
    [linear] = [group for group in report["groups"] if group["action"] == "aten::linear"]
    assert (linear["tail"]["phase"], linear["tail"]["blocked_by"][0]["action"]) == ("queue", "aten::addmm")


@pytest.mark.full
def test_a_trace_from_the_installed_pytorch_is_recognised(python, cli):
    python("""
        import torch
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            torch.ones(4) + 1
        profiler.export_chrome_trace("profile.json.gz")
    """)
    assert "CPU-only" in cli("report", "profile.json.gz", status=2).stderr


def test_a_task_names_its_kernel_operator_annotation_and_role(by_launch):
    assert {key: value for key, value in by_launch[1].attributes.items() if key.startswith("kernel.")} == {
        "kernel.name": "gemm",
        "kernel.role": "compute",
        "kernel.operator": "aten::addmm",
        "kernel.annotation": "forward",
    }
    assert [by_launch[n].attributes["kernel.role"] for n in (3, 5)] == ["copy", "copy"]


def test_a_collective_with_an_empty_value_is_kept_even_as_the_last_event(read):
    about = {"Process Group Name": "3", "Process Group Description": "EMPTY", "Process Group Ranks": "[0, 4]"}
    found = read(
        profile([work(n, 10.5 * n, 7, "ncclDevKernel_AllReduce", **about) for n in (1, 2)]).replace('"EMPTY"', "")
    )
    assert [
        (t.start_ns - BASE_NS, t.attributes["kernel.role"], t.attributes["kernel.process_group"]) for t in found.tasks
    ] == [
        (10_500, "collective", "3 [0, 4]"),
        (21_000, "collective", "3 [0, 4]"),
    ]
    assert (found.skipped, "cut short" in found.notes) == (0, False)


@pytest.mark.parametrize(("ts", "dur"), [(0, 0), (0, 5), (0, 10**15), (7, 5), (10**15, 10**12), (3 * 10**15, 5)])
def test_work_whose_time_was_lost_does_not_stretch_the_period(read, ts, dur):
    at = 10**15
    events = [launch(1, 0), work(1, at, 5), launch(2, at), work(2, at + 9, 5), launch(3, at + 10), work(3, ts, dur)]
    found = read(json.dumps({"traceEvents": [event("user_annotation", "lost", 0, at + 50), *events]}))
    assert [(task.start_ns, task.total_ns) for task in found] == [(at * 1000, 5000), (at * 1000, 14_000)]
    assert (found.skipped, "lost the times" in found.notes) == (1, True)


def test_launches_with_no_kernel_records_are_not_called_cpu_only(read):
    with pytest.raises(InputError, match="has 2 kernel launches but no kernel records"):
        read(profile([event("cpu_op", "aten::add", 0, 5), launch(1, 2), launch(2, 3)]))


def test_the_hosts_time_is_one_line_of_parts(read):
    backward = "autograd::engine::evaluate_function: MmBackward0"
    events = [
        event("user_annotation", "ProfilerStep#1", 0, 1000),
        event("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 10, 90),
        event("cpu_op", "aten::stack", 20, 30),
        event("cpu_op", "aten::linear", 110, 40),
        event("cpu_op", "aten::addmm", 115, 20),
        *(launch(1, 120), work(1, 130, 10)),
        event("user_annotation", "## backward ##", 200, 300),
        *(event("cpu_op", backward, at, 50, tid=42) for at in (220, 290)),
        *(launch(2, 230, tid=42), work(2, 240, 10)),
        event("user_annotation", "nccl:all_reduce", 300, 10, tid=42),
        event("user_annotation", "logging", 600, 100),
        event("cpu_op", "aten::item", 610, 80),
        event("cuda_runtime", "cudaStreamSynchronize", 620, 60, correlation=3),
        event("user_annotation", "load_batch", 0, 1000, tid=43),
        *(launch(4, 5, tid=43), work(4, 20, 5, "Memcpy HtoD", "gpu_memcpy")),
    ]
    parts = read(profile(events)).of_kind("part")
    assert [((p.start_ns - BASE_NS) // 1000, p.exec_ns // 1000, p.action, p.model[:21]) for p in parts] == [
        (10, 90, "data", "enumerate(DataLoader)"),
        (110, 40, "work", "aten::linear"),
        (200, 20, "backward", "## backward ##"),
        (220, 80, "backward", "autograd"),
        (300, 10, "collective", "nccl:all_reduce"),
        (310, 30, "backward", "autograd"),
        (340, 160, "backward", "## backward ##"),
        (600, 20, "work", "logging"),
        (620, 60, "device", "cudaStreamSynchronize"),
        (680, 20, "work", "logging"),
    ]
