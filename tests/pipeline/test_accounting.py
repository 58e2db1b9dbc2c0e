import contextlib
import json
import re
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

import gputrace
from gputrace.pipeline.statistics import Status

from support.raw_spans import each_once, raw_spans
from support.waiting import wait_until


def run_tasks(count, model="m", fail=False):
    for _ in range(count):
        with contextlib.suppress(ValueError), gputrace.trace(model=model):
            if fail:
                raise ValueError


def test_stats_count_every_task_whatever_the_rate(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", sample_rate=0, keep_errors=False)
    run_tasks(5, "a"), run_tasks(2, "b", fail=True)
    with gputrace.group():
        waiting = gputrace.enqueue()
    stats = gputrace.stats()
    assert [stats[name] for name in ("processed", "failed", "exported", "dropped", "pending")] == [7, 2, 0, 0, 1]
    assert {model: (n["processed"], n["failed"]) for model, n in stats["models"].items()} == {"a": (5, 0), "b": (2, 2)}
    assert stats["destinations"][f"file:{tmp_path}"]["sampled_out"] == 7
    waiting.cancel()
    gputrace.shutdown()
    assert json.loads(json.dumps(gputrace.stats()))["cancelled"] == 1


def test_a_finished_task_reaches_the_disk_with_no_flush(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", flush_interval="50ms")
    run_tasks(1)
    assert len(wait_until(lambda: raw_spans(tmp_path))) == 1


def test_endless_model_names_fold_into_one_label():
    gputrace.configure()
    for number in range(1500):
        run_tasks(1, f"model {number}")
    models = gputrace.stats()["models"]
    assert (len(models), models["(other)"]["processed"]) == (1001, 500)


def test_overflow_is_the_same_figure_in_stats_loss_spans_and_the_report(tmp_path, cli, caplog):
    gputrace.configure(export=f"file:{tmp_path}", buffer_size=100)
    threads = [threading.Thread(target=run_tasks, args=(2500, "m", n == 0)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert not gputrace.flush()
    gputrace.shutdown()
    stats, report = gputrace.stats(), json.loads(cli("report", tmp_path, "--json").stdout)
    assert (stats["processed"], stats["failed"], stats["exported"] + stats["dropped"]) == (10_000, 2500, 10_000)
    assert 0 < stats["dropped"] == sum(loss["dropped"] for loss in raw_spans(tmp_path, "loss")) == report["dropped"]
    assert stats["exported"] == len(each_once(tmp_path)) == report["tasks"]
    assert len(caplog.records) == 1


class Flaky(SpanExporter):
    def __init__(self):
        self.up, self.tasks = True, 0

    def export(self, spans):
        if not self.up:
            return SpanExportResult.FAILURE
        self.tasks += sum(span.attributes["gputrace.kind"] == "task" for span in spans)
        return SpanExportResult.SUCCESS


STEPS = st.one_of(
    st.tuples(st.just("tasks"), st.integers(1, 200), st.booleans()),
    st.tuples(st.just("batch"), st.integers(1, 30)),
    st.tuples(st.just("up"), st.booleans()),
    st.tuples(st.just("configure"), st.sampled_from([{"sample_rate": 0.3}, {"sample_rate": 1}, {"keep_slow": "p90"}])),
)


@settings(max_examples=15)
@given(st.lists(STEPS, min_size=1, max_size=8), st.sampled_from([20, 1000]))
def test_each_task_is_exported_sampled_out_dropped_or_waiting(tmp_path_factory, steps, buffer_size):
    directory, flaky, made = tmp_path_factory.mktemp("spans"), Flaky(), 0
    gputrace.configure(export=[f"file:{directory}", flaky], buffer_size=buffer_size, exit_timeout="300ms")
    try:
        for name, argument, *rest in steps:
            if name == "tasks":
                run_tasks(argument, "m", *rest)
            elif name == "batch":
                with gputrace.batch([gputrace.enqueue() for _ in range(argument)]):
                    pass
            elif name == "up":
                flaky.up = argument
            else:
                gputrace.configure(**argument)
            made += argument if name in ("tasks", "batch") else 0
            for counts in gputrace.stats()["destinations"].values():
                assert made == counts["processed"] == sum(counts.values()) - counts["processed"]
                assert min(counts.values()) >= 0
        flaky.up = True
        gputrace.flush()
        to_file, to_flaky = gputrace.stats()["destinations"].values()
    finally:
        gputrace.shutdown()
    assert (to_file["exported"], to_flaky["exported"]) == (len(each_once(directory)), flaky.tasks)
    assert to_file["waiting"] == to_flaky["waiting"] == 0


def test_status_lines_are_logged_for_tasks_and_for_workers(caplog):
    gputrace.configure(stats_interval="20ms", capacity=4)
    wait_until(lambda: len(caplog.messages) >= 2)
    assert "success=N/A" in caplog.messages[0]
    assert "efficiency=N/A, vs capacity=N/A" in caplog.messages[1]
    with gputrace.trace(), gputrace.trace():
        time.sleep(0.05)
    run_tasks(1497), run_tasks(1, fail=True)
    wait_until(lambda: "Tasks: processed=1,500, failed=1, success=99.9%, pending=0" in caplog.messages[-2])
    last = [line for line in caplog.messages if "Workers" in line][-1]
    seen, requested = map(float, re.findall(r"([\d.]+)%", last))
    assert 0 < seen <= 100
    assert requested == pytest.approx(seen / 4, abs=0.1)


def test_status_lines_stay_short_and_under_100_percent_at_any_size():
    year_ns = 365 * 86400 * 10**9
    status = Status(10**12, 10**11, 10**12, 10**9, year_ns, 10, 9000 * year_ns, 8, 9000 * year_ns, 2)
    tasks, workers = status.lines()
    assert max(len(f"gputrace: {line}") for line in (tasks, workers)) <= 120
    assert "hours=78,840,000.00, efficiency=100.0%, vs capacity=100.0%" in workers
