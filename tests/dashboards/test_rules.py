"""`promtool` runs the rules on made-up series: each alert is quiet, fires, and clears."""

import json
import re

import pytest

from support import servers
from support.panel_queries import GENERATED

pytestmark = [pytest.mark.full, pytest.mark.timeout(400)]

RULES = GENERATED / "prometheus-rules.yaml"
TARGET = 'job="j",instance="i",service_name="api"'
WHO = 'gputrace_model="net",gputrace_action="infer"'
ALIVE = {"gputrace_start_time_seconds{}": "0x120"}


def counter(*stretches):
    """Values a minute apart, from pairs of a number of minutes and the gain in each."""
    values = [0]
    for minutes, gain in stretches:
        values += [values[-1] + gain * minute for minute in range(1, minutes + 1)]
    return " ".join(map(str, values))


def failing(name):
    return {
        f'{name}{{{WHO},gputrace_result="ok"}}': counter((60, 100)),
        f'{name}{{{WHO},gputrace_result="failed"}}': counter((20, 1), (10, 25), (30, 1)),
    }


def slow(name, histogram):
    """All take 50 to 100 ms, but for 20 minutes in which a tenth take up to 1 s."""
    gains = {"0.05": [(90, 0)], "0.1": [(40, 100), (20, 90), (30, 100)], "1.0": [(90, 100)], "+Inf": [(90, 100)]}
    buckets = {f'{histogram}_bucket{{{WHO},le="{bound}"}}': counter(*gain) for bound, gain in gains.items()}
    return buckets | {f'{name}{{{WHO},gputrace_result="ok"}}': counter((90, 100))}


# For each: its series; the minutes at which it is quiet, fires and has cleared; and its summary.
CASES = {
    "RequestsFailing": (
        failing("gputrace_requests_total"),
        19,
        29,
        36,
        "api infer: 20% of requests failed in five minutes",
    ),
    "TasksFailing": (failing("gputrace_tasks_total"), 19, 29, 36, "api net infer: 20% of tasks failed in five minutes"),
    "RequestsSlow": (
        slow("gputrace_requests_total", "gputrace_request_duration_seconds"),
        39,
        58,
        66,
        "api infer: the p99 of requests is 910ms",
    ),
    "TasksSlow": (
        slow("gputrace_tasks_total", "gputrace_task_duration_seconds"),
        39,
        58,
        66,
        "api net infer: the p99 of tasks is 910ms",
    ),
    "QueueGrowing": (
        {f"gputrace_queue_depth{{{WHO}}}": counter((1, 50), (19, 0), (20, 5), (20, -5))},  # deep but level at first
        *(19, 40, 46, "api net infer: 150 tasks are queued, and more arrive than are taken"),
    ),
    "WorkStuck": (
        {f'gputrace_stuck_tasks{{{WHO},host_name="gpu-1"}}': "0x9 1x4 0x9"},
        *(9, 12, 15, "api net infer makes no progress on gpu-1"),
    ),
    "TelemetryLost": (
        {'gputrace_dropped_total{gputrace_destination="otlp"}': "_x10 40x20"},  # its first value is its only loss
        *(9, 12, 16, "api: spans are not reaching otlp"),
    ),
    "MetricsAbsent": ({"gputrace_start_time_seconds{}": "0x9 stale _x14 0x9"}, 9, 16, 26, "No metrics from api"),
}


def check(run, tmp_path, series, **expectations):
    inputs = [
        {"series": name.replace("{", f"{{{TARGET},").replace(",}", "}"), "values": values}
        for name, values in series.items()
    ]
    tests = [{"interval": "1m", "input_series": inputs} | expectations]
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    done = run(servers.promtool(), "test", "rules", "test.json", status=None)
    return done.returncode, done.stdout + done.stderr


def value_at(minute, expression, value):
    samples = [] if value is None else [{"labels": "{}", "value": value}]
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples}


def test_every_alert_has_a_case():
    assert set(re.findall(r"alert: Gputrace(\w+)", RULES.read_text())) == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_an_alert_fires_alone_and_clears(run, tmp_path, name):
    series, before, during, after, summary = CASES[name]
    firing, own = (
        'count(ALERTS{alertstate="firing"})',
        f'count(ALERTS{{alertstate="firing",alertname="Gputrace{name}"}})',
    )
    counts = [value_at(before, "count(ALERTS)", None), value_at(after, "count(ALERTS)", None)]
    counts += [value_at(during, firing, 1), value_at(during, own, 1)]
    status, output = check(run, tmp_path, ALIVE | series, promql_expr_test=counts)
    assert status == 0, output
    # promtool prints an alert in full only where it was not expected.
    unexpected = [{"eval_time": f"{during}m", "alertname": f"Gputrace{name}", "exp_alerts": []}]
    assert f'summary="{summary}"' in check(run, tmp_path, ALIVE | series, alert_rule_test=unexpected)[1]


def test_with_no_metrics_at_all_that_is_said(run, tmp_path):
    absent = [value_at(6, 'count(ALERTS{alertstate="firing",alertname="GputraceMetricsAbsent"})', 1)]
    status, output = check(run, tmp_path, {"up{}": "1x10"}, promql_expr_test=absent)
    assert status == 0, output


def test_a_program_of_the_first_release_has_rates_and_is_not_absent(run, tmp_path):
    expected = [value_at(9, "count(ALERTS)", None), value_at(9, "round(60 * sum(gputrace:tasks:rate5m))", 100)]
    series = {f'gputrace_tasks_total{{{WHO},gputrace_result="ok"}}': counter((10, 100))}
    status, output = check(run, tmp_path, series, promql_expr_test=expected)
    assert status == 0, output


def test_a_recorded_rate_counts_a_new_series_but_not_the_history_of_one_that_was_out_of_sight(run, tmp_path):
    gap = "stale _x9"
    series = {
        "gputrace_start_time_seconds{}": f"0x19 {gap} 0x19",
        'gputrace_cause_time_seconds_total{gputrace_cause_kind="gc"}': f"_x10 30x9 {gap} 30x19",
    }
    seconds = "round(300 * sum(gputrace:cause_time_seconds:rate5m))"
    expected = [
        value_at(10, seconds, 30),
        value_at(14, seconds, 30),
        value_at(16, seconds, 0),
        value_at(32, seconds, 0),
    ]
    status, output = check(run, tmp_path, series, promql_expr_test=expected)
    assert status == 0, output
