"""Why a device is idle, what its streams ran, and when that deserves a word."""

import re

import pytest

from gputrace.schema.causes import Cause

from support import kineto_traces
from support.job_scenes import AUGMENT, host_range, kernel, loop, step
from support.scenes import MARKUP, MS, on_stream, span
from support.unit_scenes import group, request, task, under

ON_TIME = {"forward": (30, 5), "backward": (35, 5)}


def idle_causes(found):
    (device,) = found["devices"]
    assert sum(cause["share"] for cause in device["idle_causes"]) == pytest.approx(1)
    return {(each["kind"], each["name"]): round(each["share"], 2) for each in device["idle_causes"]}


def kinds(found):
    return [finding["kind"] for finding in found["findings"]]


def timed(at, wait, gpu, stream="7", run=0.1, **fields):
    return span(at * MS, run=round(run * MS), **on_stream(wait * MS, gpu * MS, round(run * MS), stream) | fields)


def test_idle_time_goes_to_the_parts_of_a_step_and_to_its_lines(report, says):
    records = loop({"data": 6, AUGMENT: 24, "forward": 5, "backward": 5}, ON_TIME)
    found = report(records, "--json")
    assert idle_causes(found) == {("code", "augment"): 0.8, ("data", None): 0.2}
    assert [found["devices"][0][key] for key in ("busy_ns", "idle_ns", "idle_share")] == [200 * MS, 600 * MS, 0.75]
    text = says(records)
    assert "cuda:0 was idle for 75% of the time. For 80% of that the host was in its own code, at train.py:12" in text
    assert "ake that line out of the loop" in text


def test_loading_that_hides_behind_a_busy_stream_is_no_problem(report, says):
    host, device = {"forward": 1, "backward": 1, "data": 38}, {"forward": (0, 10), "backward": (10, 30)}
    records = loop(host, device, stored={"forward": 1, "backward": 1, "device": 38})
    found = report(records, "--json")
    assert (found["devices"][0]["idle_ns"], found["devices"][0]["idle_causes"], found["findings"]) == (0, [], [])
    assert "Try" not in says(records)


def test_a_collection_during_a_part_is_not_that_part(report):
    stored = {"data": 3, "gc": 27, "forward": 5, "backward": 5}
    found = report(loop({"data": 30, "forward": 5, "backward": 5}, ON_TIME, stored=stored), "--json")
    assert idle_causes(found) == {("gc", None): 0.9, ("data", None): 0.1}


def test_a_slow_start_does_not_make_a_loop_idle(report):
    records = step(1, 0, {"data": 900, "forward": 10}, {"forward": (900, 10)})
    records += [each for n in range(20) for each in step(n + 2, 910 + 10 * n, {"forward": 10}, {"forward": (0, 10)})]
    found = report(records, "--json")
    assert (idle_causes(found), found["findings"]) == ({("data", None): 1}, [])


@pytest.mark.parametrize(("every", "expected"), [(40, ["idle_device"]), (200, [])])
def test_host_work_is_blamed_only_if_the_host_never_rests(report, every, expected):
    records = [
        each for n in range(30) for each in (task(n * every, run=30, action="decode"), timed(n * every + 30, 0, 10))
    ]
    found = report(records, "--json")
    assert kinds(found) == expected
    assert next(iter(idle_causes(found))) == (("work", "embed/decode") if expected else ("unknown", None))
    assert ("gputrace.step()" in report(records)) != bool(expected)


def test_a_slow_request_lends_its_causes(report):
    outer = request(0, 100, {Cause("code", "tokenize", "app.py:3 in route"): 90, Cause("work", "embed/infer"): 10})
    assert idle_causes(report([outer, under(outer, timed(90, 0, 10))], "--json")) == {("code", "tokenize"): 1}


def test_a_stream_that_runs_untraced_work_is_not_blamed_on_the_host(report):
    found = report([timed(n * 40, 30, 10, run=40) for n in range(30)], "--json")
    assert idle_causes(found) == {("device", "untraced work on the stream"): 1}
    assert "idle_device" not in kinds(found)


def test_a_sample_has_no_idle_time(report):
    found = report(loop({"data": 30, "forward": 5, "backward": 5}, ON_TIME, weight=4.0), "--json")
    (device,) = found["devices"]
    assert (device["idle_ns"], device["idle_causes"], device["overlap"], found["findings"]) == (None, [], None, [])
    assert device["streams"][0]["busy_ns"] is None


