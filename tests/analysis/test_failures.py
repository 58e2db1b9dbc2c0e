"""The report lists what failed, by type, with traces to look at."""

import contextlib

import pytest

import gputrace

from support import triton_traces
from support.scenes import MS, span
from support.unit_scenes import group, request, task, under


def rows(result, *keys):
    return [tuple(row[key] for key in keys) for row in result["failures"]]


def run_service(directory, **settings):
    """Of 2,000 tasks, 200 raise, and 50 time out in their queue. Three of 30 steps raise."""
    gputrace.configure(export=f"file:{directory}", **settings)
    for number in range(2000):
        waiting = gputrace.enqueue(model="embed", action="infer")
        if number % 40 == 1:
            waiting.fail(TimeoutError())
            continue
        with contextlib.suppress(ValueError), waiting.exec():
            if number % 10 == 0:
                raise ValueError("secret")
    for number in range(30):
        with contextlib.suppress(FloatingPointError), gputrace.step(model="net"):
            if number % 10 == 5:
                raise FloatingPointError
    gputrace.shutdown()


@pytest.mark.parametrize("rate", [1, 0.05])
def test_failures_are_counted_exactly_at_any_rate(gputrace_command, tmp_path, rate):
    run_service(tmp_path, sample_rate=rate)
    result = gputrace_command("report", tmp_path, "--json")
    assert rows(result, "kind", "model", "error_type", "count", "never_ran", "estimated") == [
        ("task", "embed", "ValueError", 200, 0, False),
        ("task", "embed", "TimeoutError", 50, 50, False),
        ("step", "net", "FloatingPointError", 3, None, False),
    ]
    raised = [each.trace_id for each in gputrace.load(tmp_path) if each.error_type == "ValueError"]
    assert result["failures"][0]["trace_ids"] == raised[:5]

    text = gputrace_command("report", tmp_path)
    assert f"embed/infer ValueError 200 0 {raised[0][:12]}" in " ".join(text.split())
    assert "secret" not in text
    assert "failed ValueError" in gputrace_command("report", tmp_path, "--trace-id", raised[0][:12])


def test_sampled_failures_are_estimates_and_say_so(report, says):
    failed = {"result": "failed", "error_type": "KeyError"}
    records = [span(at * MS, run=MS, weight=10.0, **failed) for at in range(4)]
    records.append(span(0, run=MS, model="rare", weight=0.0, kept="slow", **failed))
    assert rows(report(records, "--json"), "model", "count", "estimated") == [("embed", 40, True), ("rare", 1, True)]
    assert "embed/infer KeyError about 40" in says(records)


def test_a_request_has_a_row_beside_its_task_and_a_group_only_for_its_own_error(report, says):
    failed = {"result": "failed", "error_type": "KeyError"}
    served, run = request(0, 9, result="failed", error_type="503"), group(20, 9, **failed)
    records = [served, under(served, task(1, run=3, **failed)), run, under(run, task(21, run=3, **failed))]
    records += [group(40, 9, result="failed", error_type="OSError"), task(50, result="cancelled")]
    assert rows(report(records, "--json"), "kind", "error_type", "count", "trace_ids") == [
        ("task", "KeyError", 2, [served.trace_id, run.trace_id]),
        ("request", "503", 1, [served.trace_id]),
        ("group", "OSError", 1, [records[4].trace_id]),
    ]
    assert "GET /embed HTTP 503 1" in says(records)
    assert rows(report(records, "--json", "--model", "embed", "--since", "10ms"), "count") == [(1,)]
    assert "HTTP 503" in says([served])


def test_failures_are_split_by_an_attribute_and_capped_in_the_terminal(report, says):
    records = [task(at, run=1, result="failed", error_type="E", attributes={"tenant": at % 3}) for at in range(7)]
    assert rows(report(records, "--json", "--by", "tenant"), "by", "count") == [(0, 3), (1, 2), (2, 2)]
    assert "and 2 rarer failures" in says(records, "--by", "tenant", "--rows", "1")


def test_with_no_failure_there_is_no_section(report):
    assert report([task(0, run=1)], "--json")["failures"] == []
    assert "Failures" not in report([task(0, run=1)])


def test_a_task_lost_with_its_worker_is_not_said_never_to_have_run(report):
    lost = span(0, MS, result="failed", error_type="distributed.scheduler.KilledWorker")
    assert rows(report([lost], "--json"), "never_ran") == [(None,)]


def test_what_triton_refused_never_ran(gputrace_command, tmp_path):
    requests = triton_traces.request(1), triton_traces.request(2, ran=False, ended=False)
    (tmp_path / "trace.json").write_text(triton_traces.trace(*requests))
    result = gputrace_command("report", "trace.json", "--triton-rate", "100", "--json")
    assert rows(result, "model", "error_type", "count", "never_ran", "estimated") == [
        ("net", "refused", 100, 100, True)
    ]


def test_refused_tasks_are_counted_but_have_no_latency(gputrace_command, diff, report, tmp_path):
    served = [triton_traces.request(number) for number in (1, 2)]
    refused = [triton_traces.request(number, ran=False, ended=False) for number in range(3, 9)]
    (tmp_path / "trace.json").write_text(triton_traces.trace(*served, *refused))
    result = gputrace_command("report", "trace.json", "--json")
    (net,) = result["groups"]
    assert (net["count"], net["failed"], net["queue_ns"]["p50"]) == (8, 6, 100_000)
    assert net["total_ns"]["p50"] == net["total_ns"]["max"] > 600_000
    assert rows(result, "error_type", "never_ran") == [("refused", 6)]
    assert "leave out 6 refused tasks" in result["notes"][-1]

    timed_out, shed = span(0, 50 * MS, result="failed"), span(0, 1000, result="failed", model="shed")
    assert [each["total_ns"] and each["total_ns"]["p50"] for each in report([timed_out, shed], "--json")["groups"]] == [
        50 * MS,
        None,
    ]
    quick, late = [span(n * MS, 0, MS // 20) for n in range(9)], span(0, MS // 2, result="failed")
    assert report([*quick, late], "--json")["groups"][0]["total_ns"]["max"] == MS // 2
    steady = [span(n * 10 * MS, 0, 2 * MS) for n in range(50)]
    assert "faster" not in diff(steady, [*steady, *(span(n, 9, result="failed") for n in range(200))], status=None)