def pipeline(copy, every, compute_run=0.1):
    """Batches that are copied in on one stream, and then take 10 ms on another."""
    records = []
    for n in range(20):
        batch = group(n * every, copy + 10)
        copying = timed(n * every, 0, copy, "up", action="copy_in")
        records += [batch, under(batch, copying), under(batch, timed(n * every, copy, 10, run=compute_run))]
        records[-1].start_ns += 1000
        records[-1].gpu_wait_ns -= 1000
    return records


@pytest.mark.parametrize(
    ("records", "expected", "hidden_ms"),
    [
        (pipeline(40, 40), ["copy_bound"], 190),
        (pipeline(8, 18), ["no_overlap"], 0),
        (pipeline(8, 10), [], 152),
        (pipeline(8, 100), [], 0),
        (pipeline(8, 18, compute_run=18), [], 0),  # the compute stream may be mostly gaps
    ],
)
def test_copies_are_named_when_they_keep_compute_waiting(report, records, expected, hidden_ms):
    found = report(records, "--json")
    (device,) = found["devices"]
    assert (kinds(found), device["overlap"]["copy_hidden_ns"]) == (expected, hidden_ms * MS)
    assert {(each["name"], each["role"]) for each in device["streams"]} == {("up", "copy"), ("7", "compute")}


def test_the_critical_path_follows_a_wait_from_stream_to_stream(report):
    batch = group(0, 51)
    work = [timed(0, 0, 40, "up", action="in"), timed(1, 39, 10, action="run"), timed(2, 48, 1, "down", action="out")]
    (path,) = report([batch, *(under(batch, each) for each in work)], "--json")["critical_paths"]
    steps = [(each["action"], each["critical_ns"] // MS) for each in path["slowest"]["steps"]]
    assert steps == [("in", 40), ("run", 10), ("out", 1)]


def test_kernels_are_summed_by_operator_and_get_no_advice_for_queues(report, says):
    records = [kernel(200 + 2 * n, 2, queue=200 + n) for n in range(150)]
    records += [kernel(490, 20, "collective", "ncclAllReduce", "all_reduce", "8"), host_range(0, 200, "data")]
    found = report(records, "--json")
    (device,) = found["devices"]
    assert device["operators"][0] == {"name": "aten::mm", "count": 150, "gpu_ns": 300 * MS, "share": 300 / 320}
    assert [each["name"] for each in device["kernels"]] == ["gemm", "ncclAllReduce"]
    assert (device["overlap"]["collective_ns"], device["overlap"]["collective_hidden_ns"]) == (20 * MS, 10 * MS)
    assert (idle_causes(found), kinds(found)) == ({("data", None): 1}, ["idle_device"])
    assert "slowest 1% of" not in says(records)


def test_the_page_shows_idle_causes_as_text(report, tmp_path):
    records = loop({Cause("code", MARKUP, MARKUP): 30, "forward": 5, "backward": 5}, ON_TIME)
    report(records, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Why the GPU is idle" in page
    assert "<img src=x" not in page


FED = {"pool": "Queue-1"}
FEEDS = {
    "a slow producer": ([task(30 * n, 0, 10, **FED) for n in range(50)], ["starved_worker"]),
    "a light load": ([task(30 * n + n % 2 * 18, 0, 10, **FED) for n in range(50)], []),
    "a server's own queue": ([task(30 * n, 0, 10, pool="queue-1") for n in range(50)], []),
    "a producer that keeps up": ([task(11 * n, 0, 10, **FED) for n in range(50)], []),
    "a backlog with gaps": ([task(0, 12 * n, 10, **FED) for n in range(50)], ["saturated_executor"]),
}


@pytest.mark.parametrize("case", FEEDS)
def test_a_starved_model_is_told_from_a_backlog(report, case):
    records, expected = FEEDS[case]
    assert kinds(report(records, "--json")) == expected


def test_each_kernel_under_one_annotation_has_its_own_id_to_draw(gputrace_command, tmp_path):
    (tmp_path / "trace.json").write_text(kineto_traces.profile())
    slowest = gputrace_command("report", "trace.json", "--slowest", "9", "--json")["slowest"]
    text = gputrace_command("report", "trace.json", "--slowest", "9")
    ids = re.findall(r"^ *([0-9a-f]{16,32})  ", text, re.MULTILINE)[: len(slowest)]
    assert len(set(ids)) == len(slowest) > len({each["trace_id"] for each in slowest})
    assert text.endswith(f"--trace-id {ids[0]}\n")
    for typed, listed in zip(ids, slowest, strict=True):
        drawn = gputrace_command("report", "trace.json", "--trace-id", typed, "--json")["trace"]
        assert [each["span_id"] for each in drawn] == [listed["span_id"]]
